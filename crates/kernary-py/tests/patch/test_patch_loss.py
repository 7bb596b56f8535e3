"""The arguments of the loss, and which of the two losses runs."""

import pytest
import torch
from kernary import functional
from tiny_models import assert_close, assert_same_step, batch, pair, step

both_losses = pytest.mark.parametrize("training", [True, False])

VARIANTS = {
    "count": lambda labels: {"num_items_in_batch": 37},
    "count on the device": lambda labels: {"num_items_in_batch": torch.tensor(37, device=labels.device)},
    "shift_labels": lambda labels: {"shift_labels": labels.flip(1)},
    "flat shift_labels": lambda labels: {"shift_labels": labels.flatten()},
    "ignore_index": lambda labels: {"labels": labels.masked_fill(labels < 0, 7), "ignore_index": 7},
    "last logits": lambda labels: {"labels": labels[:, -6:], "logits_to_keep": 6},
    "chosen logits": lambda labels: {"labels": labels[:, :3], "logits_to_keep": torch.tensor([0, 5, 2])},
    "labels on the host": lambda labels: {"labels": labels.cpu()},
}


@both_losses
@pytest.mark.parametrize("variant", VARIANTS)
def test_arguments_of_the_loss(variant, training, device, calls):
    stock, patched = (model.train(training) for model in pair("Granite", device))
    inputs = batch(device)
    assert_same_step(stock, patched, inputs | VARIANTS[variant](inputs["labels"]))
    assert calls["linear_cross_entropy" if training else "cross_entropy"] == 1


def test_a_count_of_one_gives_the_sum(device):
    _, patched = pair("Granite", device)
    inputs = batch(device)
    kept = (inputs["labels"][:, 1:] != -100).sum()
    torch.testing.assert_close(patched(**inputs, num_items_in_batch=1).loss, patched(**inputs).loss * kept)


def test_labels_by_position(device, calls):
    tokens = batch(device)["input_ids"]
    expected, found = (model(tokens, None, None, None, None, tokens).loss for model in pair("Llama", device))
    torch.testing.assert_close(found, expected)
    assert calls["linear_cross_entropy"] == 1


@both_losses
def test_labels_of_another_size_are_still_an_error(training, device):
    _, patched = pair("Llama", device)
    inputs = batch(device)
    with pytest.raises(ValueError, match="batch_size"):
        patched.train(training)(**inputs | {"labels": inputs["labels"][:, 1:]})


@pytest.mark.parametrize(("masked", "bound"), [(0, None), (40, 128), (96, 128)])
def test_only_kept_rows_are_multiplied(masked, bound, device, monkeypatch):
    bounds, fused = [], functional.linear_cross_entropy

    def spy(*args, **options):
        bounds.append(options["max_kept_rows"])
        return fused(*args, **options)

    # Patching tries the loss on a probe.
    models = pair("Granite", device)
    monkeypatch.setattr(functional, "linear_cross_entropy", spy)
    inputs = {**batch(device, length=96), "num_items_in_batch": 100}
    inputs["labels"][:, :masked] = -100
    assert_same_step(*models, inputs)
    assert bounds == [bound]


@pytest.mark.parametrize(
    ("training", "options", "op"),
    [
        (True, {"skip_logits": False}, "cross_entropy"),
        (True, {"return_dict": False}, "cross_entropy"),
        (False, {}, "cross_entropy"),
        (False, {"skip_logits": True}, "linear_cross_entropy"),
    ],
)
def test_who_decides_whether_logits_are_formed(training, options, op, device, calls):
    stock, patched = (model.train(training) for model in pair("Gemma2", device))
    expected, found = stock(**batch(device)), patched(**batch(device), **options)
    assert isinstance(found, tuple) == ("return_dict" in options)
    torch.testing.assert_close(found[:2], expected[:2], rtol=1e-4, atol=1e-4)
    assert calls[op] == 1


def test_a_scaled_loss_scales_the_gradients(device):
    stock, patched = pair("Llama", device)
    expected, found = (step(model, batch(device), lambda out: out.loss.mul_(64)) for model in (stock, patched))
    assert_close(found, expected)
