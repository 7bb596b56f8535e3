"""TRL's trainers on patched models, against the same runs on stock ones."""

import copy
from functools import wraps

import kernary
import peft
import pytest
import torch
from runs import VOCABULARY, assert_same_outcome, build, head_calls, outcome, trl_trainer
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

trl = pytest.importorskip("trl")


def lora(**options):
    return {"peft_config": peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], task_type="CAUSAL_LM", **options)}


# The trainer, the model, the options, and the heads that two steps call.
RUNS = {
    "sft": ("SFT", "Granite", {"gradient_accumulation_steps": 2}, {"linear_log_probs": 4}),
    "sft, dft, softcap": ("SFT", "Gemma2", {"loss_type": "dft"}, {"linear_log_probs": 2}),
    "sft, lora, trained head": ("SFT", "Llama", lora(modules_to_save=["lm_head"]), {"linear_log_probs": 2}),
    "dpo, weighted": ("DPO", "Gemma2", {"use_weighting": True}, {"linear_log_probs": 4}),
    "dpo, lora, checkpoints": ("DPO", "Granite", lora() | {"gradient_checkpointing": True}, {"linear_log_probs": 4}),
    "kto": ("KTO", "Granite", {}, {"linear_log_probs": 8}),
    "grpo, entropy bonus": ("GRPO", "Granite", {"temperature": 1.7, "entropy_coef": 0.1}, {"linear_log_probs": 2}),
    "grpo, lora, kl": ("GRPO", "Llama", lora() | {"beta": 0.1}, {"linear_log_probs": 4}),
    "rloo": ("RLOO", "Llama", {"beta": 0.0}, {"linear_log_probs": 4}),
    "distillation, jsd": ("Distillation", "Granite", {"beta": 0.3, "temperature": 1.7}, {"linear_jsd": 2}),
    "distillation, lora, kl": ("Distillation", "Llama", lora() | {"beta": 0.0}, {"linear_jsd": 2}),
}


def run(kind, name, options, folder, device, patch, dtype=torch.float32):
    """`patch` says when: never, before the trainer is made, or after."""
    other = build("Gemma2", 1, width=24) if kind == "Distillation" else build(name, 1)
    models = [build(name).to(dtype), other.to(dtype)]
    for model in models if patch == "before" else ():
        kernary.patch(model)
    if kind == "DPO" and "peft_config" in options:
        models[1] = None
    trainer = trl_trainer(kind, *models, folder, device, **copy.deepcopy(options))
    if patch == "after":
        for report in kernary.patch_trainer(trainer, optimizer=False).values():
            assert report.replaced[-1].op == ("linear_jsd" if kind == "Distillation" else "linear_log_probs")
    with head_calls() as calls:
        return outcome(trainer), calls


@pytest.mark.parametrize("case", RUNS)
def test_a_run_logs_and_learns_the_same(case, device, tmp_path):
    *settings, heads = RUNS[case]
    # The stock run comes between the others, in a process that has patched models.
    runs = {patch: run(*settings, tmp_path, device, patch) for patch in ("before", "never", "after")}
    expected, stock_calls = runs.pop("never")
    assert stock_calls == {"trl": sum(heads.values())}
    for found, calls in runs.values():
        assert calls == heads
        assert_same_outcome(found, expected)


def test_a_teacher_has_its_own_dtype(device, tmp_path):
    """Its decoder is left, so that both runs round alike."""
    outcomes = []
    for patched in (True, False):
        trainer = trl_trainer("Distillation", build(), build("Llama").bfloat16(), tmp_path, device, max_steps=1)
        if patched:
            kernary.patch(trainer.model)
        with head_calls() as calls:
            outcomes.append(outcome(trainer))
        assert calls == {"linear_jsd" if patched else "trl": 1}
    assert_same_outcome(*outcomes, share=1e-2)


@pytest.mark.parametrize(("dtype", "options"), [(torch.float32, {"bf16": True}), (torch.bfloat16, {})], ids=str)
def test_a_run_in_bf16(dtype, options, device, tmp_path):
    options = options | {"learning_rate": 0.01}
    (found, calls), (expected, _) = (
        run("SFT", "Granite", options, tmp_path, device, patch, dtype) for patch in ("after", "never")
    )
    assert calls == {"linear_log_probs": 2}
    assert_same_outcome(found, expected, share=3e-2)


class LargestLogits(TorchDispatchMode):
    """The most rows of logits that any of torch's ops has given."""

    rows = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            if type(each) is torch.Tensor and each.shape[-1:] == (VOCABULARY,):
                self.rows = max(self.rows, each.numel() // VOCABULARY)
        return result


@pytest.mark.parametrize("kind", ["SFT", "DPO"])
def test_torch_forms_no_logits(kind, device, tmp_path):
    rows = []
    for patch in ("never", "before"):
        with LargestLogits() as largest:
            run(kind, "Llama", {"max_steps": 1, "per_device_train_batch_size": 8}, tmp_path, device, patch)
        rows.append(largest.rows)
    # The transposed weight has as many as the model is wide.
    assert rows[0] > 48 and rows[1] <= 16


def scores(model, device, **inputs):
    tokens = torch.arange(3, 15, device=device).view(2, 6)
    with head_calls() as calls:
        return model(input_ids=tokens, labels=tokens, fused_lm_head=True, **inputs), calls


def with_trl_head(model, device, patched=True, **options):
    if patched:
        kernary.patch(model)
    trl.trainer.utils.add_fused_lm_head(model.to(device), **options)
    return model


def test_a_copy_is_served_and_unpatch_gives_trl_its_head_back(device):
    kernary.patch(model := build())
    twin = with_trl_head(copy.deepcopy(model), device, patched=False)
    assert scores(twin, device)[1] == {"linear_log_probs": 1}
    kernary.unpatch(twin)
    assert scores(twin, device)[1] == {"trl": 1}


def test_a_head_in_f32_with_a_bias_and_padding(device):
    results = []
    for patched in (True, False):
        model = build("Llama", unpadded_vocab_size=120)
        model.lm_head = torch.nn.Linear(16, VOCABULARY)
        with_trl_head(model.bfloat16(), device, False, cast_lm_head_to_fp32=True, outputs=("entropy", "mean_logits"))
        if patched:
            kernary.patch(model)
        # The decoders stay alike to the bit, so that only the heads differ.
        model.model = build("Llama").model.to(device, torch.bfloat16)
        output, calls = scores(model, device)
        assert calls == {"linear_log_probs" if patched else "trl": 1}
        results.append([*output.values(), *torch.autograd.grad(output.loss, list(model.lm_head.parameters()))])
    torch.testing.assert_close(*results)


def test_a_batch_with_no_labels_has_zero_gradients(device, monkeypatch):
    """On a GPU, TRL passes only the rows that have labels."""
    monkeypatch.setattr(trl.trainer.utils, "_use_triton", lambda _: True)
    model = with_trl_head(build(), device, outputs=("entropy", "is_top1"))
    output, calls = scores(model, device, shift_labels=torch.full((2, 6), -100, device=device))
    output.loss.backward()
    assert calls == {"linear_log_probs": 1} and output.loss == 0
    assert not any(each.grad.any() for each in model.parameters())


def test_what_kernary_does_not_compute_stays_with_trl(device):
    support = torch.arange(3, 15, device=device).expand(2, 6, -1)
    assert scores(with_trl_head(build(), device), device, support_ids=support)[1] == {"trl": 1}
    assert scores(with_trl_head(build().double(), "cpu"), "cpu")[1] == {"trl": 1}


def test_a_compiled_model_is_served(device):
    model = with_trl_head(build(), device)
    output, calls = scores(torch.compile(model, backend="eager"), device)
    assert calls == {"linear_log_probs": 1}
    torch.testing.assert_close(output.log_probs, scores(model, device)[0].log_probs)


def later_release(monkeypatch, **methods):
    """TRL as if its function had these methods."""
    from kernary._trainers.trl_heads import LOG_PROBS

    stock = trl.kernels.ChunkedLogProbFunction
    changed = {name: staticmethod(wraps(getattr(stock, name))(method)) for name, method in methods.items()}
    monkeypatch.setattr(trl.trainer.utils, "_ChunkedLogProbFunction", type("Later", (stock,), changed))
    LOG_PROBS.install()


def entropy_in_bits(ctx, *args):
    log_probs, entropy, *rest = trl.kernels.ChunkedLogProbFunction.forward(ctx, *args)
    return log_probs, None if entropy is None else entropy * 1.4427, *rest


def no_gradient_through_the_entropy(ctx, dlog_probs, _, *rest):
    return trl.kernels.ChunkedLogProbFunction.backward(ctx, dlog_probs, None, *rest)


@pytest.mark.parametrize("methods", [{"forward": entropy_in_bits}, {"backward": no_gradient_through_the_entropy}])
def test_a_release_that_computes_something_else_keeps_its_head(methods, monkeypatch):
    later_release(monkeypatch, **methods)
    with pytest.warns(UserWarning, match="leaves this release of TRL its own Later: it computes something else"):
        assert "linear_log_probs" not in scores(with_trl_head(build(), "cpu"), "cpu")[1]
