"""Small models whose weights FP6 holds exactly, so that the float model is the reference."""

from functools import partial

import peft
import torch
import transformers
from transformers.pytorch_utils import Conv1D

SIZES = {"vocab_size": 128, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4}
TOKENS = torch.randint(3, 128, (4, 16), generator=torch.Generator().manual_seed(0))
BATCH = {"input_ids": TOKENS, "labels": TOKENS}
assert_close = partial(torch.testing.assert_close, rtol=1e-3, atol=1e-4)


def build(model_class, config):
    """Linear weights are whole numbers from -7 to 7 times a power of two."""
    torch.manual_seed(0)
    model = model_class(config).eval()
    with torch.no_grad():
        for layer in model.modules():
            if isinstance(layer, torch.nn.Linear | Conv1D):
                layer.weight.copy_(torch.randint(-7, 8, layer.weight.shape) / 64)
    return model


def llama(model_class=transformers.LlamaForCausalLM, **options):
    return build(model_class, transformers.LlamaConfig(**SIZES | options))


def gpt2():
    config = transformers.GPT2Config(vocab_size=128, n_embd=64, n_layer=2, n_head=4, bos_token_id=0, eos_token_id=0)
    return build(transformers.GPT2LMHeadModel, config)


def t5():
    sizes = {"vocab_size": 128, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2}
    config = transformers.T5Config(**sizes, decoder_start_token_id=0, dropout_rate=0.0)
    return build(transformers.T5ForConditionalGeneration, config)


def mixtral():
    config = transformers.MixtralConfig(**SIZES, num_key_value_heads=2, num_local_experts=2)
    return build(transformers.MixtralForCausalLM, config)


def granite_hybrid():
    mamba = {"mamba_n_heads": 4, "mamba_d_state": 8, "mamba_chunk_size": 8}
    config = transformers.GraniteMoeHybridConfig(
        **SIZES, **mamba, layer_types=["mamba", "attention"], num_local_experts=4, shared_intermediate_size=128
    )
    model = build(transformers.GraniteMoeHybridForCausalLM, config)
    for name, stack in model.named_parameters():
        if ".experts." in name:
            stack.data = torch.randint(-7, 8, stack.shape) / 64
    return model


def mamba():
    """It multiplies by the weight of `dt_proj` itself."""
    config = transformers.MambaConfig(vocab_size=128, hidden_size=32, state_size=4, num_hidden_layers=1)
    return build(transformers.MambaForCausalLM, config)


def with_lora(model, **options):
    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["q_proj", "v_proj", "down_proj"], **options))


def logits(model):
    device = model.device
    return model(TOKENS.to(device), labels=TOKENS.to(device), use_cache=False).logits.cpu()
