"""Under DeepSpeed's ZeRO, against a stock model and torch's optimizer. Each rank runs this file as a program."""

import os
from functools import partial
from unittest import mock

import kernary
import pytest
import torch
import torch.distributed as dist
from kernary import functional
from kernary.optim import FusedAdamW, FusedLamb
from ranks import assert_passed, logs_of_ranks, run_as_rank
from tiny_models import LAYERS, OBJECTIVES, FormedLogits, assert_close, batch, build

pytestmark = pytest.mark.deepspeed


def engine_of(model, stage, make_optimizer=None):
    partitions = {"stage": stage, "reduce_bucket_size": 65536, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_allow_untested_optimizer": True}
    optimizer = (make_optimizer or partial(torch.optim.SGD, lr=0.5))(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config | {"zero_optimization": partitions})[0]


def train(engine):
    """Losses and logits of steps with each objective. The first forms logits only in a stock model."""
    torch.manual_seed(2)
    results, formed = {}, []
    for index, objective in enumerate([OBJECTIVES["loss"], *OBJECTIVES.values(), OBJECTIVES["loss"]]):
        inputs = batch("cpu", seed=2 * index + dist.get_rank())
        with FormedLogits() as watch:
            output = engine(**inputs)
            results[f"loss {index}"] = loss = objective(output)
            engine.backward(loss)
        formed.append(watch.any)
        if index == 1:
            results["logits"] = output.logits.detach()
        engine.step()
        if index == 2:
            engine.eval()
            with torch.no_grad():
                results["evaluation"] = engine(**inputs).loss
            engine.train()
    return results, formed


def assert_trains_alike(stage, patch_first=True, prepare=lambda model: None, **options):
    stock, patched = (build("Granite", "cpu", use_cache=False, **options) for _ in range(2))
    prepare(stock)
    prepare(patched)
    expected, formed = train(engine_of(stock, stage))
    assert all(formed)
    if patch_first:
        assert not kernary.patch(patched).left
    engine = engine_of(patched, stage)
    if not patch_first:
        assert not kernary.patch(patched).left
    spies = {name: mock.Mock(wraps=getattr(functional, name)) for name in ("add_rms_norm", "swiglu", "rope")}
    with mock.patch.multiple(functional, **spies):
        found, formed = train(engine)
    assert_close(found, expected)
    assert formed == [False, False, True, True, False]
    assert all(spy.call_count >= 6 * LAYERS for spy in spies.values())


def stage_3_runs_every_fusion():
    assert_trains_alike(3)


def stage_3_with_a_tied_head_and_checkpoints_is_patched_afterwards():
    assert_trains_alike(3, False, lambda model: model.gradient_checkpointing_enable(), tie_word_embeddings=True)


def stage_3_still_calls_a_users_hook():
    def prepare(model):
        model.lm_head.register_forward_hook(lambda _, args, logits: 2 * logits)
        return model

    stock, patched = (engine_of(prepare(build("Granite", "cpu", use_cache=False)), 3) for _ in range(2))
    assert [fusion.op for fusion in kernary.patch(patched).left] == ["linear_cross_entropy"]
    assert_close(train(patched)[0], train(stock)[0])


def stages_1_and_2_run_every_fusion():
    assert_trains_alike(1)
    assert_trains_alike(2)


def stage_3_runs_an_encoder_and_experts():
    for name, head, op in (("Bert", "ForMaskedLM", "add_layer_norm"), ("Mixtral", "ForCausalLM", "experts")):
        stock, patched = (engine_of(build(name, "cpu", head, use_cache=False), 3) for _ in range(2))
        assert not kernary.patch(patched).left
        with mock.patch.object(functional, op, wraps=getattr(functional, op)) as spy:
            found, formed = train(patched)
        assert_close(found, train(stock)[0])
        assert spy.call_count >= 6 * LAYERS
        assert formed == [False, False, True, True, False]


def adamw_steps_flat_partitions_as_torch_does():
    for stage in (1, 3):
        makers = [partial(kind, lr=0.01, eps=1e-3) for kind in (FusedAdamW, torch.optim.AdamW)]
        assert_close(*(train(engine_of(build("Granite", "cpu", use_cache=False), stage, make))[0] for make in makers))


def what_needs_a_whole_norm_refuses_flat_partitions():
    for stage in (1, 2, 3):
        for make in (FusedLamb, partial(FusedAdamW, max_grad_norm=1.0)):
            with pytest.raises(ValueError, match="flat partition"):
                train(engine_of(build("Granite", "cpu", use_cache=False), stage, make))


CHECKS = [
    adamw_steps_flat_partitions_as_torch_does,
    what_needs_a_whole_norm_refuses_flat_partitions,
    stage_3_runs_every_fusion,
    stage_3_with_a_tied_head_and_checkpoints_is_patched_afterwards,
    stage_3_still_calls_a_users_hook,
    stages_1_and_2_run_every_fusion,
    stage_3_runs_an_encoder_and_experts,
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    return logs_of_ranks(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS)
def test_zero(check, logs):
    assert_passed(check, logs)


if __name__ == "__main__":
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # gloo alone will do, so that DeepSpeed compiles nothing.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    run_as_rank(CHECKS)
