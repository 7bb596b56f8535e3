from collections import Counter

import pytest
from kernary import functional


@pytest.fixture
def calls(monkeypatch):
    """How often each fused op has run."""
    counts = Counter()

    def counted(name, function):
        def call(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call

    for name in functional.__all__:
        monkeypatch.setattr(functional, name, counted(name, getattr(functional, name)))
    return counts
