"""The Rust example `generate`, beside transformers."""

import json
import os
import subprocess
from pathlib import Path

import kernary
import pytest
import safetensors.torch
import torch
import transformers

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
PROMPT = list(range(5, 200, 17))
OPTIONS = {
    "Llama": {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 16, "rope_theta": 500.0}},
    "Qwen2": {"tie_word_embeddings": True},
    "Qwen3": {"head_dim": 32},
    "Granite": {"residual_multiplier": 0.4, "embedding_multiplier": 3.0, "attention_multiplier": 0.1},
}


@pytest.fixture
def program():
    path = os.environ.get("KERNARY") or pytest.skip("KERNARY does not name the program")
    return Path(path).parent / "examples/generate"


@pytest.mark.parametrize("text", ['{"eos_token_id": 2,}', '{"eos_token_id": "</s>"}'])
def test_stop_tokens_that_cannot_be_read_are_an_error(text, program, tmp_path):
    config = transformers.LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").write_text(text)
    done = subprocess.run([program, tmp_path, "1", "--ids", "--device", "cpu"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (1, "")
    assert "generation_config.json" in done.stderr


def tiny(name):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"vocab_size": 208, "num_hidden_layers": 2, "initializer_range": 0.2, "eos_token_id": None}
    model = getattr(transformers, f"{name}ForCausalLM")(
        getattr(transformers, f"{name}Config")(**sizes | rest | OPTIONS[name])
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.eval()


def greedy(model):
    return model.generate(torch.tensor([PROMPT]), max_new_tokens=24, do_sample=False)[0].tolist()


def run(program, folder, device):
    options = ["--ids", "--tokens", "24", "--device", str(device)]
    return list(map(int, subprocess.check_output([program, folder, " ".join(map(str, PROMPT)), *options]).split()))


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("fp6", [None, {}, {"exclude": ["*.k_proj", "*.up_proj"]}])
def test_its_greedy_tokens_are_those_of_transformers(name, fp6, program, device, tmp_path):
    model = tiny(name)
    if fp6 is not None:
        kernary.quantize(model, **fp6)
    model.save_pretrained(tmp_path)
    expected = greedy(model)
    assert run(program, tmp_path, device) == expected
    assert len(set(expected[-24:])) > 5


def edit_json(path, **fields):
    edited = json.loads(path.read_text()) | fields
    path.write_text(json.dumps({name: value for name, value in edited.items() if value is not None}))


def store_head(folder, *, keeps_embedding):
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    tensors["lm_head.weight"] = 0.2 * torch.randn_like(tensors["model.embed_tokens.weight"])
    if not keeps_embedding:
        del tensors["model.embed_tokens.weight"]
    safetensors.torch.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


LINEAR_ROPE = {"rope_type": "linear", "factor": 4.0}
EDITS = {
    "a head apart": ("Qwen2", lambda folder: store_head(folder, keeps_embedding=True)),
    "a tied head alone": ("Qwen2", lambda folder: store_head(folder, keeps_embedding=False)),
    "rope_scaling": ("Llama", lambda folder: edit_json(folder / "config.json", rope_scaling=LINEAR_ROPE)),
    "defaults": (
        "Granite",
        lambda folder: edit_json(folder / "config.json", attention_multiplier=None, hidden_act=None),
    ),
    "a penalty": ("Qwen2", lambda folder: edit_json(folder / "generation_config.json", repetition_penalty=1.5)),
}


@pytest.mark.parametrize("edit", EDITS)
def test_it_reads_an_edited_folder_as_transformers_does(edit, program, device, tmp_path):
    name, apply = EDITS[edit]
    model = tiny(name)
    model.save_pretrained(tmp_path)
    apply(tmp_path)
    expected = greedy(transformers.AutoModelForCausalLM.from_pretrained(tmp_path))
    assert run(program, tmp_path, device) == expected != greedy(model)


@pytest.mark.parametrize(
    ("settings", "options", "cause"),
    [
        ({"no_repeat_ngram_size": 2}, [], "`no_repeat_ngram_size` to 2, but it must be 0"),
        ({"repetition_penalty": -1}, [], "`penalty` is -1"),
        ({}, ["--round-activations"], "needs weights in FP6"),
        ({}, ["--top-p", "0.5"], "--temperature"),
    ],
)
def test_a_setting_that_would_do_nothing_is_an_error(settings, options, cause, program, tmp_path):
    tiny("Llama").save_pretrained(tmp_path)
    edit_json(tmp_path / "generation_config.json", **settings)
    command = [program, tmp_path, "1", "--ids", "--device", "cpu", *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode > 0
    assert cause in done.stderr
