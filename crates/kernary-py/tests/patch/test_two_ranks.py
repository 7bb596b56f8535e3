"""Two gloo ranks on loopback against one process on the whole batch. Each rank runs this file as a program."""

import copy
import math
from functools import partial
from itertools import product
from unittest.mock import patch

import kernary
import parallel_logits
import pytest
import torch
import torch.distributed as dist
from kernary._block.node import Block
from kernary.optim import FusedAdamW, FusedLamb
from ranks import RANKS, assert_passed, logs_of_ranks, run_as_rank
from tiny_models import LAYERS, VOCABULARY, build
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

OPTIMIZERS = [
    partial(FusedLamb, lr=0.05, weight_decay=0.1),
    partial(FusedLamb, lr=0.05, preset="apex", max_grad_norm=0.05, eps=1e-2),
    partial(FusedAdamW, lr=0.05, max_grad_norm=0.05, eps=1e-2, amsgrad=True),
]


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def assert_same(found, expected, atol=2e-6):
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(whole(one), whole(other), rtol=1e-5, atol=atol)


def small_pair():
    """Shards of 4 and 3 rows, and a last layer of one row, of which the second rank holds nothing."""
    torch.manual_seed(0)
    alone = nn.Sequential(nn.Linear(5, 7), nn.Tanh(), nn.Linear(7, 1))
    return alone, fully_shard(copy.deepcopy(alone), mesh=init_device_mesh("cpu", (RANKS,)))


def backward(model, seed, share=True, scale=lambda loss: loss):
    x = torch.randn(6, 5, generator=torch.Generator().manual_seed(seed))
    model.zero_grad()
    scale((model(x.chunk(RANKS)[dist.get_rank()] if share else x) - 1).square().mean()).backward()


def fsdp_matches_one_process():
    for make in OPTIMIZERS:
        models = small_pair()
        optimizers = [make(model.parameters()) for model in models]
        for seed in range(3):
            for model, optimizer, share in zip(models, optimizers, (False, True), strict=True):
                backward(model, seed, share)
                optimizer.step()
        assert_same(models[1].parameters(), models[0].parameters())
        if make.func is FusedLamb:
            assert optimizers[1].get_lamb_coeffs() == pytest.approx(optimizers[0].get_lamb_coeffs(), rel=1e-5)


def a_nan_on_one_rank_skips_the_step_on_both():
    _, model = small_pair()
    before = [whole(param).clone() for param in model.parameters()]
    optimizer, scaler = FusedLamb(model.parameters()), torch.amp.GradScaler("cpu")
    backward(model, 0, scale=scaler.scale)
    if dist.get_rank() == 1:
        model[0].bias.grad.to_local()[0] = math.nan
    scaler.step(optimizer)
    assert_same(model.parameters(), before, atol=0)
    assert all(state["step"] == 0 for state in optimizer.state.values())


def state_resumes_sharded_or_whole():
    alone, model = small_pair()
    make = OPTIMIZERS[1]
    reference, optimizer = make(alone.parameters()), make(model.parameters())
    for seed in range(3):
        if seed == 1:
            saved, optimizer = get_optimizer_state_dict(model, optimizer), make(model.parameters())
            model.zero_grad()
            set_optimizer_state_dict(model, optimizer, saved)
        if seed == 2:
            optimizer = make(model.parameters())
            optimizer.load_state_dict(reference.state_dict())
        backward(alone, seed, share=False)
        backward(model, seed)
        reference.step()
        optimizer.step()
    assert_same(model.parameters(), alone.parameters())


def other_placements_and_master_weights():
    torch.manual_seed(0)
    line = init_device_mesh("cpu", (RANKS,))
    copies, cuts = (init_device_mesh("cpu", shape) for shape in ((RANKS, 1), (1, RANKS)))
    places = [(line, [Shard(1)]), (line, [Replicate()]), None, *((m, [Replicate(), Shard(0)]) for m in (copies, cuts))]

    def placed(tensor, place):
        return tensor.clone() if place is None else distribute_tensor(tensor.clone(), *place, src_data_rank=None)

    values, grads = torch.randn(2, len(places), 3, 5).bfloat16()
    alone = [nn.Parameter(value.clone()) for value in values]
    params = [nn.Parameter(placed(value, place)) for value, place in zip(values, places, strict=True)]
    for one, other, grad, place in zip(alone, params, grads, places, strict=True):
        one.grad, other.grad = grad, placed(grad, place)
    params[1].grad = DTensor.from_local(grads[1] / RANKS, line, [Partial()])
    optimizers = [OPTIMIZERS[1](each, master_weights=True) for each in (alone, params)]
    for optimizer in optimizers * 2:
        optimizer.step()
    expected, found = ([state["master"] for state in optimizer.state.values()] for optimizer in optimizers)
    assert_same(found, expected)
    assert_same(params, [master.bfloat16() for master in found], atol=0)
    with pytest.raises(ValueError, match=r"one of `grads` is a Tensor of shape \[3, 5\], but must be a DTensor"):
        optimizers[1].step(grads=list(grads))


def zero_redundancy_clips_by_the_whole_norm_and_resumes():
    for make in OPTIMIZERS:
        alone = small_pair()[0]
        model = nn.parallel.DistributedDataParallel(copy.deepcopy(alone))
        make_shared = partial(ZeroRedundancyOptimizer, optimizer_class=make.func, **make.keywords)
        reference, optimizer = make(alone.parameters()), make_shared(model.parameters())
        for seed in range(4):
            if seed == 2:
                optimizer.consolidate_state_dict(to=0)
                saved = [optimizer.state_dict() if dist.get_rank() == 0 else None]
                dist.broadcast_object_list(saved, src=0)
                optimizer = make_shared(model.parameters())
                optimizer.load_state_dict(saved[0])
            backward(alone, seed, share=False)
            backward(model, seed)
            reference.step()
            optimizer.step()
        assert_same(model.parameters(), alone.parameters())


def ranks_that_disagree_both_get_an_error():
    _, model = small_pair()
    backward(model, 0)
    with pytest.raises(ValueError, match=r"rank 0 has max_grad_norm=None where rank 1 has max_grad_norm=1"):
        FusedAdamW(model.parameters(), max_grad_norm=float(dist.get_rank())).step()
    with pytest.raises(ValueError, match=r"torch.float32\[1\] where rank 1 has nothing"):
        FusedLamb(list(model.parameters())[: 4 - dist.get_rank()]).step()


def test_fsdp1_is_refused_where_whole_norms_are_needed():
    param = nn.Parameter(torch.ones(4))
    param.grad, param._fsdp_flattened = torch.ones(4), True
    FusedAdamW([param]).step()
    with pytest.raises(ValueError, match="FSDP1"):
        FusedLamb([param]).step()


def train_patched(wrap):
    stock, model = build("Granite", "cpu"), build("Granite", "cpu")
    assert not kernary.patch(model).left
    models = [stock, wrap(model)]
    tokens = torch.randint(3, VOCABULARY, (2 * RANKS, 12), generator=torch.Generator().manual_seed(1))
    for each, batch in zip(models, (tokens, tokens.chunk(RANKS)[dist.get_rank()]), strict=True):
        optimizer, losses = FusedLamb(each.parameters(), lr=0.02, preset="apex", eps=1e-4), []
        for _ in range(3):
            optimizer.zero_grad()
            losses.append(each(input_ids=batch, labels=batch).loss)
            losses[-1].backward()
            optimizer.step()
        assert losses[-1] < losses[0]
    assert_same(model.parameters(), stock.parameters(), atol=2e-5)


def a_patched_model_trains_under_ddp():
    train_patched(nn.parallel.DistributedDataParallel)


def shard(model):
    mesh = init_device_mesh("cpu", (RANKS,))
    return [fully_shard(module, mesh=mesh) for module in (*model.model.layers, model)][-1]


def a_patched_model_trains_under_fsdp():
    train_patched(shard)


def blocks_give_the_mean_gradient_under_both_in_each_precision():
    tokens = torch.randint(3, VOCABULARY, (RANKS, 2, 13), generator=torch.Generator().manual_seed(1))
    for precision, wrap in product((None, "fp8"), (nn.parallel.DistributedDataParallel, shard)):
        alone, model = build("Granite", "cpu"), build("Granite", "cpu")
        with patch("kernary._patch.projections.product_refusal", return_value=None):
            for each in (alone, model):
                kernary.patch(each, precision=precision)
            (sum(alone(input_ids=batch, labels=batch).loss for batch in tokens) / RANKS).backward()
            own, wrapped = tokens[dist.get_rank()], wrap(model)
            with patch.object(Block, "run", autospec=True, side_effect=Block.run) as run:
                wrapped(input_ids=own, labels=own).loss.backward()
        assert run.call_count == 2 * LAYERS
        assert_same(*([param.grad for param in each.parameters()] for each in (model, alone)))


CHECKS = [
    fsdp_matches_one_process,
    a_nan_on_one_rank_skips_the_step_on_both,
    state_resumes_sharded_or_whole,
    other_placements_and_master_weights,
    zero_redundancy_clips_by_the_whole_norm_and_resumes,
    ranks_that_disagree_both_get_an_error,
    a_patched_model_trains_under_ddp,
    a_patched_model_trains_under_fsdp,
    blocks_give_the_mean_gradient_under_both_in_each_precision,
    *parallel_logits.CHECKS,
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return logs_of_ranks(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS)
def test_two_ranks(check, logs):
    assert_passed(check, logs)


if __name__ == "__main__":
    run_as_rank(CHECKS)
