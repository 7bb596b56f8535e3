"""After `dequantize`, a weight trains as it would have had it never been quantized."""

import copy
import pickle

import kernary
import peft
import pytest
import torch
from fp6_models import gpt2, llama, with_lora
from test_checkpoint import fp6_layers


def trainable(model):
    return {name for name, param in model.named_parameters() if param.requires_grad}


def setting(requires_grad, *names):
    """Of these modules or parameters."""

    def step(model):
        for name in names or [""]:
            part = model.get_submodule(name.removesuffix(".weight"))
            (part.weight if name.endswith(".weight") else part).requires_grad_(requires_grad)
        return model

    return step


def quantize(model):
    kernary.quantize(model)
    return model


def with_prompt(model):
    return peft.get_peft_model(model, peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2))


def with_own_adapter(model):
    model.add_adapter(peft.LoraConfig(target_modules=["q_proj"]))
    return model


def norms_train(model):
    for name, param in model.named_parameters():
        param.requires_grad |= "norm" in name
    return model


UP = "model.layers.0.mlp.up_proj"
HISTORIES = {
    "nothing": [quantize],
    "frozen before": [setting(False), quantize],
    "partly frozen before": [setting(False, "model.layers.0", "model.layers.1.mlp"), quantize],
    "all but the projections frozen before": [setting(False), setting(True, UP), quantize],
    "frozen after": [quantize, setting(False)],
    "unfrozen after": [setting(False), quantize, setting(True)],
    "partly frozen, then unfrozen": [setting(False, "model.layers.0"), quantize, setting(True)],
    "a layer frozen after": [quantize, setting(False, UP)],
    "a weight frozen after": [quantize, setting(False, f"{UP}.weight")],
    "copied": [setting(False, UP), quantize, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))],
    "lora before": [with_lora, quantize],
    "lora after": [quantize, with_lora],
    "lora and norms": [quantize, with_lora, norms_train],
    "prompt": [quantize, with_prompt],
    "add_adapter": [quantize, with_own_adapter],
    "unloaded": [with_lora, quantize, lambda model: model.unload()],
    "unloaded and unfrozen": [quantize, with_lora, lambda model: model.unload(), setting(True)],
}


@pytest.mark.parametrize("history", HISTORIES)
def test_what_trains_is_as_in_a_model_that_was_never_quantized(history):
    model, reference = llama(), llama()
    for step in HISTORIES[history]:
        model, reference = step(model), reference if step is quantize else step(reference)
    assert len(kernary.dequantize(model)) == 14
    assert trainable(model) == trainable(reference)


def test_a_part_of_a_base_under_peft_stays_frozen():
    model = with_lora(quantize(llama()))
    before = trainable(model)
    assert kernary.dequantize(model.get_base_model().get_submodule(UP))
    assert trainable(model) == before


@pytest.mark.parametrize("make", [llama, gpt2])
def test_a_loaded_model_trains(make, tmp_path):
    quantize(reference := make()).save_pretrained(tmp_path)
    assert trainable(type(reference).from_pretrained(tmp_path).dequantize()) == trainable(make())


def test_what_cannot_be_told_is_refused_with_a_way_out():
    model = norms_train(quantize(llama()).requires_grad_(False))
    with pytest.raises(ValueError, match=r"requires_grad_\(True\)"):
        kernary.dequantize(model)
    assert len(fp6_layers(model)) == 14
    kernary.dequantize(model.requires_grad_(True))
    assert trainable(model) == trainable(llama())


def test_a_shallow_copy_is_dequantized_alone():
    layer, x = kernary.nn.Fp6Linear.from_linear(torch.nn.Linear(8, 4)), torch.ones(8)
    kernary.dequantize(twin := copy.copy(layer))
    torch.testing.assert_close(twin(x), layer(x))
