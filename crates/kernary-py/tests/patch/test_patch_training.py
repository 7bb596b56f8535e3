"""Whole runs: Trainer, a pretrained model on real text, and a long curve in bf16."""

import copy
from pydoc_data.topics import topics

import kernary
import pytest
import torch
import transformers
from tiny_models import VOCABULARY, FormedLogits, assert_close, pair

# Python ships its language reference for `help`.
TEXT = "\n".join(topics[name] for name in sorted(topics))


def examples():
    """Their counts of kept tokens differ, so a mean of each batch's mean would be wrong."""
    tokens = torch.randint(3, VOCABULARY, (12, 12), generator=torch.Generator().manual_seed(1))
    masked = torch.arange(12) < torch.arange(12)[:, None] % 9
    pairs = zip(tokens, tokens.masked_fill(masked, -100), strict=True)
    return [{"input_ids": ids, "labels": labels, "unused": "text"} for ids, labels in pairs]


def trainer(model, folder, device, **options):
    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=device.type == "cpu",
        max_steps=3,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",
        learning_rate=0.1,
        logging_steps=1,
        save_steps=2,
        report_to=[],
        disable_tqdm=True,
        **options,
    )

    def metrics(evaluated):
        return {"spread": evaluated.predictions.std().item()}

    return transformers.Trainer(
        model, arguments, train_dataset=examples(), eval_dataset=examples(), compute_metrics=metrics
    )


def run(trainer, **options):
    trainer.train(**options)
    steps = [entry[key] for entry in trainer.state.log_history if "loss" in entry for key in ("loss", "grad_norm")]
    metrics = trainer.evaluate()
    return [*steps, metrics["eval_loss"], metrics["eval_spread"]]


@pytest.mark.parametrize(
    ("options", "fused_losses", "share"),
    [
        ({}, 6, 2e-4),
        ({"label_smoothing_factor": 0.1}, 0, 2e-4),
        ({"bf16": True, "gradient_checkpointing": True}, 6, 2e-2),
    ],
)
def test_trainer(options, fused_losses, share, device, tmp_path, calls):
    stock, patched = pair("Granite", device, tie_word_embeddings=True)
    expected = run(trainer(stock, tmp_path / "stock", device, **options))
    assert len(expected) == 8
    assert run(trainer(patched, tmp_path / "patched", device, **options)) == pytest.approx(expected, rel=share)
    assert calls["linear_cross_entropy"] == fused_losses
    assert calls["rope"]

    kernary.unpatch(patched)
    calls.clear()
    tokens = examples()[0]["input_ids"][None].to(device)
    patched.train()(tokens, labels=tokens)
    assert not calls


@pytest.mark.parametrize("bf16", [False, True])
def test_an_evaluation_of_the_loss_alone_forms_no_logits(bf16, device, tmp_path):
    stock, patched = (
        trainer(model, tmp_path, device, prediction_loss_only=True, bf16=bf16) for model in pair("Granite", device)
    )
    with FormedLogits() as formed:
        found = patched.evaluate()["eval_loss"]
    assert not formed.any
    assert found == pytest.approx(stock.evaluate()["eval_loss"], rel=2e-2 if bf16 else 1e-5)


def test_trainer_resumes_where_it_stopped(device, tmp_path, calls):
    whole, resumed = (pair("Granite", device, tie_word_embeddings=True)[1] for _ in range(2))
    trainer(whole, tmp_path / "whole", device).train()
    calls.clear()
    trainer(resumed, tmp_path / "resumed", device).train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-2"))
    assert calls["linear_cross_entropy"] == 2
    assert_close(resumed.state_dict(), whole.state_dict(), share=1e-6)


def curve(model, batches, optimizer):
    losses = []
    for tokens in batches:
        loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return torch.stack(losses).cpu()


def test_a_pretrained_model_fine_tunes_alike(device):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokens = transformers.AutoTokenizer.from_pretrained(name)(topics["with"], return_tensors="pt").input_ids
    # The first batch comes again at the end, to show that it was learnt.
    batches = tokens[0, :64].view(2, 1, 32)[[0, 1, 0]].to(device)
    stock = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(device).train()
    patched = copy.deepcopy(stock)
    assert not kernary.patch(patched).left
    expected, found = (
        curve(model, batches, torch.optim.AdamW(model.parameters(), lr=5e-5, fused=True)) for model in (stock, patched)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=0)
    assert found[2] < 0.9 * found[0] < 5


def test_200_steps_in_bf16_follow_the_stock_curve(cuda, calls):
    steps, rows, length = 200, 8, 128
    text = torch.tensor(list(TEXT.encode()[: steps * rows * length]), device=cuda).view(-1, length)
    batches = text[torch.randperm(len(text), generator=torch.Generator().manual_seed(0))].view(steps, rows, length)
    sizes = {"vocab_size": 259, "hidden_size": 128, "intermediate_size": 256, "attention_multiplier": 0.125}
    options = {"initializer_range": 0.02, "rms_norm_eps": 1e-5, "tie_word_embeddings": True}
    expected, found = (
        curve(model, batches, torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True))
        for model in pair("Granite", cuda, torch.bfloat16, **sizes, **options)
    )
    assert calls["linear_cross_entropy"] == steps
    assert expected[-10:].mean() < 0.7 * expected[0]
    torch.testing.assert_close(found, expected, rtol=2e-2, atol=0)
