"""Calibrated rounding."""

import copy

import kernary
import pytest
import torch
import transformers
from kernary import _calibrate
from torch import nn


def correlated(rows, seed):
    """Inputs that lie near a plane of 16 dimensions."""
    plane, draw = torch.randn(16, 200, generator=torch.Generator().manual_seed(0)), torch.Generator().manual_seed(seed)
    return torch.randn(rows, 16, generator=draw) @ plane + 0.1 * torch.randn(rows, 200, generator=draw)


def quantized(model, **options):
    kernary.quantize(model := copy.deepcopy(model), **options)
    return model


@pytest.mark.parametrize("scheme", [{}, {"format": "e3m2", "scales": "channel"}])
def test_it_halves_the_error_on_other_inputs_of_the_same_kind(scheme, device):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(200, 24)).to(device), correlated(64, 1).to(device)
    nearest = quantized(model, **scheme)
    calibrated = quantized(model, **scheme, calibration=correlated(512, 2).split(100))
    assert (calibrated(x) - model(x)).norm() < 0.5 * (nearest(x) - model(x)).norm()
    assert torch.equal(calibrated[0].scales, nearest[0].scales)


def test_uncorrelated_inputs_give_the_nearest_codes():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(200, 24))
    assert torch.equal(quantized(model, calibration=torch.eye(200))[0].codes(), quantized(model)[0].codes())


class Branches(nn.ModuleDict):
    def forward(self, x):
        self["a"](x := x.clone())
        self["b"](x)
        self["changed"](x.mul_(2))
        self["sometimes"](x if len(x) > 8 else -x[1:])
        self["twice"](x + 1)
        self["twice"](x + 1)


def test_layers_that_share_an_input_share_its_hessian(device):
    names = ["a", "b", "changed", "sometimes", "twice"]
    model = Branches({name: nn.Linear(200, 4) for name in names}).to(device)
    batches = correlated(40, 1).split(16)
    together = _calibrate.hessians_of(model, names, batches)
    assert together["a"] is together["b"]
    inputs = {name: [] for name in names}
    for name, seen in inputs.items():
        model[name].register_forward_pre_hook(lambda _, args, seen=seen: seen.append(args[0].clone()))
    for batch in batches:
        model(batch.to(device))
    expected = {name: (rows := torch.cat(seen)).T @ rows for name, seen in inputs.items()}
    torch.testing.assert_close(together, expected, rtol=1e-4, atol=1e-2)


def test_a_text_calibrates_a_model_in_any_number_of_passes_and_it_saves_as_usual(tmp_path, monkeypatch, capsys):
    def tokenizer(text, **_):
        return {"input_ids": list(text.encode())}

    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=128, n_embd=32, n_layer=2, n_head=2, n_positions=16)
    model, options = transformers.GPT2LMHeadModel(config), {"calibration": __doc__ * 3, "tokenizer": tokenizer}
    once = quantized(model, **options)
    assert once.training
    monkeypatch.setattr(_calibrate, "LEAST_BUDGET", 0)
    monkeypatch.setattr(_calibrate.Progress, "SECONDS", 0)
    quantized(model, **options).save_pretrained(tmp_path)
    assert "7 of 8 layers rounded; reading batch 4 of 4" in capsys.readouterr().err
    loaded = kernary.from_pretrained(transformers.GPT2LMHeadModel, tmp_path)
    codes = [each.transformer.h[1].mlp.c_proj.codes() for each in (once, loaded, quantized(model))]
    assert torch.equal(codes[0], codes[1])
    assert not torch.equal(codes[0], codes[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": "text"}, "a text with a `tokenizer`"),
        ({"tokenizer": str}, "a text with a `tokenizer`"),
        ({"calibration": " ", "tokenizer": str}, "is empty"),
        ({"calibration": ["text"]}, "holds a str"),
        ({"calibration": torch.full((1, 8), torch.nan)}, "input of `0` is not finite"),
    ],
)
def test_bad_calibration_changes_nothing(options, message):
    model = nn.Sequential(nn.Linear(8, 8))
    with pytest.raises((ValueError, TypeError), match=message):
        kernary.quantize(model, **options)
    assert kernary.quantize(model) == ["0"]
