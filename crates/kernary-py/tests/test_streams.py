"""What only a GPU has: streams, graphs, and faults that arrive late."""

import kernary
import kernary.functional as K
import pytest
import torch
from kernary.optim import FusedAdamW, FusedLamb
from op_cases import CASES, assert_same, every_case, results

SPIN_CYCLES = 100_000_000


def captured(work):
    """Warms up on a side stream, as torch asks, and then records `work`."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, work()


@pytest.mark.parametrize("name", ["rms_norm", "linear_cross_entropy"])
@pytest.mark.parametrize("is_default", [True, False])
def test_work_follows_the_current_stream(name, is_default, cuda):
    case = CASES[name]
    inputs = case.inputs(cuda)
    expected = results(case.fused, inputs)
    late = [torch.zeros_like(x).requires_grad_(x.requires_grad) for x in inputs]
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.default_stream() if is_default else torch.cuda.Stream()):
        torch.cuda._sleep(SPIN_CYCLES)
        for target, source in zip(late, inputs, strict=True):
            target.detach().copy_(source.detach())
        assert_same(results(case.fused, late), expected)


@every_case
def test_a_graph_replays_both_passes_on_new_data(case, cuda):
    static, new = case.inputs(cuda, torch.bfloat16), case.inputs(cuda, torch.bfloat16)
    graph, found = captured(lambda: results(case.fused, static))
    for target, source in zip(static, new, strict=True):
        target.detach().copy_(source.detach())
    graph.replay()
    assert_same(found, results(case.fused, new))


@pytest.mark.parametrize("kind", [FusedAdamW, FusedLamb])
def test_a_captured_step_follows_a_learning_rate_on_the_device(kind, cuda):
    params = [torch.arange(1.0, 100.0, device=cuda).requires_grad_() for _ in range(2)]
    params[0].grad = params[1].grad = torch.randn(99, device=cuda)
    lr = torch.tensor(0.125, device=cuda)
    replayed, eager = kind(params[:1], lr=lr, max_grad_norm=1.0), kind(params[1:], lr=0.125, max_grad_norm=1.0)
    graph, _ = captured(replayed.step)
    eager.step()
    for rate in (0.5, 0.25):
        lr.fill_(rate)
        graph.replay()
        eager.param_groups[0]["lr"] = rate
        eager.step()
    torch.testing.assert_close(*params)


@pytest.mark.parametrize("kind", [FusedAdamW, FusedLamb])
def test_a_scaled_step_never_waits(kind, cuda):
    x, weight, labels = CASES["linear_cross_entropy"].inputs(cuda)
    optimizer, scaler = kind([x, weight], max_grad_norm=1.0), torch.amp.GradScaler("cuda")
    for mode in ("default", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        try:
            with torch.autocast("cuda", torch.float16):
                loss = K.linear_cross_entropy(x, weight, labels, divisor=7)
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert optimizer.state[x]["step"] == 2


def test_a_later_call_raises_a_fault(cuda):
    logits = torch.zeros(2, 3, device=cuda)
    assert K.cross_entropy(logits, torch.tensor([0, 3], device=cuda)).isnan()
    with pytest.raises(kernary.FaultError, match="holds 3 at position 1"):
        K.softmax(logits)
    assert K.softmax(logits).isfinite().all()


def test_tensors_on_two_devices_are_an_error(cuda):
    with pytest.raises(ValueError, match="`weight` is on cpu, but the call runs on cuda:0"):
        K.rms_norm(torch.ones(2, 3, device=cuda), torch.ones(3))


def test_work_goes_to_the_tensors_device(cuda):
    if torch.cuda.device_count() < 2:
        pytest.skip("torch has only one GPU here")
    x = torch.randn(4, 8)
    torch.testing.assert_close(K.softmax(x.to("cuda:1")).cpu(), x.softmax(-1))
    assert torch.cuda.current_device() == 0
