import gc

import pytest


@pytest.fixture(autouse=True)
def _without_full_collections(monkeypatch):
    """A trainer starts each run with one, which takes longer than a tiny model's steps."""
    monkeypatch.setattr(gc, "collect", lambda *_: 0)
