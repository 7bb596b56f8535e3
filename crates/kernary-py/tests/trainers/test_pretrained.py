"""A pretrained model fine-tunes under TRL to the stock losses."""

import copy

import kernary
import pytest
import torch
import transformers
from runs import arguments, dataset, head_calls, logged

pytestmark = pytest.mark.slow

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPTS = ["A tuple differs from a list in that", "The with statement is used to"]
GOOD = [" it cannot be changed once it is made.", " wrap a block in a context manager."]
BAD = [" it is always sorted.", " repeat a block while a condition holds."]


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_it_fine_tunes_alike(kind, device, tmp_path):
    trl = pytest.importorskip("trl")
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    answers = {"completion": GOOD} if kind == "SFT" else {"chosen": GOOD, "rejected": BAD}
    options = {"max_steps": 3, "per_device_train_batch_size": 2, "optim": "adamw_torch_fused"}
    options["learning_rate"] = 2e-5 if kind == "SFT" else 2e-6

    def run(patched):
        config = getattr(trl, f"{kind}Config")(**arguments(tmp_path, device, **options))
        parts = {"processing_class": transformers.AutoTokenizer.from_pretrained(NAME)}
        parts["train_dataset"] = dataset(prompt=PROMPTS, **answers)
        if kind == "DPO":
            parts["ref_model"] = copy.deepcopy(model)
        trainer = getattr(trl, f"{kind}Trainer")(copy.deepcopy(model), args=config, **parts)
        if patched:
            kernary.patch_trainer(trainer)
        with head_calls() as calls:
            trainer.train()
        assert list(calls) == ["linear_log_probs" if patched else "trl"]
        return logged(trainer)

    expected, found = run(False), run(True)
    assert found == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert found["2 loss"] < 0.9 * found["0 loss"]
