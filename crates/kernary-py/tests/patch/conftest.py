from collections import Counter

import kernary
import pytest
from kernary import functional


@pytest.fixture
def calls(monkeypatch):
    """How often each fused op has run, apart from the probes of `patch`."""
    counts, patch = Counter(), kernary.patch

    def uncounted(*args, **kwargs):
        before = counts.copy()
        report = patch(*args, **kwargs)
        counts.clear()
        counts.update(before)
        return report

    def counted(name, function):
        def call(*args, **kwargs):
            counts[name] += 1
            return function(*args, **kwargs)

        return call

    for name in functional.__all__:
        monkeypatch.setattr(functional, name, counted(name, getattr(functional, name)))
    monkeypatch.setattr(kernary, "patch", uncounted)
    return counts
