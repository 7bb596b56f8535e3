"""What users do to parameters and state between steps. The reference is torch's AdamW, or the same run in f32."""

import copy
import io
from functools import partial
from itertools import permutations
from pathlib import Path

import pytest
import torch
from kernary.optim import FusedAdamW, FusedLamb
from op_cases import assert_same
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict

RELEASED = Path(__file__).resolve().parents[3] / "tests/data/v1/optimizers"
assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-5)
both = pytest.mark.parametrize("kind", [FusedAdamW, FusedLamb])


def network(device="cpu", width=16):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, width), nn.Tanh(), nn.Linear(width, 16)).to(device)


def train(model, optimizer, steps):
    for step in steps:
        x = torch.randn(8, 16, generator=torch.Generator().manual_seed(step)).to(model[0].weight)
        optimizer.zero_grad(set_to_none=False)
        (model(x) - x.flip(1)).square().mean().backward()
        optimizer.step()


def assert_as_torch(run):
    """`run` trains with the class of optimizer that it is given, and returns the tensors to compare."""
    assert_close(*([tensor.detach() for tensor in run(kind)] for kind in (FusedAdamW, torch.optim.AdamW)))


def through_the_host(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), map_location="cpu")


@both
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_write_through_data_survives_the_next_step(kind, dtype, device):
    params = [torch.ones(5, 7, dtype=each, device=device) for each in (dtype, torch.float32)]
    optimizer = kind(params, lr=0.01, master_weights=True)
    for step in range(4):
        grad = torch.randn(5, 7).to(params[0])
        for param in params:
            param.grad = grad.to(param)
            if step == 2:
                param.data[1:3] = 5.0
        optimizer.step()
    assert_same([optimizer.state[params[0]]["master"]], [params[1]])


@pytest.mark.parametrize(
    "make",
    [FusedLamb, partial(FusedLamb, stochastic_rounding=True), partial(FusedAdamW, lr=2e-4, stochastic_rounding=3)],
    ids=["lamb", "lamb-stochastic", "adamw-stochastic"],
)
def test_bf16_trains_as_f32_does(make, device):
    drops = []
    for dtype in (torch.float32, torch.bfloat16):
        model = network(device, 32).to(dtype)
        x = torch.randn(64, 16).to(device)
        optimizer, losses = make(model.parameters()), []
        for _ in range(300):
            optimizer.zero_grad()
            losses.append((model(x.to(dtype)).float() - x.flip(1)).square().mean())
            losses[-1].backward()
            optimizer.step()
        drops.append((losses[0] - losses[-1]).item())
    assert drops[0] > 0.1
    assert drops[1] == pytest.approx(drops[0], rel=0.05)


@both
def test_stochastic_rounding_keeps_no_master_and_follows_its_seed(kind, device):
    def run(seed):
        groups = [{"params": [torch.ones(4096, dtype=torch.bfloat16, device=device)]} for _ in range(2)]
        params, optimizer = [group["params"][0] for group in groups], kind(groups, lr=0.02, stochastic_rounding=seed)
        for param in params:
            param.grad = torch.ones_like(param)
        optimizer.step()
        assert {value.dtype for value in optimizer.state[params[0]].values()} == {torch.int64, torch.bfloat16}
        return params

    assert_same(run(0), run(True))
    assert not torch.equal(run(0)[0], run(1)[0])
    assert not torch.equal(*run(0))


STATE_EDITS = {
    "deleted": lambda states, param: states.pop(param),
    "zeroed": lambda states, param: [value.zero_() for value in states[param].values()],
    "step_filled": lambda states, param: states[param]["step"].fill_(100),
    "step_replaced": lambda states, param: states[param].update(step=torch.tensor(0.0)),
    "moment_transposed": lambda states, param: states[param].update(exp_avg=states[param]["exp_avg"].T),
}


@pytest.mark.parametrize("edit", STATE_EDITS)
def test_one_parameters_state_is_edited(edit, device):
    def run(kind):
        model = network(device)
        optimizer = kind(model.parameters(), lr=0.01)
        train(model, optimizer, range(5))
        STATE_EDITS[edit](optimizer.state, model[2].weight)
        train(model, optimizer, range(5, 8))
        return model.parameters()

    assert_as_torch(run)


LAYOUTS = {
    "dense": torch.clone,
    "channels_last": lambda values: values.contiguous(memory_format=torch.channels_last),
    "with_gaps": lambda values: values.repeat(1, 1, 1, 2)[..., : values.shape[-1]],
    "every_other": lambda values: values.repeat_interleave(2, -1)[..., ::2],
}


@pytest.mark.parametrize("later", LAYOUTS)
@pytest.mark.parametrize("at_first", LAYOUTS)
def test_parameters_and_gradients_of_any_strides(at_first, later, device):
    def run(kind):
        torch.manual_seed(0)
        param = LAYOUTS[at_first](torch.randn(2, 3, 4, 5).to(device))
        optimizer = kind([param], lr=0.01)
        for step, grad_layout in enumerate(LAYOUTS.values()):
            param.grad = grad_layout(torch.randn(2, 3, 4, 5).to(device))
            optimizer.step()
            if step == 1:
                param.data = LAYOUTS[later](param.data.contiguous())
        return [param]

    assert_as_torch(run)


def test_a_parameter_that_overlaps_itself_is_refused():
    param = torch.ones(1).expand(3)
    param.grad = torch.ones(3)
    with pytest.raises(ValueError, match="must not overlap itself"):
        FusedAdamW([param]).step()


@both
@pytest.mark.parametrize("dtypes", list(permutations([torch.float32, torch.float16, torch.bfloat16], 2)), ids=str)
def test_a_model_is_cast_between_steps(kind, dtypes, device):
    models = [network(device).to(dtype) for dtype in (dtypes[0], torch.float32)]
    for model, dtype in zip(models, (dtypes[1], torch.float32), strict=True):
        optimizer = kind(model.parameters(), lr=0.01, eps=1e-3)
        train(model, optimizer, range(3))
        train(model.to(dtype), optimizer, range(3, 6))
    torch.testing.assert_close(*(list(model.float().parameters()) for model in models), rtol=0, atol=4e-3)


@pytest.mark.parametrize("tie", ["listed_twice", "data", "transposed", "across_groups"])
@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_parameters_that_share_memory_are_stepped_in_turn(tie, device):
    def run(kind):
        model = network(device)
        groups = [{"params": list(model[0].parameters())}, {"params": list(model[2].parameters())}]
        if tie == "listed_twice":
            groups[0]["params"].append(model[0].weight)
        else:
            model[2].weight.data = model[0].weight.data.T if tie == "transposed" else model[0].weight.data
        if tie != "across_groups":
            groups[0]["params"] += groups.pop()["params"]
        train(model, kind(groups, lr=0.01, foreach=False), range(3))
        return model.parameters()

    assert_as_torch(run)


def test_a_transposed_tie_that_is_made_between_steps_loses_no_update(device):
    def run(kind):
        model = network(device)
        optimizer = kind(model.parameters(), lr=0.01, foreach=False)
        train(model, optimizer, [0])
        model[2].weight.data = model[0].weight.data.T
        train(model, optimizer, [1, 2])
        return model.parameters()

    assert_as_torch(run)


def test_tied_parameters_with_master_weights_are_refused():
    model = network().bfloat16()
    model[2].weight.data = model[0].weight.data
    with pytest.raises(ValueError, match=r"share their memory.*`b.weight = a.weight`"):
        train(model, FusedLamb(model.parameters()), [0])
    assert_same([model[0].weight], [network()[0].weight.bfloat16()])


@both
def test_a_parameter_grows_with_its_moments(kind, device):
    param = torch.ones(4, 8, dtype=torch.bfloat16, device=device)
    optimizer, param.grad = kind([param], master_weights=True), torch.ones_like(param)
    optimizer.step()
    param.data = torch.cat([param.data, param.data])
    param.grad, state = torch.ones_like(param), optimizer.state[param]
    with pytest.raises(ValueError, match=r"shape \[4, 8\] for `exp_avg`, but needs shape \[8, 8\]"):
        optimizer.step()
    state.update({key: torch.cat([state[key]] * 2) for key in ("exp_avg", "exp_avg_sq")})
    optimizer.step()
    assert state["step"] == 2 and state["master"].max() < 1 and torch.equal(state["master"].bfloat16(), param)


MASTERS, STOCHASTIC = {"master_weights": True}, {"stochastic_rounding": 5}


@pytest.mark.parametrize(
    ("kind", "own", "saved", "has_master", "seed"),
    [
        (FusedLamb, {}, {}, True, False),
        (FusedLamb, {}, STOCHASTIC, False, 5),
        (FusedLamb, STOCHASTIC, {}, False, 5),
        (FusedAdamW, MASTERS, {}, True, False),
        (FusedAdamW, MASTERS, STOCHASTIC, True, False),
        (FusedAdamW, STOCHASTIC, MASTERS, False, 5),
        (FusedAdamW, {"stochastic_rounding": True}, STOCHASTIC, False, 5),
        (FusedAdamW, {}, MASTERS, True, False),
    ],
)
def test_a_load_keeps_master_weights_and_stochastic_rounding(kind, own, saved, has_master, seed):
    model = network().bfloat16()
    first, resumed = FusedAdamW(model.parameters(), **saved), kind(model.parameters(), **own)
    train(model, first, [0])
    resumed.load_state_dict(first.state_dict())
    train(model, resumed, [1])
    assert ("master" in resumed.state[model[0].bias]) == has_master
    assert resumed.param_groups[0]["stochastic_rounding"] == seed


@both
def test_state_of_the_users_own_is_kept(kind):
    model = network()
    first, resumed = kind(model.parameters()), kind(model.parameters())
    own = {"warm_up": {"step": 3}, "resets": 2, model[0].bias: {"is_slow": True}}
    first.state.update(own)
    resumed.load_state_dict(through_the_host(first))
    assert resumed.state == own
    train(model, resumed, [0])
    assert resumed.state[model[0].bias]["is_slow"] and resumed.state[model[0].bias]["step"] == 1


@both
def test_a_state_finds_its_parameters_by_name(kind, device):
    model = network(device).half()
    optimizer = kind(model.named_parameters(), lr=0.01, eps=1e-3)
    train(model, optimizer, range(3))
    twin, saved = copy.deepcopy(model), through_the_host(optimizer)
    resumed = kind([(f"module.{name}", param) for name, param in twin.named_parameters()][::-1])
    resumed.load_state_dict(saved)
    assert resumed.param_groups[0]["param_names"][0] == "module.2.bias"
    train(model, optimizer, range(3, 5))
    train(twin, resumed, range(3, 5))
    assert_same(list(twin.parameters()), list(model.parameters()))

    with pytest.raises(ValueError, match=r"no parameter named 'a'.*delete `param_names`"):
        kind(zip("abcd", model.parameters(), strict=True)).load_state_dict(saved)
    with pytest.raises(ValueError, match="some are there twice"):
        kind(zip(["0.bias"] * 4, model.parameters(), strict=True)).load_state_dict(saved)


def test_a_distributed_checkpoint_is_not_put_in_order_twice():
    model = network()
    optimizer = FusedAdamW(model.named_parameters())
    train(model, optimizer, range(2))
    resumed = FusedAdamW(list(model.named_parameters())[::-1])
    set_optimizer_state_dict(model, resumed, get_optimizer_state_dict(model, optimizer))
    assert_same(*([each.state[param] for param in model.parameters()] for each in (resumed, optimizer)))


@both
def test_a_state_in_another_order_never_swaps_the_weights(kind, device):
    params = [torch.full((3,), value, dtype=torch.float16, device=device) for value in (1.0, -7.0)]
    for param in params:
        param.grad = torch.ones_like(param)
    first, second = kind(params, lr=0.0), kind(params[::-1])
    first.step()
    second.load_state_dict(first.state_dict())
    second.step()
    assert [param[0].item() for param in params] == [1.0, -7.0]


def test_a_load_keeps_rate_tensors_and_entries_of_the_users_own(device):
    model, rate = network(device), torch.tensor(0.5, device=device)
    groups = lambda: [{"params": model[0].parameters()}, {"params": model[2].parameters()}]  # noqa: E731
    first, resumed = FusedAdamW(groups(), lr=0.25), FusedAdamW(groups(), lr=rate)
    train(model, first, [0])
    first.param_groups[1]["lr"], first.state[model[0].bias]["resets"] = 0.125, 2
    resumed.load_state_dict(through_the_host(first))
    rates = [group["lr"] for group in resumed.param_groups]
    assert rates[0] is rate and rates == [0.25, 0.125] and rates[1].device == device
    assert resumed.state[model[0].bias]["resets"] == 2
    resumed.add_param_group({"params": [torch.ones(1, device=device)]})
    assert resumed.param_groups[2]["lr"] == 0.5


@both
def test_a_released_state_dict_goes_on_as_it_would_have(kind, device):
    saved = torch.load(RELEASED / f"{kind.__name__}.pt", map_location=device)
    params = saved["params"]
    optimizer = kind(params, master_weights=False)
    optimizer.load_state_dict(saved["optimizer"])
    for param in params:
        param.grad = torch.tensor([-0.25, 0.5]).to(param)
    optimizer.step()
    torch.testing.assert_close(params, saved["next_params"], rtol=1e-6, atol=0)


@both
def test_an_optimizer_that_the_release_pickled_whole_goes_on(kind):
    optimizer, next_params = torch.load(RELEASED / "pickled.pt", weights_only=False)[kind.__name__]
    *params, bf16 = optimizer.param_groups[0]["params"]
    optimizer.add_param_group({"params": [torch.ones(2)]})
    for param in (*params, bf16):
        param.grad = torch.tensor([-0.25, 0.5]).to(param)
    optimizer.step()
    torch.testing.assert_close([*params, bf16], next_params)
    assert [state["step"] for state in optimizer.state.values()] == [2] * 4
    assert ("master" in optimizer.state[bf16]) == (kind is FusedLamb)


def test_a_released_lamb_run_in_bf16_gains_master_weights():
    saved = torch.load(RELEASED / "FusedLamb.pt")
    optimizer = FusedLamb(saved["params"])
    optimizer.load_state_dict(saved["optimizer"])
    state, param = optimizer.state[saved["params"][2]], saved["params"][2]
    assert_same([state["master"], state["exp_avg"]], [param.float(), saved["optimizer"]["state"][2]["exp_avg"].float()])


@pytest.mark.parametrize("make", [FusedLamb, partial(FusedAdamW, max_grad_norm=1.0)], ids=["lamb", "clipping"])
def test_a_flat_partition_is_refused_but_a_twin_of_each_parameter_is_not(make):
    model = network()
    optimizer = make([{"params": [model[0].weight]}, {"params": [model[0].bias, model[2].bias]}])
    vectors = optimizer.param_groups[1]
    vectors["params"] = [param.detach().clone() for param in vectors["params"]]
    train(model, optimizer, [0])
    vectors["params"], before = [torch.ones(16)], model[0].weight.clone()
    with pytest.raises(ValueError, match="flat partition of 16 elements"):
        train(model, optimizer, [1])
    assert_same([model[0].weight], [before])


def test_a_model_moves_after_its_optimizer_has_stepped(cuda):
    def run(kind):
        model = network()
        optimizer = kind(model.parameters(), lr=0.01)
        train(model, optimizer, [0])
        model.to(cuda)
        optimizer.load_state_dict(optimizer.state_dict())
        train(model, optimizer, [1])
        return model.parameters()

    assert_as_torch(run)


def test_state_is_offloaded_and_brought_back(cuda):
    def run(kind):
        model = network(cuda)
        optimizer = kind(model.parameters(), lr=0.01)
        for step in range(3):
            train(model, optimizer, [step])
            for device in ("cpu", cuda):
                model.to(device)
                for state in optimizer.state.values():
                    state.update({key: value.to("cpu" if key == "step" else device) for key, value in state.items()})
        return model.parameters()

    assert_as_torch(run)


def test_a_captured_step_follows_its_rate_after_a_resume(cuda):
    model = network(cuda)
    optimizer = FusedAdamW(model.parameters(), lr=torch.tensor(0.01, device=cuda))
    train(model, optimizer, [0])
    optimizer.load_state_dict(through_the_host(optimizer))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        optimizer.step()
    optimizer.param_groups[0]["lr"].fill_(0.0)
    before = model[0].weight.clone()
    graph.replay()
    assert torch.equal(model[0].weight, before) and optimizer.state[model[0].weight]["step"] == 2

    optimizer.param_groups[0]["lr"] = torch.tensor(0.01)
    with pytest.raises(RuntimeError, match="`lr` is a tensor on the host"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        optimizer.step()
