"""Blocks whose products are in FP8."""

import copy
import pickle
from functools import partial

import kernary
import pytest
import torch
from test_patch_blocks import HEADS, error_of
from test_patch_lora import adapted
from tiny_models import LAYERS, batch, build, reasons, step
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

QUIET = {"resid_pdrop": 0.0, "hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def in_fp8(name, device, dtype=torch.bfloat16, **options):
    stock = build(name, device, initializer_range=0.05, **HEADS.get(name, {}), **QUIET).to(dtype)
    kernary.patch(patched := copy.deepcopy(stock), precision="fp8", **options)
    return stock, patched


def assert_near(found, exact, share=0.2):
    """E5M2 rounds by up to an eighth, and each gradient is a sum of many such terms."""
    floor = 0.01 * max(each.norm().item() for name, each in exact.items() if name != "loss")
    for name, wanted in exact.items():
        assert name == "loss" or found[name].dtype == wanted.dtype
        assert (found[name].double() - wanted).norm() <= share * max(wanted.norm().item(), floor), name


def rounded(x, dtype):
    """With a scale that is a power of two, which gives the same values whatever its headroom, short of underflow."""
    scale = (x.abs().max().double() / torch.finfo(dtype).max).log2().ceil().exp2()
    return (x.double() / scale).to(dtype).double() * scale


@pytest.mark.parametrize("tokens", [1, 21, 64])
def test_a_layer_multiplies_e4m3_forward_and_e5m2_backward(tokens, device):
    layer = in_fp8("Llama", device, torch.float32)[1].model.layers[0].mlp.up_proj
    x, dy = torch.randn(tokens, 32, device=device, requires_grad=True), torch.randn(tokens, 48, device=device) * 1e-6
    layer.bias = None
    (y := layer(x)).backward(dy)
    x8, weight8 = (rounded(each.detach(), torch.float8_e4m3fn) for each in (x, layer.weight))
    dy8 = rounded(dy, torch.float8_e5m2)
    for found, wanted in [(y, x8 @ weight8.T), (x.grad, dy8 @ weight8), (layer.weight.grad, dy8.T @ x8)]:
        torch.testing.assert_close(found.double(), wanted, rtol=0, atol=2e-3 * wanted.abs().max().item())


@pytest.mark.parametrize("name", ["Granite", "Llama", "Qwen3", "Phi3", "Bert"])
@pytest.mark.parametrize("weights", [torch.bfloat16, torch.float32], ids=["bf16", "autocast"])
def test_a_step_is_near_the_stock_models(name, weights, device, programs):
    (stock, patched), inputs = in_fp8(name, device, weights), batch(device, length=37)
    with torch.autocast(device.type, torch.bfloat16, enabled=weights == torch.float32):
        assert_near(step(patched, inputs), step(stock, inputs))
    assert all("fp8_quantize" in program for program in programs[: 2 * LAYERS])


def test_the_gate_casts_what_it_makes_and_the_finer_path_agrees(device, programs):
    (stock, patched), inputs = in_fp8("Granite", device), batch(device, length=150)
    found, exact = step(patched, inputs), step(stock, inputs)
    ops = {op for program in programs for op in program}
    assert ops >= {"gated_activation_fp8", "gated_activation_fp8_backward"} and "gated_activation" not in ops
    finer = step(in_fp8("Granite", device, disable="block")[1], inputs)
    assert error_of(found, exact) == pytest.approx(error_of(finer, exact), rel=0.25)


@pytest.mark.parametrize("row", [0, 255])
def test_an_outlier_or_a_jump_in_range_does_not_saturate(row, device):
    stock, patched = (model.model.layers[0].mlp.up_proj for model in in_fp8("Granite", device))
    x = torch.randn(600, 32, device=device).bfloat16()
    patched(x)
    x[row] *= 300
    for scale in (1.0, 2.0**40, 2.0**-40):
        assert_near({"y": patched(x * scale)[row].double()}, {"y": stock(x * scale)[row].double()}, share=0.08)
    x[3, 3] = torch.inf
    assert patched(x).isnan().all()


@pytest.mark.parametrize("dropout", [0.0, 0.1])
def test_lora_trains_on_fp8_products_under_checkpointing(dropout, device, programs):
    stock, patched = adapted("Granite", device, torch.bfloat16, patch={"precision": "fp8"}, lora_dropout=dropout)
    inputs = batch(device, 33) | {"use_cache": False}
    with torch.autocast(device.type, torch.bfloat16):
        plain, exact = step(patched, inputs), step(stock, inputs)
        patched.gradient_checkpointing_enable({"use_reentrant": False})
        again = step(patched, inputs)
    assert_near(plain, exact, share=0.35)
    assert_near(again, plain, share=0.01)
    assert all("fp8_quantize" in program for program in programs[: 2 * LAYERS])


@pytest.mark.parametrize("length", [5, 70])
def test_checkpointing_changes_no_bit(length, device, programs):
    model, inputs = in_fp8("Qwen3", device)[1], batch(device, length) | {"use_cache": False}
    model.set_attn_implementation("eager")
    plain = {name: each.clone() for name, each in step(model, inputs).items()}
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert all(torch.equal(each, plain[name]) for name, each in step(model, inputs).items())


def test_the_precision_follows_copies_and_ends_with_the_patch(device):
    (stock, patched), inputs = in_fp8("Qwen3", device, torch.float32), batch(device)
    loss, exact = patched(**inputs).loss.item(), stock(**inputs).loss.item()
    assert abs(loss - exact) > 1e-5
    assert all(torch.equal(each, stock.state_dict()[name]) for name, each in patched.state_dict().items())
    for twin in (copy.deepcopy(patched), pickle.loads(pickle.dumps(patched))):
        assert twin(**inputs).loss.item() == loss
    kernary.patch(patched)
    assert patched(**inputs).loss.item() == loss
    for undo in (kernary.unpatch, kernary.patch):
        undo(patched)
        assert patched(**inputs).loss.item() == pytest.approx(exact, abs=5e-6)


def selective(layer, x):
    contexts = partial(create_selective_checkpoint_contexts, [torch.ops.aten.mm.default])
    return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)


WATCHERS = {
    "selective checkpointing": selective,
    "make_fx": lambda layer, x: make_fx(layer)(torch.ones_like(x))(x),
    "compile": lambda layer, x: torch.compile(layer, fullgraph=True, backend="aot_eager")(x),
}


@pytest.mark.parametrize("way", WATCHERS)
def test_what_watches_each_op_sees_the_products(way, device):
    layer = in_fp8("Llama", device)[1].model.layers[0].mlp.up_proj
    x = torch.randn(2, 5, 32, device=device, dtype=torch.bfloat16, requires_grad=True)
    found, wanted = WATCHERS[way](layer, x), layer(x)
    assert torch.equal(found, wanted)
    assert torch.equal(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (found, wanted)))


def test_torch_func_is_refused(device):
    layer = in_fp8("Llama", device, torch.float32)[1].model.layers[0].mlp.up_proj
    with pytest.raises(NotImplementedError, match="FP8 layers have no rule"):
        torch.func.grad(lambda x: layer(x).sum())(torch.ones(32, device=device))


def test_a_weight_that_is_a_plain_attribute_as_under_fsdp1_is_served(device, programs):
    mlp, x = in_fp8("Llama", device, torch.float32)[1].model.layers[0].mlp, torch.randn(2, 5, 32, device=device)
    wanted, ops = mlp(x), programs.copy()
    for layer in (mlp.gate_proj, mlp.up_proj, mlp.down_proj):
        layer.weight = layer._parameters.pop("weight").view(-1, layer.in_features)
    assert torch.equal(mlp(x), wanted)
    assert programs == 2 * ops


def test_experts_are_reported_as_left(device):
    left = reasons(kernary.patch(build("Mixtral", device), precision="fp8"))
    assert left["fp8", "model.layers.0.mlp.experts"] == "experts have no product in FP8"


def test_layers_that_stay_in_16_bits_are_reported(device):
    report = kernary.patch(build("Llama", device, intermediate_size=40), precision="fp8")
    assert sum(each.op == "fp8" for each in report.replaced) == 4 * LAYERS
    assert reasons(report)["fp8", "model.layers.0.mlp.up_proj"] == "its sizes are no multiples of 16"
    with pytest.raises(ValueError, match=r"no layer of `model` can multiply in FP8: its sizes"):
        kernary.patch(build("Llama", device, hidden_size=24), precision="fp8")
    with pytest.raises(ValueError, match="`precision` is 'fp4', but must be"):
        kernary.patch(build("Llama", device), precision="fp4")


class Owner(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.read, self.both, self.passed = (torch.nn.Linear(32, 32) for _ in range(3))

    @torch.no_grad()
    def forward(self, x):
        # Neither self.read(x) nor self.passed.weight counts in a comment.
        x = self.both(x.to(self.both.weight.dtype)) @ self.read.weight.T
        return checkpoint(self.passed, x, use_reentrant=False)


def test_a_layer_whose_weight_alone_is_used_is_reported_as_left(device):
    model = build("Llama", device)
    model.model.layers[0].mlp = Owner().to(device)
    left = {
        name: reason for (op, name), reason in reasons(kernary.patch(model, precision="fp8")).items() if op == "fp8"
    }
    assert left == {"model.layers.0.mlp.read": "its owner multiplies by its weight, and never calls it"}


def test_a_card_without_fp8_products_is_refused(monkeypatch):
    from kernary._patch import projections

    monkeypatch.setattr(projections, "product_refusal", lambda *_: "linear/cublaslt needs sm_89 or later for e4m3")
    with pytest.raises(kernary.UnsupportedError, match="cuda:0 has no FP8 products: linear/cublaslt needs sm_89"):
        projections.require_fp8(torch.device("cuda:0"))
