"""PEFT's adapters on an FP6 base, added before quantizing or after."""

import kernary
import peft
import pytest
import torch
import transformers
from fp6_models import BATCH, assert_close, gpt2, llama, logits, with_lora
from test_checkpoint import fp6_layers

TARGETS = {"target_modules": ["q_proj", "down_proj"]}
ADAPTERS = {
    "lora": (llama, lambda: peft.LoraConfig(**TARGETS)),
    "lora-everywhere": (llama, lambda: peft.LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"])),
    "lora-head": (llama, lambda: peft.LoraConfig(target_modules=["lm_head"])),
    "dora": (llama, lambda: peft.LoraConfig(**TARGETS, use_dora=True)),
    "dora-gpt2": (gpt2, lambda: peft.LoraConfig(target_modules=["c_proj"], use_dora=True, fan_in_fan_out=True)),
    "ia3": (llama, lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"])),
    "loha": (llama, lambda: peft.LoHaConfig(**TARGETS)),
    "oft": (llama, lambda: peft.OFTConfig(**TARGETS, oft_block_size=8)),
    "p-tuning": (
        llama,
        lambda: peft.PromptEncoderConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, encoder_hidden_size=32),
    ),
}


def trainable(model):
    return {name: param for name, param in model.named_parameters() if param.requires_grad}


def loss_and_gradients(model):
    loss = model.eval()(**{name: tensor.to(model.device) for name, tensor in BATCH.items()}).loss
    loss.backward()
    return {"loss": loss} | {name: param.grad for name, param in trainable(model).items()}


@pytest.mark.parametrize("is_added_first", [True, False], ids=["before", "after"])
@pytest.mark.parametrize("kind", ADAPTERS)
def test_an_adapter_trains_as_on_the_float_base(kind, is_added_first, device):
    make, config = ADAPTERS[kind]
    model, reference = make().to(device), peft.get_peft_model(make().to(device), config())
    if is_added_first:
        kernary.quantize(model := peft.get_peft_model(model, config()))
    else:
        kernary.quantize(model)
        model = peft.get_peft_model(model, config())
    assert len(fp6_layers(model)) == len(kernary.quantize(make()))
    assert trainable(model).keys() == trainable(reference).keys()
    with torch.no_grad():
        for name, param in trainable(reference).items():
            trainable(model)[name].copy_(param.normal_(std=0.1))
    assert_close(loss_and_gradients(model), loss_and_gradients(reference))


@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_is_refused_until_the_base_is_dequantized(safe_merge, tmp_path):
    model = with_lora(llama(), init_lora_weights=False)
    kernary.quantize(model)
    expected = logits(model)
    with pytest.raises(RuntimeError, match=r"merge an adapter.*kernary\.dequantize"):
        model.merge_and_unload(safe_merge=safe_merge)
    assert_close(logits(model), expected)
    kernary.dequantize(model)
    model.merge_and_unload(safe_merge=safe_merge).save_pretrained(tmp_path)
    assert "quantization_config" not in (tmp_path / "config.json").read_text()
    assert_close(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), expected)


def test_a_merged_adapter_is_refused_until_it_is_unloaded():
    model = with_lora(llama(), init_lora_weights=False)
    model.merge_adapter()
    with pytest.raises(ValueError, match=r"merged adapter.*merge_and_unload"):
        kernary.quantize(model)
    assert not fp6_layers(model)
    assert len(kernary.quantize(model.merge_and_unload())) == 14


def test_an_adapter_is_saved_loaded_and_unloaded(tmp_path):
    model, base = llama(), llama()
    for each in (model, base):
        kernary.quantize(each)
    model = with_lora(model, init_lora_weights=False)
    model.save_pretrained(tmp_path)
    assert_close(logits(peft.PeftModel.from_pretrained(base, tmp_path)), logits(model))
    assert_close(logits(model.unload()), logits(llama()))


def test_what_would_change_the_base_is_refused():
    for options, error in [
        ({"modules_to_save": ["o_proj"]}, ValueError),
        ({"init_lora_weights": "pissa"}, RuntimeError),
    ]:
        kernary.quantize(model := llama())
        with pytest.raises(error, match=r"kernary\.dequantize"):
            with_lora(model, **options)
        assert_close(logits(model), logits(llama()))
