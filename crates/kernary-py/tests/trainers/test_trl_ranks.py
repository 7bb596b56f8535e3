"""TRL under DDP, FSDP2 and ZeRO, against stock runs. Each rank runs this file as a program."""

import os
from functools import partial

import kernary
import peft
import pytest
import torch
import torch.distributed as dist
from kernary.optim import FusedAdamW
from on_cpu import fresh_accelerate, logs_of_ranks
from ranks import assert_passed, run_as_rank
from runs import ADAMW, build, head_calls, logged, trl_trainer
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

pytestmark = pytest.mark.deepspeed


def run(kind, name, patched, options, checkpoint=None):
    models = build(name), None if "peft_config" in (options := options()) else build(name, 1)
    with fresh_accelerate(), head_calls() as calls:
        trainer = trl_trainer(kind, *models, os.environ["FOLDER"], torch.device("cpu"), **ADAMW | options)
        if patched:
            kernary.patch_trainer(trainer)
        trainer.train(checkpoint)
        if kind == "Distillation":
            trainer.evaluate()
    unset_hf_deepspeed_config()
    return trainer, calls


def assert_runs_alike(kind, name, options, wrapper):
    (stock, stock_calls), (patched, calls) = (run(kind, name, each, options) for each in (False, True))
    assert wrapper in type(patched.model_wrapped).__name__
    assert calls == {"linear_jsd" if kind == "Distillation" else "linear_log_probs": stock_calls["trl"]}
    assert type(innermost(patched.optimizer)) is FusedAdamW
    assert logged(patched) == pytest.approx(logged(stock), rel=5e-4, abs=5e-5, nan_ok=True)


def innermost(optimizer):
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def under_ddp():
    for kind in ("DPO", "Distillation"):
        assert_runs_alike(kind, "Granite", dict, "DistributedDataParallel")


def fsdp(**options):
    config = {"version": 2, "cpu_ram_efficient_loading": False, "state_dict_type": "SHARDED_STATE_DICT"}
    return {"fsdp": True, "fsdp_config": config} | options


def under_fsdp2():
    for kind, name in (("DPO", "Llama"), ("Distillation", "Granite")):
        assert_runs_alike(kind, name, fsdp, "FSDP")
    lora = partial(peft.LoraConfig, r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    assert_runs_alike("SFT", "Granite", lambda: fsdp(peft_config=lora()), "FSDP")


def a_head_that_is_sharded_alone_is_served():
    """TRL gathers its weight, into a tensor that does not show whose it is."""
    from trl.trainer.utils import add_fused_lm_head

    results, mesh, tokens = [], init_device_mesh("cpu", (2,)), torch.arange(3, 15).view(2, 6) + dist.get_rank()
    for patched in (True, False):
        model = build("Llama")
        if patched:
            kernary.patch(model)
        add_fused_lm_head(model)
        for module in (model.lm_head, model):
            fully_shard(module, mesh=mesh)
        with head_calls() as calls:
            model(input_ids=tokens, labels=tokens, fused_lm_head=True).loss.backward()
        assert calls == {"linear_log_probs" if patched else "trl": 1}
        results.append([each.grad.full_tensor() for each in model.parameters()])
    torch.testing.assert_close(*results)


def zero(stage, **partitions):
    partitions |= {"stage": stage, "reduce_bucket_size": 65536, "stage3_param_persistence_threshold": 0}
    config = {"train_micro_batch_size_per_gpu": "auto", "gradient_clipping": "auto", "zero_optimization": partitions}
    return {"deepspeed": config, "use_cpu": False}


def under_zero():
    # Stage 3 comes first, so that the heads are proved under it.
    for kind, name, stage in (("DPO", "Llama", 3), ("Distillation", "Llama", 3), ("SFT", "Granite", 3)):
        assert_runs_alike(kind, name, partial(zero, stage), "DeepSpeedEngine")
    assert_runs_alike("SFT", "Granite", partial(zero, 2), "DeepSpeedEngine")


def sharded_runs_resume_with_or_without_kernary():
    for sharding in (fsdp, partial(zero, 3)):
        for patched in (True, False):
            whole, _ = run("SFT", "Llama", patched, partial(saving, sharding))
            resumed, _ = run("SFT", "Llama", not patched, sharding, f"{os.environ['FOLDER']}/checkpoint-1")
            assert logged(resumed)["2 loss"] == pytest.approx(logged(whole)["2 loss"], rel=1e-4)


def saving(sharding):
    return sharding() | {"save_strategy": "steps", "save_steps": 1}


def an_offloaded_optimizer_is_left():
    model, options = build(), ADAMW | zero(2, offload_optimizer={"device": "cpu"})
    with fresh_accelerate(), pytest.warns(UserWarning, match="DeepSpeed offloads it"):
        trainer = trl_trainer("SFT", model, None, os.environ["FOLDER"], torch.device("cpu"), **options)
        kernary.patch_trainer(trainer)
        assert type(trainer.create_optimizer()) is torch.optim.AdamW
    unset_hf_deepspeed_config()


def dapo_divides_by_the_tokens_of_all_ranks():
    log_probs, mask = torch.zeros(1, 3), torch.arange(3)[None] <= 2 * dist.get_rank()
    for count in (None, 4):
        loss = kernary.functional.grpo_loss(log_probs, mask, None, torch.ones(1), beta=0, num_items_in_batch=count).loss
        assert loss == [-0.5, -1.5][dist.get_rank()]


CHECKS = [
    under_zero,
    an_offloaded_optimizer_is_left,
    sharded_runs_resume_with_or_without_kernary,
    under_ddp,
    under_fsdp2,
    a_head_that_is_sharded_alone_is_served,
    dapo_divides_by_the_tokens_of_all_ranks,
]


@pytest.fixture(scope="module")
def logs(tmp_path_factory):
    pytest.importorskip("trl")
    return logs_of_ranks(__file__, tmp_path_factory.mktemp("ranks"))


@pytest.mark.parametrize("check", CHECKS)
def test_on_two_ranks(check, logs):
    assert_passed(check, logs)


if __name__ == "__main__":
    import deepspeed

    # gloo alone will do, so that DeepSpeed compiles nothing.
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
    run_as_rank(CHECKS)
