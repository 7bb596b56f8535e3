import multiprocessing
import re
from concurrent.futures import ThreadPoolExecutor

import kernary
import kernary.functional as K
import pytest
import torch
import torch.nn.functional as F
from kernary._backend import DEVICES, refusal
from op_cases import (
    CASES,
    TOLERANCE,
    assert_near,
    assert_same,
    each_function,
    every_case,
    in_f64,
    linear_loss,
    results,
    rms_norm,
)
from torch.profiler import ProfilerActivity, profile


def test_every_function_has_a_case():
    """The preference losses run no kernel, and have tests of their own."""
    of_kernels = {name for name in K.__all__ if getattr(K, name).__module__.startswith(K.__name__)}
    assert {name.partition("-")[0] for name in CASES} == of_kernels


@every_case
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_values_and_gradients_match_f64(case, dtype, device):
    inputs = case.inputs(device, dtype)
    before = [x.detach().clone() for x in inputs]
    assert_near(results(case.fused, inputs), results(case.plain, in_f64(inputs)), dtype)
    assert_same(inputs, before)


@every_case
def test_any_layout_and_a_broadcast_upstream_gradient(case, device):
    def summed(*inputs):
        outputs = case.fused(*inputs)
        return sum(y.sum() for y in (outputs if isinstance(outputs, tuple) else [outputs]))

    inputs = case.inputs(device)
    spread = [torch.stack([x.detach()] * 2, -1)[..., 1].requires_grad_(x.requires_grad) for x in inputs]
    torch.testing.assert_close(results(summed, spread), results(summed, inputs))


@each_function
def test_a_retained_graph_gives_the_same_gradients_again(case, device):
    inputs = case.inputs(device)
    outputs, leaves = case.fused(*inputs), [x for x in inputs if x.requires_grad]
    loss = 3 * (outputs[0] + outputs[1].sum() if isinstance(outputs, tuple) else outputs).square().sum()
    first = [gradient.clone() for gradient in torch.autograd.grad(loss, leaves, retain_graph=True)]
    assert_same(torch.autograd.grad(loss, leaves), first)


@each_function
def test_a_second_derivative_is_right_or_an_error(case, device):
    is_linear = case in (CASES["rope"], CASES["add"])

    def second(function, inputs):
        y = function(*inputs)
        # With no dependence through the upstream gradient, a missing term would go unseen.
        y = y[0].square() if is_linear else y[0] if isinstance(y, tuple) else y
        (first,) = torch.autograd.grad(y.sum(), inputs[0], create_graph=True)
        return torch.autograd.grad(first.square().sum() + inputs[0].sum(), inputs[0])

    inputs = case.inputs(device)
    if is_linear:
        assert_near(second(case.fused, inputs), second(case.plain, in_f64(inputs)))
    else:
        with pytest.raises(NotImplementedError, match="differentiated twice"):
            second(case.fused, inputs)


@pytest.mark.parametrize("grad", [False, True])
def test_forward_mode_is_an_error(grad):
    x = torch.randn(2, 3)
    with torch.set_grad_enabled(grad), pytest.raises(NotImplementedError, match="rms_norm has no forward-mode"):
        torch.func.jvp(K.rms_norm, (x,), (x,))


def test_a_negation_that_torch_has_put_off_is_seen(device):
    x = torch.randn(3, 1, dtype=torch.cfloat, device=device).conj().imag
    assert x.is_neg()
    assert_same([K.rms_norm(x)], [K.rms_norm(x.resolve_neg())])


def copies_in(work):
    with profile(activities=[ProfilerActivity.CPU]) as trace:
        work()
    return [event.name for event in trace.events() if event.name in ("aten::copy_", "aten::fill_", "aten::zero_")]


def test_the_views_of_a_transformer_are_not_copied():
    qkv = torch.randn(2, 5, 6 * 8, dtype=torch.bfloat16, requires_grad=True)
    q, k, _ = (part.unflatten(-1, (-1, 8)).transpose(1, 2) for part in qkv.chunk(3, -1))
    table, dy = torch.randn(1, 5, 8, dtype=qkv.dtype), torch.randn_like(qkv)
    upstream, dhalf = [torch.randn(q.shape, dtype=qkv.dtype)] * 2, dy[..., :24]

    def work():
        turned = K.rope(q, k, table, table)
        for heads in (*turned, *torch.autograd.grad(turned, (q, k), upstream)):
            assert heads.transpose(1, 2).is_contiguous()
        torch.autograd.grad(K.swiglu(qkv), qkv, dhalf)
        torch.autograd.grad(K.add_rms_norm(qkv, qkv)[0], qkv, dy)

    assert copies_in(work) == []
    assert copies_in(lambda: K.rms_norm(qkv[..., ::2])) == ["aten::copy_"]


def test_a_masked_class_costs_nothing_when_subnormals_are_flushed():
    logits, labels = torch.tensor([[1.0, 2.0, -torch.inf]]), torch.tensor([0])
    if not torch.set_flush_denormal(True):
        pytest.skip("this processor cannot flush subnormals")
    try:
        loss = K.cross_entropy(logits, labels)
    finally:
        torch.set_flush_denormal(False)
    assert_near([loss], [torch.nn.functional.cross_entropy(logits, labels)])


def test_linear_cross_entropy_keeps_only_the_gradients_that_are_needed(device):
    x, weight, labels = CASES["linear_cross_entropy"].inputs(device)
    loss = K.linear_cross_entropy(x, weight.detach(), labels)
    assert [gradient is not None for gradient in loss.grad_fn.saved_tensors[:3]] == [True, False, False]
    loss = K.linear_cross_entropy(x, weight, labels)
    address = loss.grad_fn.saved_tensors[1].data_ptr()
    (loss / 3).backward()
    assert weight.grad.data_ptr() == address
    with torch.no_grad():
        assert_near([K.linear_cross_entropy(x, weight, labels)], [loss])


@pytest.mark.parametrize("function", ["linear", "logits"])
def test_a_loss_scale_saves_f16_gradients_from_underflow(function, device):
    inputs = CASES["linear_cross_entropy"].inputs(device, torch.float16)

    def fused(x, weight, labels):
        if function == "linear":
            return 2**20 * K.linear_cross_entropy(x / 4, weight, labels, divisor=2**26)
        return 2**20 * K.cross_entropy(F.linear(x / 4, weight), labels, divisor=2**26)

    expected = results(lambda x, w, y: linear_loss(x / 4, w, y, reduction="sum") / 2**6, in_f64(inputs))
    assert_near(results(fused, inputs), expected, torch.float16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast(dtype, device):
    x, weight, labels = inputs = CASES["linear_cross_entropy"].inputs(device)
    half, gain = x.detach().to(dtype).requires_grad_(), torch.randn(x.shape[-1], device=device, requires_grad=True)

    def cast(function):
        return torch.autocast(device.type, dtype)(function)

    loss = cast(K.linear_cross_entropy)(x, weight, labels)
    assert_near([loss], [K.linear_cross_entropy(half, weight.to(dtype), labels)])
    found = results(cast(lambda x, w, y: K.linear_cross_entropy(x / 4, w, y)), inputs)
    assert_near(found, results(lambda x, w, y: linear_loss(x / 4, w, y), in_f64(inputs)), dtype)

    found = results(cast(K.rms_norm), [half, gain])
    assert [tensor.dtype for tensor in found] == [dtype, dtype, torch.float32]
    assert_near(found, results(rms_norm, in_f64([half, gain])), dtype)
    assert_same([cast(K.add_rms_norm)(half, x, gain)[1]], [half + x])
    assert cast(K.softmax)(half).dtype == cast(F.softmax)(half, -1).dtype
    assert cast(K.layer_norm)(half).dtype == cast(F.layer_norm)(half, gain.shape).dtype


def test_empty_tensors(device):
    x, weight = torch.ones(0, 8, device=device, requires_grad=True), torch.ones(3, 8, device=device, requires_grad=True)
    loss = K.linear_cross_entropy(K.rms_norm(K.swiglu(x, x), weight[0]), weight, x.new_zeros(0, dtype=torch.int64))
    loss.backward()
    assert loss == 0 and x.grad.shape == (0, 8) and not weight.grad.any()


BAD_CALLS = [
    (lambda x, y: K.rms_norm(x, x[0, :7]), "rms_norm: `weight` has shape [7], but must have shape [8]"),
    (lambda x, y: K.rms_norm(x.double()), "rms_norm: `x` is torch.float64, but must be float32"),
    (lambda x, y: K.rms_norm(x, eps=-1.0), "`eps` is -1.0, but must be at least 0"),
    (lambda x, y: K.rms_norm(x, eps="small"), "`eps` is 'small', but must be a number"),
    (lambda x, y: K.rms_norm(x, casting="none"), '`casting` is "none", but must be one of'),
    (lambda x, y: K.rms_norm(x, offset=1.0), "`offset` is set, but needs `weight`"),
    (lambda x, y: K.rms_norm(x, x[0].to("meta")), "`weight` is on meta, but the call runs on"),
    (lambda x, y: K.rms_norm(x.view(1, 1, 1, 1, 1, 4, 8)), "rank 7, but the limit is 6"),
    (lambda x, y: K.add_rms_norm(x, x[:1]), "`residual` has shape [1, 8], but must have shape [4, 8]"),
    (lambda x, y: K.swiglu(x[:, :7]), "needs rows of even length"),
    (lambda x, y: K.group_norm(x, 3), "`groups` is 3, but must divide the 8 channels"),
    (lambda x, y: K.rope(x, x, x, x), "both must be [batch, heads, seq, dim]"),
    (lambda x, y: K.rope(x[None, None], x[None, None], x[None, :3], x[None, :3]), "`cos` has shape [1, 3, 4]"),
    (lambda x, y: K.cross_entropy(x, y[:3]), "`labels` has shape [3], but must have shape [4]"),
    (lambda x, y: K.cross_entropy(x, y.float()), "`labels` is f32, but must be i32 or i64"),
    (lambda x, y: K.cross_entropy(x, y, divisor=float("nan")), "`divisor` is nan"),
    (lambda x, y: K.cross_entropy(x, y, divisor=2, reduction="sum"), "`divisor` is set, but needs a `reduction`"),
    (lambda x, y: K.linear_cross_entropy(x, x.half(), y), "`weight` is f16, but must be f32"),
    (lambda x, y: K.kl_div(x, x.clone().requires_grad_()), "`target` requires a gradient"),
]


@pytest.mark.parametrize(("call", "message"), BAD_CALLS, ids=range(len(BAD_CALLS)))
def test_bad_arguments_are_named(call, message, device):
    with pytest.raises(ValueError, match=re.escape(message)):
        call(torch.ones(4, 8, device=device), torch.zeros(4, dtype=torch.int64, device=device))


def test_what_is_no_dense_tensor_is_an_error():
    freed = torch.ones(4, 8)
    views = [freed, freed[1:]]
    freed.untyped_storage().resize_(0)
    for x in (None, 3.0, [1.0], torch.ones(4, 8).to_sparse(), *views):
        with pytest.raises((RuntimeError, TypeError, ValueError)):
            K.rms_norm(x)


def test_a_bad_label_is_raised_once(device):
    logits, labels = torch.zeros(2, 3, device=device), torch.tensor([0, 1000], device=device)
    with pytest.raises(kernary.FaultError, match="holds 1000 at position 1"):
        K.cross_entropy(logits, labels)
        kernary.synchronize()
    kernary.synchronize(device)
    assert K.cross_entropy(logits, labels % 3).isfinite()


def test_refusals(device):
    assert [refusal(device, dtype) for dtype in TOLERANCE] == [None] * 3
    assert refusal(torch.device(device.type), torch.float32) is None
    assert "torch.float64" in refusal(device, torch.float64)
    for kind in ("hpu", "mps", "meta"):
        assert f"not {kind}" in refusal(torch.device(kind), torch.float32)
    assert refusal(torch.device("cuda", 99), torch.float32) is not None


def test_threads_may_call_at_once(device):
    case = CASES["add_rms_norm"]
    batches = [case.inputs(device) for _ in range(8)]
    with ThreadPoolExecutor(4) as pool:
        for found, inputs in zip(pool.map(lambda inputs: results(case.fused, inputs), batches), batches, strict=True):
            assert_same(found, results(case.fused, inputs))


def test_a_fault_on_the_cpu_is_raised_in_the_thread_that_caused_it():
    def raises(label):
        try:
            K.cross_entropy(torch.zeros(1, 2), torch.tensor([label]))
        except kernary.FaultError:
            return True
        return False

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(raises, [0, 9] * 500)) == [False, True] * 500
        # That race is rare, so the cause is checked too.
        assert pool.submit(DEVICES.__getitem__, torch.device("cpu")).result() is not DEVICES[torch.device("cpu")]


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_results_are_the_same_for_any_threads_and_after_a_fork():
    x, threads = torch.randn(512, 1024), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        alone = K.rms_norm(x)
        torch.set_num_threads(3)
        assert_same([K.rms_norm(x)], [alone])
        child = multiprocessing.get_context("fork").Process(target=K.rms_norm, args=(x,), daemon=True)
        child.start()
        child.join(60)
        assert child.exitcode == 0
    finally:
        torch.set_num_threads(threads)
