"""The registered operators: what the compiler and other tracers see."""

import kernary
import kernary.functional as K
import pytest
import torch
from op_cases import CASES, Case, assert_near, assert_same, each_function, every_case, results
from torch.utils._python_dispatch import TorchDispatchMode


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op.namespace == "kernary":
            self.calls.append((op, args, kwargs))
        return op(*args, **(kwargs or {}))


def opcheck(function, inputs):
    """Checks each operator of a forward and a backward pass, with the arguments that it gets there."""
    with Recorder() as recorder:
        results(function, inputs)
    assert recorder.calls
    for position, (op, args, kwargs) in enumerate(recorder.calls):
        args = [x if x is None else x.detach().requires_grad_(x.requires_grad and position == 0) for x in args]
        torch.library.opcheck(op, args, kwargs)


def fp6_case(device, scales="channel"):
    layer = kernary.nn.Fp6Linear.from_linear(torch.nn.Linear(24, 10, device=device), scales=scales)
    return Case([(2, 5, 24)], layer, None)


@each_function
def test_opcheck(case, device):
    opcheck(case.fused, case.inputs(device))


def test_opcheck_of_the_other_operators(device):
    for case in (fp6_case(device), fp6_case(device, "block"), CASES["linear_cross_entropy-each"]):
        opcheck(case.fused, case.inputs(device))


@every_case
def test_the_registered_operators_give_the_same_bits(case, device):
    inputs = case.inputs(device)
    with Recorder() as recorder:
        found = results(case.fused, inputs)
    assert recorder.calls
    assert_same(found, results(case.fused, inputs))


def test_every_case_compiles_into_one_graph(device):
    cases = [*CASES.values(), fp6_case(device), fp6_case(device, "block")]
    inputs = [case.inputs(device) for case in cases]
    sizes = [len(its_inputs) for its_inputs in inputs]

    def everything(*flat):
        outputs, start = (), 0
        for case, size in zip(cases, sizes, strict=True):
            y = case.fused(*flat[start : start + size])
            outputs, start = outputs + (y if isinstance(y, tuple) else (y,)), start + size
        return outputs

    flat = [x for its_inputs in inputs for x in its_inputs]
    compiled = torch.compile(everything, fullgraph=True, backend="inductor" if device.type == "cuda" else "aot_eager")
    assert_near(results(compiled, flat), results(everything, flat))


def test_one_graph_serves_every_length(device):
    def block(x, weight, table, labels):
        heads = K.add_rms_norm(x, x, weight[0])[0].unflatten(-1, (2, 8)).transpose(1, 2)
        q, k = (turned.transpose(1, 2).flatten(2) for turned in K.rope(heads, heads, table, table))
        return K.linear_cross_entropy(K.swiglu(torch.cat([q, k], -1)), weight, labels, divisor=labels.numel())

    compiled = torch.compile(block, fullgraph=True, dynamic=True, backend="aot_eager")
    weight = torch.randn(11, 16, device=device, requires_grad=True)
    for length, stance in [(5, "default"), (7, "fail_on_recompile")]:
        x, table = (
            torch.randn(3, length, 16, device=device, requires_grad=True),
            torch.rand(1, length, 8, device=device),
        )
        inputs = [x, weight, table, torch.randint(11, (3, length), device=device)]
        with torch.compiler.set_stance(stance):
            assert_near(results(compiled, inputs), results(block, inputs))


@pytest.mark.parametrize("case", [CASES["add_rms_norm"], CASES["rope"], CASES["linear_cross_entropy"]])
def test_meta_tensors_get_shapes(case):
    found, expected = (results(case.fused, case.inputs(device)) for device in ("meta", "cpu"))
    assert [(y.shape, y.dtype) for y in found] == [(y.shape, y.dtype) for y in expected]
