"""InstructLab's worker program on a tiny Granite under FSDP, on two CPU ranks. Each runs this file as a program."""

import json
import os
import runpy
import shutil
import sys
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from kernary import functional
from kernary.optim import FusedAdamW
from on_cpu import fresh_accelerate, logs_of_ranks
from ranks import assert_passed, run_as_rank
from runs import build, sequences, tokenizer

pytestmark = pytest.mark.slow

ARGUMENTS = """--num_epochs=2 --effective_batch_size=4 --max_batch_len=20 --learning_rate=0.01 --lr_scheduler=cosine
--num_warmup_steps=1 --adamw_eps=1e-3 --adamw_weight_decay=0.5 --save_samples=0 --save_last --disable_flash_attn
--distributed_training_framework=fsdp --fsdp_sharding_strategy=FULL_SHARD --checkpoint_at_epoch
--accelerate_full_state_at_epoch --keep_last_checkpoint_only"""
STEPS = 6


def write_inputs(folder):
    build().save_pretrained(folder / "model")
    words = tokenizer()
    words.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    words.save_pretrained(folder / "model")
    # Two fit a minibatch, for the library hangs if ranks get unequal numbers. The last step leaves a rank no labels.
    long = [row for row in sequences(0, 24) if len(row) >= 7][:10]
    rows = [{"input_ids": row, "labels": [-100, -100, *row[2:]], "len": len(row)} for row in long]
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, rows)))


def without_cuda():
    """Only the library's calls that name CUDA, or that start and end the process group, are replaced."""
    from instructlab.training import batch_loss_manager, sampler

    loader = sampler.get_data_loader
    stack = ExitStack()
    for patcher in (
        mock.patch.multiple(dist, init_process_group=mock.DEFAULT, destroy_process_group=mock.DEFAULT),
        mock.patch.multiple(torch.cuda, set_device=mock.DEFAULT, memory_allocated=lambda: 0),
        mock.patch.object(torch.cuda, "memory_stats", lambda: {"num_alloc_retries": 0}),
        mock.patch.object(torch.Tensor, "cuda", lambda tensor: tensor),
        mock.patch.object(batch_loss_manager.BatchLossManager, "torch_device", ON_CPU, create=True),
        mock.patch.object(sampler, "get_data_loader", lambda **options: loader(**options | {"num_workers": 0})),
    ):
        stack.enter_context(patcher)
    return stack


ON_CPU = property(lambda _: torch.device("cpu"), lambda *_: None)


def run(name, patched, *more):
    """The losses that this rank logs, the weights that the run saves, and what of kernary ran."""
    from instructlab.training.batch_loss_manager import BatchLossManager
    from instructlab.training.callbacks import serialize_callbacks_for_cli
    from kernary.instructlab import PatchCallback

    folder, losses = Path(os.environ["FOLDER"]), []
    paths = {"model_name_or_path": "model", "data_path": "data.jsonl", "output_dir": name}
    argv = ["main_ds", *ARGUMENTS.split(), *(f"--{key}={folder / value}" for key, value in paths.items()), *more]
    if patched:
        # As in the launcher, which has no process group.
        with mock.patch.object(dist, "is_initialized", lambda: False):
            argv.append(f"--callbacks={serialize_callbacks_for_cli([PatchCallback()])}")

    def process_batch(*args, original=BatchLossManager.process_batch, **kwargs):
        losses.append((result := original(*args, **kwargs))[1])
        return result

    def spy(owner, name):
        return mock.patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))

    with (
        fresh_accelerate(),
        without_cuda(),
        mock.patch.object(sys, "argv", argv),
        mock.patch.object(BatchLossManager, "process_batch", process_batch),
        spy(functional, "linear_cross_entropy") as fused_loss,
        spy(FusedAdamW, "_run") as fused_step,
    ):
        runpy.run_module("instructlab.training.main_ds", run_name="__main__")
    weights = transformers.AutoModelForCausalLM.from_pretrained(folder / name / "hf_format/last_epoch").state_dict()
    return losses, weights, (fused_loss.call_count >= len(losses), fused_step.call_count)


def the_loop_trains_alike_and_resumes():
    expected, expected_weights, used = run("stock", False)
    assert len(expected) == STEPS and used == (False, 0)
    found, weights, used = run("patched", True)
    assert used == (True, STEPS)
    # The library always trains in bf16.
    assert found == pytest.approx(expected, rel=5e-3)
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=4e-3)

    if dist.get_rank() == 0:
        folder = Path(os.environ["FOLDER"])
        shutil.copytree(folder / "patched/full_state/epoch_0", folder / "resumed/full_state/epoch_0")
    dist.barrier()
    resumed, resumed_weights, used = run("resumed", True)
    assert resumed == found[3:] and used == (True, 3)
    torch.testing.assert_close(resumed_weights, weights, rtol=0, atol=0)


def test_on_two_ranks(tmp_path):
    pytest.importorskip("instructlab.training")
    write_inputs(tmp_path)
    assert_passed(the_loop_trains_alike_and_resumes, logs_of_ranks(__file__, tmp_path))


if __name__ == "__main__":
    run_as_rank([the_loop_trains_alike_and_resumes])
