from collections import Counter

import kernary
import pytest
from kernary import functional


@pytest.fixture
def calls(monkeypatch):
    """How often each fused op has run, apart from the probes of `patch`. Blocks take the finer path."""
    monkeypatch.setattr("kernary._patch.stretch.Stretch.begin", lambda _: None)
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


@pytest.fixture
def programs(monkeypatch):
    """Blocks run as programs on every device and in f32 too. It lists the ops of each program that has run."""
    from kernary._block import node, steps
    from kernary._patch import attention, projections

    def listed(self, names):
        program = make(self, names)
        ops[id(program.native)] = program, [op for op, _ in self.calls]
        return program

    def noted(self, device, tensors):
        runs.extend([ops[id(self.native)][1]] if self.outputs else [])
        run(self, device, tensors)

    runs, ops, make, run = [], {}, steps.Steps.program, steps.Program.run
    node.block_of.cache_clear()
    monkeypatch.setattr(projections, "product_refusal", lambda *_: None)
    monkeypatch.setattr(attention, "device_refusal", lambda *_: None)
    monkeypatch.setattr(steps.Steps, "program", listed)
    monkeypatch.setattr(steps.Program, "run", noted)
    return runs
