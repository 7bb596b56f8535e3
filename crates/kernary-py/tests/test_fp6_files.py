"""Files that the `kernary` program writes now, and those that version 0.1 wrote."""

import os
import subprocess
from pathlib import Path

import kernary
import pytest
import torch
from fp6_models import assert_close, gpt2, llama, logits, with_lora
from kernary.nn import Fp6Linear
from op_cases import assert_near, assert_same
from safetensors.torch import load_file
from test_checkpoint import each_scheme, fp6_layers
from transformers import AutoConfig, AutoModelForCausalLM

RELEASED = Path(__file__).resolve().parents[3] / "tests/data/v1/fp6"
needs_program = pytest.mark.skipif("KERNARY" not in os.environ, reason="KERNARY does not name the program")


def run_quantize(*arguments):
    subprocess.run([os.environ["KERNARY"], "quantize", *arguments], check=True)


@needs_program
@each_scheme
@pytest.mark.parametrize("make", [llama, gpt2])
def test_the_program_and_save_pretrained_write_the_same(make, scales, tmp_path):
    model = make()
    model.save_pretrained(tmp_path / "in")
    run_quantize(tmp_path / "in", tmp_path / "program", "--scales", scales)
    layers = kernary.quantize(model, scales=scales)
    model.save_pretrained(tmp_path / "saved")
    folders = (tmp_path / "program", tmp_path / "saved")
    torch.testing.assert_close(*(load_file(folder / "model.safetensors") for folder in folders), rtol=0, atol=0)
    ours, theirs = (AutoConfig.from_pretrained(folder).quantization_config for folder in folders)
    assert ours == theirs
    assert kernary.load_checkpoint(make(), tmp_path / "program") == sorted(layers)


@needs_program
def test_an_adapter_in_the_models_folder_is_kept_and_applied(tmp_path):
    model, out = llama(), tmp_path / "out"
    model.save_pretrained(tmp_path / "in")
    with_lora(model, init_lora_weights=False).save_pretrained(tmp_path / "in")
    expected = logits(AutoModelForCausalLM.from_pretrained(tmp_path / "in"))
    run_quantize(tmp_path / "in", out)
    for loaded in (kernary.from_pretrained(AutoModelForCausalLM, out), AutoModelForCausalLM.from_pretrained(out)):
        assert len(fp6_layers(loaded)) == 14
        assert_close(logits(loaded), expected)
    loaded.save_pretrained(tmp_path / "saved")
    assert_close(*(load_file(folder / "adapter_model.safetensors") for folder in (out, tmp_path / "saved")))
    with pytest.raises(ValueError, match="has an adapter"):
        kernary.load_checkpoint(llama(), out)
    (out / "adapter_model.safetensors").unlink()
    with pytest.raises(ValueError, match="copy that from the original"):
        kernary.from_pretrained(AutoModelForCausalLM, out)


@pytest.mark.parametrize("variant", ["e2m3-block", "e2m3-channel", "e3m2-block", "e3m2-channel", "gpt2"])
def test_a_released_checkpoint_gives_what_it_gave(variant, device):
    folder, expected = RELEASED / variant, load_file(RELEASED / "expected.safetensors")
    filled = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder), dtype=torch.float32).eval()
    kernary.load_checkpoint(filled.to(device), folder)
    for model in (
        filled,
        kernary.from_pretrained(AutoModelForCausalLM, folder, device=device, dtype=torch.float32),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).to(device),
    ):
        weights = {f"{variant}/weights/{at}.weight": model.get_submodule(at).dequantize() for at in fp6_layers(model)}
        needed = {name: weight for name, weight in expected.items() if name.startswith(f"{variant}/weights/")}
        torch.testing.assert_close(weights, needed, rtol=0, atol=0, check_device=False)
        assert_near([model(expected["tokens"].to(device)).logits], [expected[f"{variant}/logits"]])


def test_a_released_state_dict_gives_what_it_gave(device):
    state, expected = (load_file(RELEASED / f"{name}.safetensors") for name in ("state_dict", "expected"))
    layers = torch.nn.ModuleDict()
    for format in ("e2m3", "e3m2"):
        for scales in ("block", "channel"):
            layers[f"{format}-{scales}"] = Fp6Linear(37, 5, device=device, format=format, scales=scales)
    layers.load_state_dict(state)
    for name, layer in layers.items():
        assert_same([layer.dequantize().cpu()], [expected[f"state_dict/{name}/weight"]])
        assert_near([layer(expected["x"].to(device))], [expected[f"state_dict/{name}/y"]])


def test_released_pickles_of_layers_work():
    layers = torch.load(RELEASED.with_name("layers.pt"), weights_only=False)
    linear, loss = layers["linear"].to("cpu"), layers["loss"]
    x, labels = torch.linspace(-1, 1, 64).view(2, 32), torch.tensor([0, 3])
    expected = torch.nn.functional.linear(x, linear.weight, linear.bias)
    assert_close(loss(linear(x), labels), torch.nn.functional.cross_entropy(expected, labels, label_smoothing=0.1))
