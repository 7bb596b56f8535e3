import copy
import re
import subprocess
import sys
from functools import partial
from pathlib import Path

import kernary
import kernary.functional as K
import pytest
import torch
import torch.nn.functional as F
import transformers
from kernary.nn import Fp6Linear
from op_cases import CASES, TOLERANCE, assert_near, assert_same, in_f64, results
from safetensors.torch import load, save


@pytest.mark.parametrize(
    ("name", "arguments"),
    [("RMSNorm", (4, 1e-3)), ("RMSNorm", ((6, 4), None)), ("LayerNorm", ((6, 4),)), ("GroupNorm", (2, 6))],
)
def test_a_norm_stands_in_for_torchs(name, arguments, device):
    ours, theirs = (getattr(module, name)(*arguments, device=device) for module in (kernary.nn, torch.nn))
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(3, 6, 4, device=device, requires_grad=True)
    found, expected = (results(lambda x, *_, norm=norm: norm(x), [x, *norm.parameters()]) for norm in (ours, theirs))
    assert_near(found, expected)
    with pytest.raises(ValueError, match="shape"):
        ours(x.transpose(1, 2))


def test_a_new_rms_norm_with_an_offset_only_normalizes():
    x = torch.randn(3, 8)
    assert_same([kernary.nn.RMSNorm(8, 1e-6, offset=1.0, casting="gemma")(x)], [K.rms_norm(x)])


def test_the_losses_pass_their_options_on(device):
    x, weight, labels = CASES["linear_cross_entropy"].inputs(device)
    logits = F.linear(x, weight)
    p, q = logits.log_softmax(-1), (logits.detach() / 2).log_softmax(-1)
    weighted = {"class_weight": torch.rand(len(weight)), "softcap": 2.0}
    for module, function, inputs, options in [
        (kernary.nn.CrossEntropyLoss, K.cross_entropy, (logits, labels), weighted),
        (kernary.nn.LinearCrossEntropyLoss, K.linear_cross_entropy, (x, weight, labels), weighted),
        (kernary.nn.KLDivLoss, K.kl_div, (p, q), {"log_target": True, "reduction": "sum"}),
        (kernary.nn.JSDLoss, K.jsd, (p, q, labels), {"beta": 0.1, "ignore_index": 12}),
    ]:
        moved = {name: value.to(device) if torch.is_tensor(value) else value for name, value in options.items()}
        assert_same([module(**options).to(device)(*inputs)], [function(*inputs, **moved)])
    with pytest.raises(TypeError, match="no option `weight`"):
        kernary.nn.CrossEntropyLoss(weight=weight)


@pytest.mark.parametrize(("format", "largest", "error"), [("e3m2", 28, 2 / 28), ("e2m3", 7.5, 0.25 / 7.5)])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_fp6_multiplies_by_its_rounded_weight(format, largest, error, dtype, device):
    linear = torch.nn.Linear(100, 70).to(device, dtype)
    layer = Fp6Linear.from_linear(linear, format=format, scales="channel")
    weight, peaks = layer.dequantize(), linear.weight.detach().float().abs().amax(1, keepdim=True)
    assert len(layer.codes().unique()) == 64
    torch.testing.assert_close(layer.scales, peaks[:, 0] / largest)
    assert ((weight - linear.weight).abs() <= 1.001 * error * peaks).all()
    inputs = [torch.randn(2, 3, 100, device=device, dtype=dtype, requires_grad=True), layer.bias]
    expected = results(lambda x, bias: F.linear(x, weight.cpu().double(), bias), in_f64(inputs))
    assert_near(results(lambda x, _: layer(x), inputs), expected, dtype)


@pytest.mark.parametrize(("format", "error"), [("e3m2", 1 / 8), ("e2m3", 1 / 16)])
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_mxfp6_follows_each_blocks_own_size(format, error, dtype, device):
    linear = torch.nn.Linear(100, 70).to(device, dtype)
    sizes = torch.tensor([1, 2**-8, 0, 4], device=device).repeat_interleave(32)[:100]
    linear.weight.data *= sizes.to(dtype)
    layer = Fp6Linear.from_linear(linear, format=format, scales="block")
    weight = layer.dequantize()
    assert layer.has_block_scales and layer.scales.shape == (70, 4)
    assert ((weight - linear.weight).abs() <= error * 0.1 * sizes).all()
    inputs = [torch.randn(2, 3, 100, device=device, dtype=dtype, requires_grad=True), layer.bias]
    expected = results(lambda x, bias: F.linear(x, weight.cpu().double(), bias), in_f64(inputs))
    assert_near(results(lambda x, _: layer(x), inputs), expected, dtype)


def test_quantize_takes_a_scale_rule_for_blocks_alone():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2))
    model[0].weight.data = torch.tensor([[31, -1], [2**-127, 0]])
    for scales, message in [("channel", "is for block scales"), ("mx", "`scales` is 'mx'")]:
        with pytest.raises(ValueError, match=message):
            kernary.quantize(model, scales=scales, scale_rule="floor")
    for rule, largest in [(None, 32), ("even", 32), ("floor", 28)]:
        quantized = copy.deepcopy(model)
        kernary.quantize(quantized, format="e3m2", scale_rule=rule)
        assert quantized[0].dequantize().tolist() == [[largest, -1], [2**-127, 0]]


@pytest.mark.parametrize(("scales", "shape"), [("channel", (70,)), ("block", (70, 4))])
def test_fp6_travels_between_devices_dtypes_and_files(scales, shape, device):
    layer, x = Fp6Linear.from_linear(torch.nn.Linear(100, 70), scales=scales), torch.randn(3, 100)
    blank = partial(Fp6Linear, 100, 70, scales=scales)
    state = load(save(layer.state_dict()))
    assert {key: value.shape for key, value in state.items()} == {
        "codes": (70, 100),
        "scales": shape,
        "bias": (70,),
        "format": (3,),
    }
    loaded = [blank(device=device), blank(device="meta").to_empty(device=device)]
    for other in loaded:
        other.load_state_dict(state)
    assigned = blank(device="meta")
    assigned.load_state_dict(state, assign=True)
    for other in [*loaded, assigned.to(device), copy.deepcopy(layer).to(device)]:
        assert_near([other(x.to(device))], [layer(x)])
        assert_same([other.bfloat16().cpu().dequantize()], [layer.dequantize()])
    with torch.autocast(device.type, torch.bfloat16):
        assert layer.to(device)(x.to(device)).dtype == torch.bfloat16


def test_fp6_refuses_what_does_not_fit():
    layer = Fp6Linear.from_linear(torch.nn.Linear(8, 4))
    before, zeros = copy.deepcopy(layer.state_dict()), Fp6Linear(8, 4).state_dict()
    for message, state in {
        r"format is \[1, 3, 2\]": Fp6Linear(8, 4, format="e3m2").state_dict(),
        r"format is \[2, 3, 2\]": zeros | {"format": torch.tensor([2, 3, 2])},
        r"shape \[4, 9\]": Fp6Linear(9, 4).state_dict(),
        r"scales is torch.float32": Fp6Linear(8, 4, scales="channel").state_dict(),
        "holds 64": zeros | {"codes": zeros["codes"] + 64},
    }.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
        assert_same(layer.state_dict().values(), before.values())
    with pytest.raises(ValueError, match="`x` has shape"):
        layer(torch.ones(2, 9))
    layer.packed = layer.packed[:-1]
    with pytest.raises(kernary.UnsupportedError, match="packed as"):
        layer(torch.ones(2, 8))


def test_mxfp6_refuses_scales_that_it_would_not_multiply_by():
    layer = Fp6Linear(8, 4, scales="block")
    state = layer.state_dict()
    for message, bad in {
        "means NaN": state | {"scales": torch.full_like(state["scales"], 255)},
        "scales is torch.float32": state | {"scales": state["scales"].float()},
        "must come with them": {"scales": state["scales"] + 1},
    }.items():
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(bad, strict=False)
    assert (layer.scales == 127).all()


def test_quantize_leaves_what_it_would_break(device):
    model = torch.nn.ModuleDict({name: torch.nn.Linear(8, 8) for name in ("plain", "hooked", "tied", "twin", "head")})
    model["kept"], model["encoder"] = (
        torch.nn.Sequential(torch.nn.Linear(8, 8)),
        torch.nn.TransformerEncoderLayer(8, 2, 8),
    )
    model["hooked"].register_forward_hook(lambda *_: None)
    model["twin"].weight = model["tied"].weight
    model.get_output_embeddings = lambda: model["head"]
    with pytest.raises(ValueError, match="no module's name matches"):
        kernary.quantize(model, exclude=["kpet"])
    assert kernary.quantize(model.to(device), exclude=["kept"]) == ["plain"]
    assert isinstance(model["plain"], Fp6Linear)


def test_a_quantized_language_model_stays_close_and_generates(device):
    sizes = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, num_hidden_layers=1)).to(device).eval()
    tokens = torch.randint(50, (1, 6), device=device)
    before = model(tokens).logits
    assert len(kernary.quantize(model)) == 7 and type(model.lm_head) is torch.nn.Linear
    assert 0 < (model(tokens).logits - before).norm() < 0.05 * before.norm()
    assert model.generate(tokens, min_new_tokens=2, max_new_tokens=2).shape == (1, 8)


def test_quantize_names_a_bad_weight_and_changes_nothing(device):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)).to(device)
    model[1].weight.data[2, 3] = float("nan")
    with pytest.raises(kernary.FaultError, match=r"cannot quantize 1: .* row 2"):
        kernary.quantize(model)
    assert [type(layer) for layer in model] == [torch.nn.Linear] * 2


def test_the_package_ships_its_types():
    folder = Path(kernary.__file__).parent
    assert (folder / "py.typed").exists()
    stubs = (folder / "_native.pyi").read_text()
    for name in [*kernary._native.__all__, *(name for name in vars(kernary._native.Device) if name[0] != "_")]:
        assert re.search(rf"^ *(class |def )?{name}\b", stubs, re.MULTILINE), name


def test_importing_loads_no_transformers():
    check = "import sys, kernary; assert 'transformers' not in sys.modules"
    subprocess.run([sys.executable, "-c", check], check=True)
