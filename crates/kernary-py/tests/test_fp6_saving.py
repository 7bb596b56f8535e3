"""`save_pretrained`, `from_pretrained` and Trainer, through the quantization method that kernary registers."""

import inspect
import subprocess
import sys
from types import SimpleNamespace

import kernary
import pytest
import torch
import transformers
from fp6_models import TOKENS, assert_close, gpt2, llama, logits, mamba, mixtral, t5
from op_cases import assert_same
from safetensors.torch import load_file
from test_checkpoint import each_scheme, fp6_layers
from transformers import AutoModelForCausalLM


def assert_same_model(found, expected):
    assert fp6_layers(found) == fp6_layers(expected)
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=0, atol=0, check_device=False)


def assert_loads_back(model, folder):
    plainly, report = type(model).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values())
    for loaded in (plainly, kernary.from_pretrained(type(model), folder, device=model.device)):
        assert_same_model(loaded, model)
        assert_close(logits(loaded), logits(model.eval()))


@each_scheme
@pytest.mark.parametrize("make", [llama, gpt2, t5, mixtral, mamba])
def test_save_pretrained_round_trips(make, scales, device, tmp_path):
    model = make().to(device)
    kernary.quantize(model, scales=scales)
    model.save_pretrained(tmp_path, max_shard_size="40KB")
    assert_loads_back(model, tmp_path)


def test_layers_of_any_width_and_variant_round_trip(tmp_path):
    model = llama(intermediate_size=50)
    kernary.quantize(model.model.layers[0].self_attn, format="e3m2", scales="channel")
    model.save_pretrained(tmp_path / "part")
    assert_same_model(kernary.from_pretrained(AutoModelForCausalLM, tmp_path / "part"), model)
    kernary.quantize(model)
    model.save_pretrained(tmp_path / "all")
    assert_loads_back(model, tmp_path / "all")


@pytest.mark.parametrize("part", ["model", "model.layers", "model.layers.0.mlp"])
def test_a_model_round_trips_if_only_a_part_was_given_to_quantize(part, tmp_path):
    model = llama()
    kernary.quantize(model.get_submodule(part))
    model.save_pretrained(tmp_path)
    assert_loads_back(model, tmp_path)


def test_a_layer_that_was_put_in_by_hand_round_trips(tmp_path):
    model = llama()
    model.lm_head = kernary.nn.Fp6Linear.from_linear(model.lm_head)
    model.save_pretrained(tmp_path)
    assert_loads_back(model, tmp_path)


def test_the_state_dict_that_is_given_is_the_one_saved(tmp_path):
    model, other = quantized(), quantized()
    other.model.norm.weight.data += 1
    for state in (other.state_dict(), dict(other.named_parameters())):
        model.save_pretrained(tmp_path, state_dict=state)
        assert_loads_back(other, tmp_path)
    with pytest.raises(ValueError, match=r"q_proj\.format is \[1, 3, 2\]"):
        model.save_pretrained(tmp_path, state_dict=quantized(format="e3m2").state_dict())


def test_plain_from_pretrained_takes_its_options(device, tmp_path):
    kernary.quantize(model := gpt2().transformer)
    model.save_pretrained(tmp_path)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.bfloat16, device_map=device)
    assert {(param.dtype, param.device) for param in loaded.parameters()} == {(torch.bfloat16, device)}
    assert len(fp6_layers(loaded)) == 8 and logits(loaded).dtype == torch.bfloat16
    assert len(fp6_layers(transformers.AutoModelForSequenceClassification.from_pretrained(tmp_path))) == 8
    assert not fp6_layers(loaded.dequantize()) and not hasattr(loaded.config, "quantization_config")
    with pytest.raises(ValueError, match=r"has shape \[128, 64\], but the model needs \[99, 64\]"):
        AutoModelForCausalLM.from_pretrained(tmp_path, vocab_size=99)


def test_importing_kernary_first_registers_the_method_and_changes_no_other():
    check = """
import kernary, transformers.modeling_utils as modeling, transformers.quantizers.auto as auto
auto.AUTO_QUANTIZER_MAPPING["kernary"]
assert modeling.PreTrainedModel.save_pretrained.__code__.co_filename == modeling.__file__
"""
    subprocess.run([sys.executable, "-c", check], check=True)


def test_a_model_without_fp6_layers_is_saved_as_ever(tmp_path):
    quantized()
    ours = transformers.PreTrainedModel.save_pretrained
    stock = inspect.unwrap(ours)
    for read in (inspect.signature, inspect.getfullargspec, inspect.getdoc, inspect.getsource):
        assert read(ours) == read(stock)
    outcomes = []
    for save in (ours, stock):
        save(model := llama(), folder := tmp_path / str(len(outcomes)), variant="a")
        outcomes.append((vars(model).keys(), {path.name: path.read_bytes() for path in folder.iterdir()}))
    assert outcomes[0] == outcomes[1]


def test_fp6_layers_beside_another_method_are_not_saved(tmp_path):
    model = llama()
    model.hf_quantizer = SimpleNamespace(quantization_config=SimpleNamespace(quant_method="gptq"))
    kernary.quantize(model.model)
    with pytest.raises(ValueError, match=r"quantized by gptq.*kernary\.dequantize"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())


def trained(model, folder, resume=None):
    arguments = transformers.TrainingArguments(
        folder, max_steps=2, save_steps=1, learning_rate=0.01, use_cpu=True, report_to="none"
    )
    rows = [{"input_ids": row, "labels": row} for row in TOKENS]
    transformers.Trainer(model, arguments, train_dataset=rows).train(resume)
    return model


def quantized(**options):
    kernary.quantize(model := llama(), **options)
    return model


def test_trainer_saves_what_it_trained_and_resumes(tmp_path):
    model = trained(quantized(), tmp_path)
    assert not torch.equal(model.model.norm.weight, llama().model.norm.weight)
    assert_loads_back(model, tmp_path / "checkpoint-2")
    first = tmp_path / "checkpoint-1"
    for start in (quantized(), AutoModelForCausalLM.from_pretrained(first)):
        assert_same_model(trained(start, tmp_path / "again", first), model)
    with pytest.raises(RuntimeError, match=r"another FP6 weight.*from_pretrained"):
        trained(quantized(format="e3m2"), tmp_path / "again", first)


def test_a_resume_takes_shards_that_part_codes_from_scales(tmp_path):
    saved, model = quantized(), quantized()
    saved.model.norm.weight.data += 1
    saved.save_pretrained(tmp_path)
    for name, tensor in load_file(tmp_path / "model.safetensors").items():
        assert not model.load_state_dict({name: tensor}, strict=False).unexpected_keys
    assert_same([logits(model)], [logits(saved)])
