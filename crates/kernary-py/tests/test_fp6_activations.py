"""Checkpoints whose config asks for activations in an MX format."""

import copy
import json

import kernary
import pytest
import torch
import transformers
from kernary.nn import Fp6Linear
from op_cases import assert_near, assert_same
from test_checkpoint import MX, SIZES, assert_same_logits, fp6_layers, is_projection, llama, save_model
from transformers import AutoModelForCausalLM

# The bits of mantissa, the least and the greatest exponent of a normal number, and the largest value.
FORMATS = {"e2m3": (3, 0, 2, 7.5), "e3m2": (2, -2, 4, 28), "e4m3": (3, -6, 8, 448), "e5m2": (2, -14, 15, 57344)}


def rounded(x, format, rule):
    bits, least, greatest, largest = FORMATS[format]
    blocks = x.double().unflatten(-1, (-1, 32))
    top = blocks.abs().amax(-1, keepdim=True).clamp_min(1e-30)
    exponent = (top / (1 - 2.0 ** -(bits + 2)) if rule == "even" else top).frexp().exponent - 1
    scale = 2.0 ** (exponent - greatest).double()
    step = 2.0 ** (((blocks / scale).frexp().exponent - 1).clamp_min(least) - bits).double()
    return (((blocks / scale / step).round() * step).clamp(-largest, largest) * scale).flatten(-2).to(x.dtype)


def scheme(format, rule="even"):
    dtype = f"fp{6 if format in ('e2m3', 'e3m2') else 8}_{format}"
    inputs = MX | {"dtype": dtype, "is_dynamic": True, "scale_calculation_mode": rule}
    return {"quant_method": "quark", "global_quant_config": {"weight": MX, "input_tensors": inputs}}


def activations(model):
    return {name: model.get_submodule(name).activations for name in fp6_layers(model)}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rule", ["even", "floor"])
@pytest.mark.parametrize("format", FORMATS)
def test_a_layer_rounds_its_input_and_passes_the_gradient_through(format, rule, dtype, device):
    identity = torch.nn.Linear(64, 64, bias=False, device=device)
    torch.nn.init.eye_(identity.weight)
    layer = Fp6Linear.from_linear(identity)
    layer.activations = (format, rule)
    x = (torch.randn(4, 50, 64) * torch.randn(4, 50, 64).mul(1.5).exp()).to(device, dtype).requires_grad_()
    y = layer(x)
    assert_same([y, *torch.autograd.grad(y, x, x.detach())], [rounded(x.detach(), format, rule), x.detach()])


def test_a_compiled_layer_rounds_too():
    layer, x = Fp6Linear.from_linear(torch.nn.Linear(40, 8)), torch.randn(3, 40, requires_grad=True)
    exact, layer.activations = layer(x), ("e3m2", "floor")
    assert_same([torch.compile(layer, backend="aot_eager", fullgraph=True)(x)], [layer(x)])
    assert not torch.equal(layer(x), exact)


@pytest.mark.parametrize(("format", "rule"), [("e2m3", "even"), ("e4m3", "floor")])
def test_a_model_runs_and_is_saved_as_its_config_asks(format, rule, tmp_path):
    torch.manual_seed(0)
    dense = save_model(llama(), tmp_path, "block", is_projection, scheme=scheme(format, rule))
    assert_same_logits(kernary.from_pretrained(AutoModelForCausalLM, tmp_path, ignore_activations=True), dense)
    model, loaded = kernary.from_pretrained(AutoModelForCausalLM, tmp_path), llama().eval()
    kernary.load_checkpoint(loaded, tmp_path)
    for name in fp6_layers(model):
        dense.get_submodule(name).register_forward_pre_hook(lambda _, inputs: rounded(inputs[0], format, rule))
    model.save_pretrained(tmp_path / "saved")
    for each in (model, loaded, AutoModelForCausalLM.from_pretrained(tmp_path / "saved")):
        assert list(activations(each).values()) == [(format, rule)] * 7
        assert_same_logits(each, dense)

    saved = json.loads((tmp_path / "saved/config.json").read_text())["quantization_config"]["global_quant_config"]
    assert scheme(format, rule)["global_quant_config"]["input_tensors"].items() <= saved["input_tensors"].items()
    assert saved["weight"]["scale_calculation_mode"] == "even"

    patched, tokens = copy.deepcopy(model), torch.randint(50, (2, 6))
    kernary.patch(patched)
    assert_near([patched(tokens).logits], [model(tokens).logits])


def test_layers_that_differ_are_saved_by_name_or_refused(tmp_path):
    model = llama()
    mlp = model.model.layers[0].mlp
    mlp.up_proj = Fp6Linear.from_linear(mlp.up_proj, format="e3m2")
    kernary.quantize(model)
    mlp.up_proj.activations, mlp.down_proj.activations = ("e3m2", "even"), ("e5m2", "floor")
    model.save_pretrained(tmp_path)
    again = kernary.from_pretrained(AutoModelForCausalLM, tmp_path)
    assert activations(again) == activations(model)
    assert_same_logits(again, model.eval())

    mlp.up_proj.activations = ("e2m1", "even")
    with pytest.raises(ValueError, match=r'`activations` is \("e2m1", "even"\), but must be'):
        model.save_pretrained(tmp_path)
    mlp.up_proj = Fp6Linear(32, 64, scales="channel")
    mlp.up_proj.activations = ("e2m3", "even")
    with pytest.raises(ValueError, match=r"up_proj` has `activations`, but a config can say that only"):
        model.save_pretrained(tmp_path)


def test_a_weight_whose_input_would_not_be_rounded_is_refused(tmp_path):
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    model = transformers.MixtralForCausalLM(config)
    save_model(model, tmp_path, "block", lambda name: ".experts." in name, scheme=scheme("e2m3"))
    with pytest.raises(ValueError, match=r"quantized activations for `.*experts.*ignore_activations=True"):
        kernary.from_pretrained(AutoModelForCausalLM, tmp_path)
