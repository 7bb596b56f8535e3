"""Loading checkpoints that are written here, from the layout in docs/formats.md."""

import copy
import itertools
import json
import sys

import kernary
import pytest
import torch
import transformers
from kernary.nn import Fp6Linear
from op_cases import assert_near, assert_same
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

SIZES = {"vocab_size": 50, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
MX = {"dtype": "fp6_e2m3", "qscheme": "per_group", "group_size": 32, "ch_axis": -1, "scale_format": "e8m0"}
SCHEMES = {
    "channel": {"quant_method": "kernary", "version": 1, "format": "e2m3", "scales": "channel"},
    "block": {"quant_method": "quark", "global_quant_config": {"weight": MX}},
}
each_scheme = pytest.mark.parametrize("scales", SCHEMES)


def store(tensors, path, scales, is_taken, transposed=False, scheme=None):
    """Saves the weights that `is_taken` in FP6, and returns `tensors` with the values that those have then."""
    stored, rounded = dict(tensors), dict(tensors)
    names = [name for name, tensor in tensors.items() if tensor.dim() == 2 and is_taken(name)]
    for name in names:
        linear = torch.nn.Linear(1, 1)
        linear.weight.data = tensors[name].T.contiguous() if transposed else tensors[name]
        layer = Fp6Linear.from_linear(linear, format="e2m3", scales=scales)
        words = (layer.codes().unflatten(1, (-1, 4)) * 64 ** torch.arange(4)).sum(-1, keepdim=True)
        stored[name] = (words >> torch.tensor([0, 8, 16]) & 255).flatten(1).to(torch.uint8)
        stored[f"{name}_scale"] = layer.scales
        rounded[name] = layer.dequantize().T.contiguous() if transposed else layer.dequantize()
    notes = {"quantization_config": scheme or SCHEMES[scales], "transposed_weights": names if transposed else []}
    save_file(stored, path, {key: json.dumps(value) for key, value in notes.items()})
    return rounded


def save_model(model, folder, scales, is_taken, **options):
    """Makes `folder` a checkpoint of `model`, and returns a dense model of the same values."""
    model.save_pretrained(folder)
    file = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
    model.save_pretrained(folder / "dense")
    save_file(store(tensors, file, scales, is_taken, **options), folder / "dense" / file.name)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = options.get("scheme") or SCHEMES[scales]
    (folder / "config.json").write_text(json.dumps(config))
    return AutoModelForCausalLM.from_pretrained(folder / "dense")


def llama():
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=True, mlp_bias=True))


def is_projection(name):
    return "_proj" in name


def fp6_layers(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, Fp6Linear)]


def assert_same_logits(model, dense):
    tokens = torch.randint(50, (2, 6))
    assert_near([model(tokens.to(model.device)).logits], [dense(tokens).logits])


@each_scheme
def test_a_folder_becomes_a_model_that_generates(scales, device, tmp_path):
    original = llama()
    original.generation_config.update(min_new_tokens=3, max_new_tokens=3)
    dense = save_model(original, tmp_path, scales, is_projection)
    model = kernary.from_pretrained(AutoModelForCausalLM, tmp_path, device=device)
    assert len(fp6_layers(model)) == 7 and model.lm_head.weight is model.model.embed_tokens.weight
    assert not any(layer.training for layer in model.modules())
    assert_same_logits(model, dense)
    tokens = torch.randint(50, (1, 4))
    assert model.generate(tokens.to(device)).tolist() == dense.generate(tokens).tolist()

    body = kernary.from_pretrained(transformers.LlamaModel, str(tmp_path), device=device, dtype=torch.bfloat16)
    assert len(fp6_layers(body)) == 7 and body(tokens.to(device)).last_hidden_state.dtype == torch.bfloat16


def test_gpt2s_transposed_weights_load_under_other_names(tmp_path):
    original = transformers.GPT2Model(transformers.GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2))
    dense = save_model(original, tmp_path, "channel", lambda name: ".c_" in name, transposed=True)
    model = kernary.from_pretrained(AutoModelForCausalLM, tmp_path)
    assert len(fp6_layers(model)) == 4
    assert_same_logits(model, dense)


def test_embeddings_and_experts_that_are_partly_in_fp6_are_widened_aloud(tmp_path):
    def is_taken(name):
        return ".gate." not in name and ".1.w3." not in name

    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    dense = save_model(transformers.MixtralForCausalLM(config), tmp_path, "block", is_taken)
    with pytest.warns(UserWarning, match="6 FP6 weights, such as `model.embed_tokens.weight`"):
        model = kernary.from_pretrained(AutoModelForCausalLM, tmp_path)
    assert len(fp6_layers(model)) == 5
    assert_same_logits(model, dense)


def test_t5_reads_its_weights_in_fp6(tmp_path):
    config = transformers.T5Config(vocab_size=50, d_model=32, d_ff=64, d_kv=16, num_heads=2, num_layers=1)
    dense = transformers.T5EncoderModel(config).eval()
    config.save_pretrained(tmp_path)
    tensors = {name: tensor for name, tensor in dense.state_dict().items() if "embed_tokens" not in name}
    rounded = store(tensors, tmp_path / "model.safetensors", "block", lambda name: "DenseReluDense" in name)
    dense.load_state_dict(rounded, strict=False)
    model = kernary.from_pretrained(transformers.T5EncoderModel, tmp_path)
    tokens = torch.randint(50, (2, 6))
    assert len(fp6_layers(model)) == 2
    assert_near([model(tokens).last_hidden_state], [dense(tokens).last_hidden_state])


def test_save_pretrained_works_however_the_layers_came(tmp_path):
    save_model(llama(), tmp_path, "block", is_projection)
    quantized, loaded = llama(), llama()
    kernary.quantize(quantized)
    kernary.load_checkpoint(loaded, tmp_path)
    for model in [quantized, copy.deepcopy(loaded).model, kernary.from_pretrained(AutoModelForCausalLM, tmp_path)]:
        model.save_pretrained(tmp_path / "saved")
        again = kernary.from_pretrained(type(model), tmp_path / "saved")
        torch.testing.assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


def test_quantized_activations_are_reported(tmp_path):
    scheme = {"quant_method": "quark", "global_quant_config": {"weight": MX, "input_tensors": MX}}
    dense = save_model(llama(), tmp_path, "block", is_projection, scheme=scheme)
    with pytest.raises(ValueError, match=r"quantized activations.*ignore_activations=True"):
        kernary.from_pretrained(AutoModelForCausalLM, tmp_path)
    assert_same_logits(kernary.from_pretrained(AutoModelForCausalLM, tmp_path, ignore_activations=True), dense)


def test_a_folder_that_lacks_something_is_refused(tmp_path):
    save_model(llama(), tmp_path, "channel", is_projection)
    file = tmp_path / "model.safetensors"
    with pytest.raises(ValueError, match=r"`dtype` is torch\.int8"):
        kernary.from_pretrained(AutoModelForCausalLM, tmp_path, dtype=torch.int8)
    with pytest.raises(TypeError, match="`model_class` is"):
        kernary.from_pretrained(tmp_path, AutoModelForCausalLM)
    with pytest.raises(ValueError, match="holds a llama model"):
        kernary.from_pretrained(transformers.GPT2Model, tmp_path)
    with pytest.raises(ValueError, match="use `load_checkpoint`"):
        kernary.from_pretrained(AutoModelForCausalLM, file)
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if "up_proj" not in name}, file)
    with pytest.raises(ValueError, match=r"has no `model\.layers\.0\.mlp\.up_proj"):
        kernary.from_pretrained(AutoModelForCausalLM, tmp_path)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(ValueError, match="truncated"):
        kernary.from_pretrained(AutoModelForCausalLM, tmp_path)


def network():
    return torch.nn.Sequential(torch.nn.Linear(32, 64), torch.nn.BatchNorm1d(64), torch.nn.Linear(64, 3)).eval()


@each_scheme
def test_a_file_loads_into_any_module(scales, device, tmp_path):
    dense, model, x = network(), network().to(device), torch.randn(5, 32)
    dense.load_state_dict(store(dense.state_dict(), tmp_path / "file", scales, lambda name: name == "0.weight"))
    assert kernary.load_checkpoint(model, tmp_path / "file") == fp6_layers(model) == ["0"]
    assert_near([model(x.to(device))], [dense(x)])


def test_a_state_dict_loads_into_a_model_whether_quantized_or_not(tmp_path):
    saved, quantized = network(), network()
    kernary.quantize(saved, format="e3m2")
    kernary.quantize(quantized, scales="channel")
    save_file(saved.state_dict(), tmp_path / "file")
    for model in (network(), quantized):
        assert kernary.load_checkpoint(model, tmp_path / "file") == ["0", "2"]
        assert_same(model.state_dict().values(), saved.state_dict().values())
    save_file(network().state_dict(), tmp_path / "file")
    with pytest.raises(ValueError, match="load before quantizing"):
        kernary.load_checkpoint(quantized, tmp_path / "file")


def test_loading_takes_steps_in_proportion_to_the_layers(tmp_path):
    def steps(count):
        model, events = torch.nn.Sequential(*(torch.nn.Linear(32, 1) for _ in range(count))), itertools.count()
        store(model.state_dict(), tmp_path / "file", "block", lambda _: True)
        sys.setprofile(lambda *_: next(events))
        try:
            kernary.load_checkpoint(model, tmp_path / "file")
        finally:
            sys.setprofile(None)
        return next(events)

    steps(1)
    assert steps(200) < 10.2 * steps(20)


def test_a_file_that_does_not_fit_changes_nothing(tmp_path):
    store(network().state_dict(), tmp_path / "file", "block", lambda _: True)
    hooked, narrow = network(), network()
    hooked[2].register_forward_hook(lambda *_: None)
    narrow[2] = torch.nn.Linear(64, 2)
    for message, model in {
        "`2.weight` is in FP6, so it must be": hooked,
        r"has shape \[3\], but the model needs \[2\]": narrow,
        "has `2.bias`, but the model does not": network()[:2],
        "has no `3.weight`": network().append(torch.nn.Linear(3, 3)),
    }.items():
        before = copy.deepcopy(model.state_dict())
        with pytest.raises(ValueError, match=message):
            kernary.load_checkpoint(model, tmp_path / "file")
        assert_same(model.state_dict().values(), before.values())
    with pytest.raises(ValueError, match="meta device"):
        kernary.load_checkpoint(network().to("meta"), tmp_path / "file")
