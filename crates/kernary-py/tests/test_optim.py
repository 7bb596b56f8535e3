import copy
import functools
import inspect
import io
import json
import math
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch
from kernary.optim import FusedAdamW, FusedLamb
from op_cases import assert_same
from safetensors import safe_open
from torch.optim.optimizer import register_optimizer_step_pre_hook

ANSWERS = Path(__file__).resolve().parents[3] / "tests/data/answers.safetensors"
with safe_open(ANSWERS, "pt") as file:
    RECORDED = {name: json.loads(text) for name, text in file.metadata().items() if name.startswith(("lamb", "adamw"))}

both = pytest.mark.parametrize("kind", [FusedAdamW, FusedLamb])


def parameters(device, dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    params = [torch.randn(shape, generator=generator) for shape in [(7, 5), (33,), (), (0, 2), (4, 3, 2, 2)]]
    params[-1] = params[-1].contiguous(memory_format=torch.channels_last)
    return [p.to(device, dtype).requires_grad_() for p in params]


def set_gradients(params, seed, scale=1.0, without=()):
    generator = torch.Generator().manual_seed(seed)
    for index, p in enumerate(params):
        grad = torch.randn(p.shape, generator=generator).bfloat16().float() * scale
        p.grad = None if index in without else grad.to(p)


def train(optimizer, params, steps):
    for step in steps:
        set_gradients(params, step, without={0: [1], 2: [0, 4]}.get(step, []))
        optimizer.step()


@pytest.mark.parametrize("name", sorted(RECORDED))
def test_the_peers_recorded_answers(name, device):
    options = dict(RECORDED[name])
    op, peer = options.pop("op"), options.pop("peer")
    with safe_open(ANSWERS, "pt") as file:
        count = sum(key.startswith(f"{name}/in/p") for key in file.keys())  # noqa: SIM118
        start, grads, ends = (
            [file.get_tensor(f"{name}/{x}{i}") for i in range(count)] for x in ("in/p", "in/g", "out/p")
        )
    params = [p.to(device, copy=True) for p in start]
    optimizer = FusedLamb(params, preset=peer, **options) if op == "lamb" else FusedAdamW(params, **options)
    for row in zip(*grads, strict=True):
        for p, grad in zip(params, row, strict=True):
            p.grad = grad.to(device)
        optimizer.step()
    for p, before, after in zip(params, start, ends, strict=True):
        torch.testing.assert_close(p.cpu(), after, rtol=2e-7, atol=1e-4 * (after - before).abs().max().item())


@pytest.mark.parametrize(("preset", "expected"), [("deepspeed", 2.888197), ("optax", 2.646447), ("apex", 2.9)])
def test_lamb_presets(preset, expected, device):
    p = torch.tensor([3.0, 4.0], device=device)
    p.grad = p / 5
    FusedLamb([p], lr=0.1, weight_decay=0, preset=preset).step()
    assert p[0].item() == pytest.approx(expected, abs=2e-6)


def test_the_arguments_of_deepspeeds_step(device):
    p, frozen = torch.tensor([3.0, 4.0], device=device), torch.ones(1, device=device)
    grad, half = torch.tensor([96.0, 128.0], device=device).half(), torch.zeros(2, device=device).half()
    optimizer = FusedLamb([p, frozen], 0.1, max_grad_norm=1.0)
    optimizer.step(grads=[grad, None], output_params=[[half, None]], scale=16.0, grad_norms=[320.0])
    torch.testing.assert_close(optimizer.state[p]["exp_avg"].cpu(), torch.tensor([0.03, 0.04]))
    assert optimizer.get_lamb_coeffs() == [pytest.approx(1.118035, abs=1e-5)]
    assert_same([half, frozen], [p.half(), torch.ones_like(frozen)])
    with pytest.raises(ValueError, match=r"`grads` has lists of \[1\] entries"):
        optimizer.step(grads=[grad])


@pytest.mark.parametrize("options", [{}, {"amsgrad": True, "maximize": True}], ids=["plain", "amsgrad"])
def test_adamw_matches_torch_with_groups_a_schedule_and_missing_gradients(options, device):
    def run(kind, dtype):
        params = parameters(device, dtype)
        groups = [{"params": params[:2], "weight_decay": 0.3}, {"params": params[2:], "betas": (0.5, 0.9)}]
        optimizer = kind(groups, lr=0.1, **options)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=6)
        for step in range(5):
            train(optimizer, params, [step])
            schedule.step()
        return [p.float() for p in params], [int(optimizer.state[p]["step"]) for p in params]

    torch.testing.assert_close(run(FusedAdamW, torch.float32), run(torch.optim.AdamW, torch.float64))


def test_clipping_spans_all_groups(device):
    ours, theirs = parameters(device), parameters(device)
    fused = FusedAdamW([{"params": ours[:1]}, {"params": ours[1:]}], eps=1.0, lr=1.0, max_grad_norm=0.5)
    train(fused, ours, [1])
    set_gradients(theirs, 1)
    torch.nn.utils.clip_grad_norm_(theirs, 0.5)
    torch.optim.AdamW(theirs, eps=1.0, lr=1.0).step()
    torch.testing.assert_close(ours, theirs)


@both
@pytest.mark.parametrize("unscales", [False, True])
@pytest.mark.parametrize("max_grad_norm", [0.0, 1.0])
def test_grad_scaler_unscales_and_skips(kind, unscales, max_grad_norm, device):
    scaled, plain = parameters(device), parameters(device)
    optimizers = [kind(params, lr=0.1, eps=0.1, max_grad_norm=max_grad_norm) for params in (scaled, plain)]
    scaler = torch.amp.GradScaler(device.type, init_scale=1024)
    scaler.scale(torch.ones((), device=device))
    for step in range(3):
        set_gradients(scaled, step, scaler.get_scale())
        if step == 1:
            scaled[1].grad[5] = float("inf")
        else:
            set_gradients(plain, step)
            optimizers[1].step()
        if unscales:
            scaler.unscale_(optimizers[0])
        scaler.step(optimizers[0])
        scaler.update()
    assert scaler.get_scale() == 512 and optimizers[0].state[scaled[0]]["step"] == 2
    torch.testing.assert_close(scaled, plain)


class Forwarding:
    def __init__(self, optimizer):
        self.optimizer = optimizer

    def __getattr__(self, name):
        optimizer = self.optimizer
        return getattr(optimizer, name)


def clip(optimizer, *_):
    torch.nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 1.0)


@pytest.mark.parametrize("case", ["wrapper", "subclass", "replaced_step", "hook", "global_hook"])
def test_grad_scaler_unscales_for_code_that_comes_before_the_kernel(case, device):
    def run(kind, cleanup):
        class Clipping(kind):
            @torch.no_grad()
            def step(self):
                clip(self)
                super().step()

        params = parameters(device)
        optimizer = (Clipping if case == "subclass" else kind)(params, lr=0.1, eps=0.1)
        torch.optim.lr_scheduler.StepLR(optimizer, 1)
        if case == "wrapper":
            optimizer = Forwarding(optimizer)
        elif case == "replaced_step":
            optimizer.step = functools.wraps(inner := optimizer.step)(lambda: (clip(optimizer), inner()))
        elif case == "hook":
            optimizer.register_step_pre_hook(clip)
        elif case == "global_hook":
            cleanup.enter_context(register_optimizer_step_pre_hook(clip))
        scaler = torch.amp.GradScaler(device.type)
        scaler.scale(torch.ones((), device=device))
        for step in range(3):
            set_gradients(params, step, math.inf if step == 1 else scaler.get_scale())
            scaler.step(optimizer)
            scaler.update()
        return params

    with ExitStack() as cleanup:
        ours = run(FusedAdamW, cleanup)
    with ExitStack() as cleanup:
        torch.testing.assert_close(ours, run(torch.optim.AdamW, cleanup))


@both
def test_grad_scaler_leaves_a_scheduled_step_to_the_kernel(kind, device):
    params = parameters(device, torch.float16)
    optimizer, scaler = type("Subclass", (kind,), {})(params), torch.amp.GradScaler(device.type, init_scale=8)
    torch.optim.lr_scheduler.StepLR(optimizer, 1)
    scaler.scale(torch.ones((), device=device))
    set_gradients(params, 0, 8.0)
    scaled = params[0].grad.clone()
    scaler.step(optimizer)
    assert torch.equal(params[0].grad, scaled)
    torch.testing.assert_close(optimizer.state[params[0]]["exp_avg"], scaled.float() / 80)


@both
@pytest.mark.parametrize(
    ("dtype", "masters"),
    [(torch.float32, False), (torch.float16, False), (torch.bfloat16, False), (torch.bfloat16, True)],
)
def test_a_resumed_run_is_bit_identical(kind, dtype, masters, device):
    params, file = parameters(device, dtype), io.BytesIO()
    optimizer = kind(params, lr=0.1, master_weights=masters)
    train(optimizer, params, range(3))
    torch.save(optimizer.state_dict(), file)
    file.seek(0)
    copies = [p.detach().clone().requires_grad_() for p in params]
    resumed = kind(copies, lr=5.0, master_weights=False)
    resumed.load_state_dict(torch.load(file, map_location="cpu"))
    train(optimizer, params, range(3, 5))
    train(resumed, copies, range(3, 5))
    assert_same(copies, params)
    assert_same([resumed.state_dict()["state"]], [optimizer.state_dict()["state"]])


@both
def test_master_weights_add_up_small_steps_and_follow_edits(kind, device):
    halves = parameters(device, torch.bfloat16)
    singles = [p.detach().float() for p in halves]
    optimizers = [kind(halves, lr=1e-3, master_weights=True), kind(singles, lr=1e-3)]
    for optimizer, params in zip(optimizers, (halves, singles), strict=True):
        train(optimizer, params, range(3))
        params[0].data[0] = 7.0
        train(optimizer, params, range(3, 6))
    torch.testing.assert_close([optimizers[0].state[p]["master"] for p in halves], singles)
    assert_same(halves, [optimizers[0].state[p]["master"].bfloat16() for p in halves])


@pytest.mark.parametrize("kinds", [(torch.optim.AdamW, FusedAdamW), (FusedAdamW, torch.optim.AdamW)])
def test_adamw_takes_over_from_torch_and_hands_back(kinds, device):
    params, copies = parameters(device), parameters(device)
    first, second = kinds[0](params, lr=0.1), kinds[1](copies)
    train(first, params, range(3))
    torch._foreach_copy_([p.detach() for p in copies], [p.detach() for p in params])
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    train(first, params, [3])
    train(second, copies, [3])
    torch.testing.assert_close(copies, params)


@both
def test_a_state_that_does_not_fit_changes_nothing(kind):
    params = parameters("cpu")
    optimizer = kind(params, lr=0.1)
    train(optimizer, params, [1])
    good = copy.deepcopy(optimizer.state_dict())
    for message, spoil in {
        "version 3": lambda saved: saved["param_groups"][0].update(kernary_version=3),
        "`lr` is -1": lambda saved: saved["param_groups"][0].update(lr=-1),
        r"\[4\] parameters": lambda saved: saved["param_groups"][0]["params"].pop(),
        r"shape \[1\] for `exp_avg`": lambda saved: saved["state"][1].update(exp_avg=torch.ones(1)),
        "`step` of -3": lambda saved: saved["state"][1].update(step=-3),
    }.items():
        spoil(saved := copy.deepcopy(good))
        with pytest.raises(ValueError, match=message):
            optimizer.load_state_dict(saved)
        assert optimizer.state_dict()["param_groups"] == good["param_groups"]
        assert_same([optimizer.state_dict()["state"]], [good["state"]])


@pytest.mark.parametrize("at_first", [False, True])
def test_master_weights_can_change_but_amsgrad_cannot(at_first):
    params = parameters("cpu", torch.bfloat16)
    optimizer = FusedAdamW(params, amsgrad=at_first, master_weights=at_first)
    train(optimizer, params, [1])
    optimizer.param_groups[0]["master_weights"] = not at_first
    optimizer.step()
    assert ("master" in optimizer.state[params[0]]) != at_first and optimizer.state[params[0]]["step"] == 2
    optimizer.param_groups[0]["amsgrad"] = not at_first
    with pytest.raises(ValueError, match=f"`amsgrad` is {not at_first}, but must stay"):
        optimizer.step()


@both
def test_a_bad_group_stops_the_whole_step(kind, device):
    params = parameters(device)
    optimizer = kind([{"params": params[:1]}, {"params": params[1:]}])
    optimizer.param_groups[1]["lr"] = float("nan")
    with pytest.raises(ValueError, match="`lr` is NaN"):
        train(optimizer, params, [1])
    assert_same(params, parameters(device))


@both
def test_a_step_is_seen_by_autograd_and_returns_the_closures_loss(kind):
    p = torch.ones(3, requires_grad=True)
    stale = p.square().sum()
    assert copy.deepcopy(kind([p])).step() is None
    assert kind([p]).step(lambda: (p.sum().backward(), 5.0)[1]) == 5.0
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


def test_bad_settings_and_gradients():
    p = torch.ones(3)
    for message, make in {
        "`beta2` is 1.0": lambda: FusedAdamW([p], betas=(0.9, 1.0)),
        "`max_grad_norm` is -1": lambda: FusedAdamW([{"params": [p], "max_grad_norm": -1}]),
        "`amsgrad` is set": lambda: FusedLamb([p], amsgrad=True),
        "`preset` is 'adam'": lambda: FusedLamb([p], preset="adam"),
        "are both set": lambda: FusedLamb([p], master_weights=True, stochastic_rounding=True),
        "`stochastic_rounding` is 'yes'": lambda: FusedAdamW([p], stochastic_rounding="yes"),
        "must not exceed": lambda: FusedLamb([p], min_coeff=20.0),
    }.items():
        with pytest.raises(ValueError, match=message):
            make()
    p.grad = torch.ones(3).to_sparse()
    with pytest.raises(ValueError, match="must be dense"):
        FusedAdamW([p]).step()


@pytest.mark.parametrize(
    ("dtype", "message"), [(torch.float64, "is torch.float64"), (torch.int32, "must be of floats")]
)
def test_a_parameter_of_another_dtype_is_named(dtype, message):
    param = torch.ones(3, dtype=dtype)
    with pytest.raises(ValueError, match=f"lamb: `params` .*{message}"):
        FusedLamb([param]).step(grads=[torch.ones(3)])


def test_a_parameter_whose_storage_was_freed_is_refused(device):
    param = torch.ones(8, device=device)[4:]
    optimizer, param.grad = FusedAdamW([param]), torch.ones(4, device=device)
    optimizer.step()
    param.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="`params` has no memory of its own"):
        optimizer.step()


def test_adamw_takes_every_argument_of_torch():
    ours, torchs = (set(inspect.signature(kind).parameters) for kind in (FusedAdamW, torch.optim.AdamW))
    assert torchs <= ours
    param = torch.ones(2, requires_grad=True)
    param.grad = torch.ones(2)
    FusedAdamW([param], lr=0.5, weight_decay=0.0, fused=True, foreach=False, capturable=True).step()
    assert param.tolist() == pytest.approx([0.5, 0.5])
    with pytest.raises(ValueError, match="`differentiable` is set"):
        FusedAdamW([param], differentiable=True)
