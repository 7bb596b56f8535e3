"""The Rust example `generate`, beside transformers."""

import os
import subprocess
from pathlib import Path

import kernary
import pytest
import torch
import transformers

LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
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


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("in_fp6", [False, True])
def test_its_greedy_tokens_are_those_of_transformers(name, in_fp6, program, device, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
    rest = {"vocab_size": 208, "num_hidden_layers": 2, "initializer_range": 0.2, "eos_token_id": None}
    model = getattr(transformers, f"{name}ForCausalLM")(
        getattr(transformers, f"{name}Config")(**sizes | rest | OPTIONS[name])
    )
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    if in_fp6:
        kernary.quantize(model)
    model.eval().save_pretrained(tmp_path)
    prompt = list(range(5, 200, 17))
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=24, do_sample=False)[0].tolist()
    options = ["--ids", "--tokens", "24", "--device", str(device)]
    found = subprocess.check_output([program, tmp_path, " ".join(map(str, prompt)), *options], text=True)
    assert list(map(int, found.split())) == expected
    assert len(set(expected[-24:])) > 5
