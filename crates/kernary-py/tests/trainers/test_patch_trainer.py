"""`patch_trainer` on transformers' Trainer, and which of a TRL trainer's models it finds."""

import copy
import re
from pathlib import Path
from unittest import mock

import kernary
import pytest
import torch
import transformers
from kernary import functional
from kernary._trainers.early_loss import EarlyCopy
from kernary.optim import FusedAdamW
from runs import (
    ADAMW,
    arguments,
    assert_same_outcome,
    build,
    dataset,
    head_calls,
    outcome,
    sequences,
    tokenizer,
    trl_trainer,
)


def trainer_of(folder, device, parts=None, kind=transformers.Trainer, **options):
    rows = [{"input_ids": row[:4], "labels": row[:4]} for row in sequences(0, 12)]
    args = transformers.TrainingArguments(**arguments(folder, device, **ADAMW | options))
    return kind(args=args, train_dataset=rows, eval_dataset=rows, **parts or {"model": build()})


def patched(trainer, **options):
    assert not kernary.patch_trainer(trainer, **options)["model"].left
    return trainer


@pytest.fixture
def fused_losses():
    with mock.patch.object(functional, "linear_cross_entropy", wraps=functional.linear_cross_entropy) as spy:
        yield spy


def test_a_run_keeps_its_settings_groups_and_schedule(device, tmp_path, fused_losses):
    expected = outcome(trainer_of(tmp_path, device))
    trainer = patched(trainer_of(tmp_path, device))
    fused_losses.reset_mock()
    assert_same_outcome(outcome(trainer), expected)
    assert type(trainer.optimizer.optimizer) is FusedAdamW and fused_losses.call_count == 3


@pytest.mark.parametrize("spoils", ["the loss", "its result", "its result in place"])
def test_a_loss_that_is_not_finite_is_still_left_out_of_the_log(spoils, device, tmp_path):
    class Spoiling(transformers.Trainer):
        def term(self, where):
            return torch.nan if spoils == where and self.state.global_step == 1 else 0.0

        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) + self.term("the loss")

        def training_step(self, *args):
            loss = super().training_step(*args)
            if spoils == "its result in place":
                return loss.add_(self.term(spoils))
            return loss + self.term(spoils) if spoils == "its result" else loss

    expected = trainer_of(tmp_path, device, kind=Spoiling).train().training_loss
    assert expected > 0
    assert patched(trainer_of(tmp_path, device, kind=Spoiling)).train().training_loss == pytest.approx(expected, 1e-3)


def test_the_filter_of_losses_reads_the_copy_on_the_host(device, tmp_path):
    with mock.patch.object(EarlyCopy, "read", autospec=True, side_effect=EarlyCopy.read) as read:
        trainer = patched(trainer_of(tmp_path, device))
        trainer.train()
    assert read.call_count == 2 * trainer.state.global_step * trainer.args.gradient_accumulation_steps
    assert "backward" not in vars(trainer.accelerator)


def test_the_loss_of_a_step_formats_copies_and_saves_as_a_plain_tensor(device, tmp_path):
    trainer = patched(trainer_of(tmp_path, device))
    trainer.train()
    loss = trainer.training_step(trainer.model, next(iter(trainer.get_train_dataloader())))
    torch.save(loss, tmp_path / "loss.pt")
    assert f"{loss:.3f}" == f"{loss.item():.3f}"
    assert type(copy.deepcopy(loss)) is type(torch.load(tmp_path / "loss.pt")) is torch.Tensor


@pytest.mark.parametrize(("saver", "loader"), [(patched, patched), (id, patched), (patched, id)])
def test_a_run_resumes_with_or_without_kernary(saver, loader, device, tmp_path):
    whole = trainer_of(tmp_path / "whole", device, save_strategy="steps", save_steps=1)
    saver(whole)
    expected = outcome(whole)[1]
    resumed = trainer_of(tmp_path / "resumed", device)
    loader(resumed)
    found = outcome(resumed, resume_from_checkpoint=str(tmp_path / "whole/checkpoint-1"))[1]
    torch.testing.assert_close(found, expected, rtol=2e-4, atol=2e-5)


def test_the_loss_is_fused_after_an_evaluation_in_mixed_precision(device, tmp_path, fused_losses):
    trainer, dtypes = trainer_of(tmp_path, device, bf16=True), []
    before = trainer.evaluate()["eval_loss"]
    patched(trainer).model.model.register_forward_hook(lambda *_: dtypes.append(torch.is_autocast_enabled(device.type)))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(before, rel=2e-2)
    fused_losses.reset_mock()
    trainer.train()
    assert fused_losses.call_count == 3 and dtypes and all(dtypes)


def test_each_run_of_a_search_gets_its_own_model_and_rate(device, tmp_path, fused_losses):
    trainer = patched(trainer_of(tmp_path, device, {"model_init": lambda: build()}, max_steps=1))
    for rate in (0.01, 0.03):
        trainer.args.learning_rate = rate
        fused_losses.reset_mock()
        trainer.train()
        assert fused_losses.call_count == 1 and type(trainer.optimizer.optimizer) is FusedAdamW
        assert [group["initial_lr"] for group in trainer.optimizer.param_groups] == [rate, rate]


def test_the_groups_of_a_subclass_are_kept(device, tmp_path):
    class Layerwise(transformers.Trainer):
        def create_optimizer(self, model=None):
            groups = [{"params": [each], "lr": 0.02 / (1 + i)} for i, each in enumerate(self.model.parameters())]
            self.optimizer = torch.optim.AdamW(groups, eps=1e-3, amsgrad=True)

    trainer = patched(trainer_of(tmp_path, device, kind=Layerwise))
    assert_same_outcome(outcome(trainer), outcome(trainer_of(tmp_path, device, kind=Layerwise)))
    assert type(trainer.optimizer.optimizer) is FusedAdamW


def given_adamw():
    model = build()
    return {"parts": {"model": model, "optimizers": (torch.optim.AdamW(model.parameters()), None)}}


LEFT = {
    "it is a torch.optim.sgd.SGD": lambda: {"optim": "sgd"},
    "it is a torch.optim.adam.Adam,": lambda: {
        "parts": {"model": build(), "optimizer_cls_and_kwargs": (torch.optim.Adam, {"weight_decay": 0.1})}
    },
    "f64|float64": lambda: {"parts": {"model": build().double()}},
    "it was made before this call": given_adamw,
}


@pytest.mark.parametrize("reason", LEFT)
def test_another_optimizer_is_left_aloud(reason, device, tmp_path):
    trainer = trainer_of(tmp_path, device, **LEFT[reason]())
    with pytest.warns(UserWarning, match=reason):
        kernary.patch_trainer(trainer)
        assert type(trainer.create_optimizer()).__module__.startswith("torch.optim")


def test_parts_are_switched_off_by_name(device, tmp_path):
    trainer = trl_trainer("SFT", build(), None, tmp_path, device, **ADAMW)
    report = kernary.patch_trainer(trainer, optimizer=False, disable=("rope", "linear_cross_entropy"))["model"]
    assert {fusion.op for fusion in report.left} == {"rope", "linear_log_probs"}
    with head_calls() as calls:
        trainer.train()
    assert calls == {"trl": 3} and type(trainer.optimizer.optimizer) is torch.optim.AdamW


def test_references_and_teachers_are_patched(device, tmp_path):
    build().save_pretrained(tmp_path / "model")
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    trainers = {
        "ref_model": trl_trainer("DPO", loaded, None, tmp_path, device),
        "teacher_model": trl_trainer("Distillation", build(), build("Llama"), tmp_path, device),
    }
    for name, trainer in trainers.items():
        reports = kernary.patch_trainer(trainer, optimizer=False)
        assert list(reports) == ["model", name] and not reports[name].left


def test_a_model_is_no_trainer():
    with pytest.raises(TypeError, match="patch_trainer: `trainer` is a GraniteForCausalLM"):
        kernary.patch_trainer(build())


PAGE = Path(__file__).resolve().parents[4] / "docs/training.md"


def test_the_manual_runs(tmp_path, monkeypatch):
    """Its pretrained model is a tiny one here, and `test_instructlab.py` covers what launches workers."""
    pytest.importorskip("trl")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("datasets.Dataset.from_dict", lambda columns: dataset(**columns))
    build().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer().save_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    examples = re.findall(r"^```python\n(.*?)^```", PAGE.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)
    first, *others = (example for example in examples if "run_training" not in example)
    with head_calls() as calls:
        exec(first, names := {})
    assert list(calls) == ["linear_log_probs"] and type(names["trainer"].optimizer.optimizer) is FusedAdamW
    for example in others:
        exec(example, {})
