"""PEFT's adapters within a block give PEFT's own result."""

import copy

import kernary
import peft
import pytest
import torch
from test_patch_blocks import error_of, nodes_of
from tiny_models import LAYERS, assert_same_step, batch, build, step


def adapted(name, device, dtype=torch.float32, kind=peft.LoraConfig, patch={}, **options):  # noqa: B006
    if kind is peft.LoraConfig:
        options = {"r": 8, "lora_alpha": 12, "target_modules": "all-linear", "init_lora_weights": False} | options
    stock = peft.get_peft_model(build(name, device).to(dtype), kind(task_type="CAUSAL_LM", **options)).train()
    kernary.patch(patched := copy.deepcopy(stock), **patch)
    return stock, patched


@pytest.mark.parametrize("name", ["Granite", "Llama", "Qwen3", "Phi3"])
@pytest.mark.parametrize("dropout", [0.0, 0.2])
def test_adapters_run_within_the_blocks(name, dropout, device, programs):
    stock, patched = adapted(name, device, lora_dropout=dropout)
    assert_same_step(stock, patched, batch(device))
    assert len(programs) == 4 * LAYERS
    assert "MmBackward0" not in nodes_of(patched(**batch(device)).loss)


def test_adapters_may_differ_from_layer_to_layer(device, programs):
    patterns = {"rank_pattern": {"v_proj": 3}, "alpha_pattern": {"up_proj": 40}, "use_rslora": True, "bias": "all"}
    models = adapted("Llama", device, target_modules=["q_proj", "v_proj", "up_proj"], **patterns)
    for model in models:
        model.gradient_checkpointing_enable({"use_reentrant": False})
        model.base_model.model.model.layers[0].self_attn.q_proj.lora_A["default"].weight.requires_grad_(False)
    assert_same_step(*models, batch(device))


def second_adapter(model, active):
    torch.manual_seed(5)
    model.add_adapter("other", peft.LoraConfig(r=16, target_modules=["q_proj", "down_proj"], init_lora_weights=False))
    model.base_model.set_adapter(active)


CHANGES = {
    "merged": lambda model: model.merge_adapter(),
    "merged and unmerged": lambda model: (model.merge_adapter(), model.unmerge_adapter()),
    "disabled": lambda model: model.base_model.disable_adapter_layers(),
    "disabled while merged": lambda model: (model.merge_adapter(), model.base_model.disable_adapter_layers()),
    "switched": lambda model: second_adapter(model, "other"),
    "two at once": lambda model: second_adapter(model, ["default", "other"]),
    "rescaled": lambda model: [each.scale_layer(0.5) for each in model.modules() if hasattr(each, "scale_layer")],
    "unloaded": lambda model: model.merge_and_unload(),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_of_adapters_between_steps_is_seen(change, device, programs):
    results, inputs = [], batch(device)
    for model in adapted("Granite", device):
        step(model, inputs)
        CHANGES[change](model)
        results.append(model(**inputs, skip_logits=False).logits if results else model(**inputs).logits)
    torch.testing.assert_close(*results, rtol=0, atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"lora_bias": True}, {"kind": peft.IA3Config, "init_ia3_weights": False}],
    ids=["dora", "bias", "ia3"],
)
def test_other_kinds_take_the_finer_path(options, device, programs):
    assert_same_step(*adapted("Llama", device, **options), batch(device))


def test_a_small_term_is_added_before_the_result_is_rounded(device, programs):
    (stock, patched), x = adapted("Llama", device, torch.bfloat16), torch.randn(4, 64, 32, device=device).bfloat16()
    exact, inputs = copy.deepcopy(stock).double(), batch(device, length=48)
    with torch.autocast(device.type, torch.bfloat16):
        found, usual = step(patched, inputs), step(stock, inputs)
        results = [{"y": model.base_model.model.model.layers[0].mlp(x)} for model in (patched, stock)]
    assert {each.dtype for each in found.values()} == {torch.float32}
    assert error_of(found, step(exact, inputs)) < 1.2 * error_of(usual, step(exact, inputs))
    right = {"y": exact.base_model.model.model.layers[0].mlp(x.double())}
    assert error_of(results[0], right) < error_of(results[1], right)
