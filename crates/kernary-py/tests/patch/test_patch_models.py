"""One model for each way in which transformers writes a norm, a gate, RoPE, experts or a head."""

import copy
import runpy
from pathlib import Path
from types import SimpleNamespace

import kernary
import pytest
import torch
import transformers
from tiny_models import LAYERS, FormedLogits, assert_close, assert_same_step, batch, build, pair, reasons, step

sweep = SimpleNamespace(**runpy.run_path(Path(__file__).resolve().parents[4] / "benches/models.py"))

# Each with the ops that it is here for.
TYPES = {
    "cohere": {"layer_norm", "rope"},
    "deepseek_v2": {"rope", "experts"},
    "deepseek_v3": {"rope", "experts"},
    "deepseek_v4": {"rope", "gated_activation", "experts"},
    "gemma4_text": {"rope", "geglu"},
    "glm4": {"rope"},
    "gpt2": {"layer_norm", "gelu"},
    "gpt_oss": {"rope", "experts"},
    "gptj": {"rope"},
    "granitemoehybrid": {"gated_rms_norm", "experts", "add_rms_norm"},
    "llama4_text": {"rope", "swiglu"},
    "nanochat": {"rope", "squared_relu"},
    "nemotron": {"layer_norm", "squared_relu"},
    "nemotron_h": {"experts"},
    "qwen3_next": {"gated_rms_norm", "rope"},
    "roberta": {"add_layer_norm", "gelu"},
}


def tokens(device):
    ids = torch.randint(1, sweep.VOCAB, (sweep.ROWS, sweep.LENGTH), generator=torch.Generator().manual_seed(1))
    return {"input_ids": ids.to(device), "labels": ids.to(device)}


@pytest.mark.parametrize("model_type", TYPES)
def test_it_is_fully_fused_and_right(model_type, device):
    verdict = sweep.compare(sweep.build(model_type).to(device), **tokens(device))
    assert verdict.result == "fully fused", verdict
    assert verdict.fused.keys() >= TYPES[model_type] | {"linear_cross_entropy"}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("model_type", TYPES)
def test_bf16_keeps_the_fusions_and_the_loss(model_type, autocast, device, calls):
    stock = sweep.build(model_type).to(device, torch.float32 if autocast else torch.bfloat16)
    patched = copy.deepcopy(stock)
    kernary.patch(patched)
    with torch.autocast(device.type, torch.bfloat16, enabled=autocast):
        expected, found = (model(**tokens(device), use_cache=False).loss for model in (stock, patched))
    found.backward()
    assert found.item() == pytest.approx(expected.item(), rel=1e-2)
    assert calls.keys() >= {op for op in TYPES[model_type] if not (autocast and op.startswith("add_"))}


def qwen_images(config):
    vision = config.vision_config
    patches = torch.randn(2 * 16, 3 * vision.temporal_patch_size * vision.patch_size**2)
    return {"pixel_values": patches, "image_grid_thw": torch.tensor([[1, 4, 4]] * 2)}


def square_images(_):
    return {"pixel_values": torch.randn(2, 3, 8, 8)}


QWEN_TEXT = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
TOWERS = {
    "qwen2_5_vl": (qwen_images, {"text_config": QWEN_TEXT, "vision_config": {"fullatt_block_indexes": [1]}}),
    "qwen3_vl": (qwen_images, {"text_config": QWEN_TEXT, "vision_config": {"deepstack_visual_indexes": [1]}}),
    "llava": (square_images, {"vision_config": {"image_size": 8, "patch_size": 4}}),
    "gemma3": (square_images, {"vision_config": {"image_size": 8, "patch_size": 4}}),
}


@pytest.mark.parametrize("model_type", TOWERS)
def test_both_towers_of_a_multimodal_model(model_type, device):
    images, changes = TOWERS[model_type]
    whole = transformers.AutoConfig.for_model(model_type)
    options = sweep.shrunk(whole)
    options |= {name: options[name] | each for name, each in changes.items()}
    options |= {name: 4 for name in options if name in ("image_token_id", "image_token_index", "mm_tokens_per_image")}
    stock = transformers.AutoModelForImageTextToText.from_config(type(whole)(**options)).train()
    ids = tokens("cpu")["input_ids"].clamp(min=5)
    ids[:, 2:6] = 4
    kinds = {"mm_token_type_ids" if "qwen" in model_type else "token_type_ids": (ids == 4).int()}
    inputs = {"input_ids": ids, "labels": ids, **kinds, **images(stock.config)}
    for each in stock.parameters():
        each.data.add_(torch.randn_like(each), alpha=0.02)
    verdict = sweep.compare(stock.to(device), **{name: each.to(device) for name, each in inputs.items()})
    assert verdict.result == "fully fused", verdict
    assert any("vis" in fusion.module for fusion in verdict.report.replaced)


@pytest.mark.parametrize("head", ["ForMaskedLM", "ForPreTraining"])
def test_bert_with_its_dropout_and_its_masked_head(head, device, calls):
    stock, patched = pair("Bert", device, head=head)
    inputs = batch(device, length=96)
    inputs["labels"][:, 14:] = -100
    if head == "ForPreTraining":
        inputs["next_sentence_label"] = torch.tensor([0, 1], device=device)
    with FormedLogits() as formed:
        found = step(patched, inputs)
    assert_close(found, step(stock, inputs))
    assert not formed.any
    assert calls == {"layer_norm": 2, "add_layer_norm": 2 * LAYERS, "gelu": LAYERS + 1, "linear_cross_entropy": 1}
    assert_same_step(stock, patched, inputs, loss_of=lambda output: output[0] + output[1].square().mean())


def test_an_activation_that_only_another_method_calls(device):
    config = transformers.AlbertConfig(**sweep.shrunk(transformers.AlbertConfig()))
    verdict = sweep.compare(transformers.AlbertForMaskedLM(config).to(device), **tokens(device))
    assert verdict.result == "fully fused", verdict


def test_a_model_that_records_its_outputs_by_class_still_does(device):
    stock = sweep.build("xglm").to(device)
    patched = copy.deepcopy(stock)
    assert {fusion.op for fusion in kernary.patch(patched).left} <= {"decode"}
    expected, found = (model(**tokens(device), output_hidden_states=True) for model in (stock, patched))
    torch.testing.assert_close(found.hidden_states, expected.hidden_states, rtol=1e-4, atol=1e-4)


def test_the_output_keeps_its_class_and_the_routers_loss(device):
    stock, patched = pair("Mixtral", device, output_router_logits=True, router_aux_loss_coef=0.5)
    expected, found = stock(**batch(device)), patched(**batch(device))
    assert isinstance(found, type(expected))
    assert list(found) == list(expected)
    torch.testing.assert_close(found[:3], expected[:3], rtol=1e-4, atol=1e-4)
    assert_same_step(stock, patched, batch(device))


@pytest.mark.parametrize("implementation", ["eager", "batched_mm"])
@pytest.mark.parametrize(("model_type", "op"), [("mixtral", "swiglu"), ("gpt_oss", "gated_activation")])
def test_experts_keep_an_implementation_that_was_chosen(model_type, op, implementation, device):
    stock = sweep.build(model_type).to(device)
    stock.set_experts_implementation(implementation)
    verdict = sweep.compare(stock, **tokens(device))
    assert verdict.result == "fully fused", verdict
    assert op in verdict.fused and "experts" not in verdict.fused
    assert implementation in reasons(verdict.report)["experts", "model.layers.0.mlp.experts"]


def test_experts_that_are_switched_off_keep_a_fused_gate(device, calls):
    stock, patched = pair("Mixtral", device)
    kernary.patch(patched, disable="experts")
    assert_same_step(stock, patched, batch(device))
    assert (calls["experts"], calls["swiglu"]) == (0, LAYERS)


def test_the_fused_experts_can_be_chosen_without_a_patch(device, calls):
    stock, chosen = build("Mixtral", device), build("Mixtral", device, experts_implementation="kernary")
    assert_same_step(stock, chosen, batch(device))
    calls.clear()
    step(chosen, batch(device))
    assert calls == {"experts": LAYERS}
