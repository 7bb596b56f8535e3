"""Checks for two ranks: under DDP and FSDP a patched model's logits are there, with their gradients."""

from itertools import product

import kernary
import torch
import torch.distributed as dist
from ranks import RANKS
from tiny_models import OBJECTIVES, FormedLogits, assert_close, batch, pair, step
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor


def assert_mean_of_ranks(stock, wrapped, seed, objective):
    steps = [step(stock, batch("cpu", seed=RANKS * seed + rank), objective) for rank in range(RANKS)]
    expected = {name: sum(each[name] for each in steps) / RANKS for name in steps[0]}
    expected["loss"] = steps[dist.get_rank()]["loss"]
    with FormedLogits() as formed:
        found = step(wrapped, batch("cpu", seed=RANKS * seed + dist.get_rank()), objective)
    assert formed.any == (objective is not OBJECTIVES["loss"])
    found = {name: each.full_tensor() if isinstance(each, DTensor) else each for name, each in found.items()}
    assert_close({name.removeprefix("module."): each for name, each in found.items()}, expected)


def ddp_reduces_whatever_the_objective_reads():
    for option, objective in product(("static_graph", "find_unused_parameters"), OBJECTIVES.values()):
        stock, patched = pair("Granite", "cpu", use_cache=False)
        wrapped = torch.nn.parallel.DistributedDataParallel(patched, **{option: True})
        for seed in range(3):
            assert_mean_of_ranks(stock, wrapped, seed, objective)


def sharded_pair(tied=False, **options):
    stock, patched = pair("Granite", "cpu", use_cache=False, tie_word_embeddings=tied)
    mesh = init_device_mesh("cpu", (RANKS,))
    for module in (*patched.model.layers, patched):
        fully_shard(module, mesh=mesh, **options)
    return stock, patched


def fsdp_reduces_whatever_the_objective_reads():
    casting = {"mp_policy": MixedPrecisionPolicy(torch.float32, output_dtype=torch.float32)}
    for tied, options in [(False, {}), (True, {"reshard_after_forward": True}), (False, casting)]:
        stock, patched = sharded_pair(tied, **options)
        for seed, objective in enumerate(OBJECTIVES.values()):
            assert_mean_of_ranks(stock, patched, seed, objective)


def fsdp_may_shard_the_head_alone():
    for tied in (False, True):
        stock, patched = pair("Granite", "cpu", use_cache=False, tie_word_embeddings=tied)
        mesh = init_device_mesh("cpu", (RANKS,))
        head = [patched.model.embed_tokens, patched.lm_head] if tied else patched.lm_head
        for module in (*patched.model.layers, head, patched):
            fully_shard(module, mesh=mesh)
        assert not kernary.patch(patched).left
        for seed, objective in enumerate(OBJECTIVES.values()):
            assert_mean_of_ranks(stock, patched, seed, objective)


def a_hook_on_the_logits_acts_under_ddp_and_fsdp():
    def objective(output):
        output.logits.register_hook(lambda gradient: gradient / 2)
        return output.loss

    stock, patched = pair("Granite", "cpu", use_cache=False)
    assert_mean_of_ranks(stock, torch.nn.parallel.DistributedDataParallel(patched), 0, objective)
    assert_mean_of_ranks(*sharded_pair(reshard_after_forward=True), 0, objective)


def one_rank_of_fsdp_reads_logits_after_the_step():
    stock, patched = sharded_pair()
    output = patched(**batch("cpu"))
    output.loss.backward()
    torch.optim.SGD(patched.parameters(), lr=1).step()
    if dist.get_rank() == 0:
        assert_close({"logits": output.logits}, {"logits": stock(**batch("cpu")).logits})


CHECKS = [
    ddp_reduces_whatever_the_objective_reads,
    fsdp_reduces_whatever_the_objective_reads,
    fsdp_may_shard_the_head_alone,
    a_hook_on_the_logits_acts_under_ddp_and_fsdp,
    one_rank_of_fsdp_reads_logits_after_the_step,
]
