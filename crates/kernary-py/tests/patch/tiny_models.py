"""Tiny random models, each beside a patched copy, and how the two are compared."""

import copy
from collections import Counter

import kernary
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

VOCABULARY = 131
LAYERS = 2

# Every option that a fusion reads is far from its neutral value.
OPTIONS = {
    "Granite": {"residual_multiplier": 0.22, "logits_scaling": 4.0, "embedding_multiplier": 3.0},
    "Llama": {"mlp_bias": True, "attention_bias": True},
    "Mistral": {"sliding_window": 5},
    "Qwen2": {},
    "Qwen3": {"head_dim": 16},
    "Gemma2": {"head_dim": 16, "final_logit_softcapping": 1.5, "sliding_window": 5},
    "Phi3": {"partial_rotary_factor": 0.5, "resid_pdrop": 0.1},
    "Olmo2": {},
}
OTHERS = {
    "Bert": {"hidden_dropout_prob": 0.1, "layer_norm_eps": 1e-2},
    "Mixtral": {"num_local_experts": 4},
}


def build(name, device, head="ForCausalLM", **options):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 4, "num_key_value_heads": 2}
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    rest = {"num_hidden_layers": LAYERS, "rms_norm_eps": 1e-2, "initializer_range": 0.15}
    config = getattr(transformers, f"{name}Config")(**sizes | tokens | rest | (OPTIONS | OTHERS)[name] | options)
    torch.manual_seed(0)
    model = getattr(transformers, name + head)(config)
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data.add_(0.2 * torch.randn_like(parameter))
    return model.to(device).train()


def pair(name, device, dtype=torch.float32, **options):
    stock = build(name, device, **options).to(dtype)
    patched = copy.deepcopy(stock)
    kernary.patch(patched)
    return stock, patched


def batch(device, length=12, seed=1):
    tokens = torch.randint(3, VOCABULARY, (2, length), generator=torch.Generator().manual_seed(seed))
    mask = torch.ones_like(tokens)
    mask[1, -3:] = 0
    labels = tokens.masked_fill(mask == 0, -100)
    return {"input_ids": tokens.to(device), "attention_mask": mask.to(device), "labels": labels.to(device)}


OBJECTIVES = {
    "loss": lambda output: output.loss,
    "logits": lambda output: output.logits.logsumexp(-1).square().mean(),
    "both": lambda output: output.loss + output.logits.square().mean(),
}


def step(model, inputs, loss_of=OBJECTIVES["loss"]):
    """The loss and every gradient, by name."""
    model.zero_grad()
    torch.manual_seed(2)
    loss = loss_of(model(**inputs))
    loss.backward()
    named = {name: each.grad for name, each in model.named_parameters() if each.grad is not None}
    return {"loss": loss.detach(), **named}


def assert_close(found, expected, share=1e-4):
    """Each tensor is within a share of its largest magnitude, or of a thousandth of any tensor's if that is more."""
    assert found.keys() == expected.keys()
    floor = 1e-3 * max(each.abs().max().item() for each in expected.values())
    for name, wanted in expected.items():
        limit = share * max(wanted.abs().max().item(), floor)
        torch.testing.assert_close(found[name], wanted, rtol=0, atol=limit, msg=f"{name}: {{}}".format)


def assert_same_step(stock, patched, inputs, **options):
    assert_close(step(patched, inputs, **options), step(stock, inputs, **options))


def nodes_of(loss):
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [each for each, _ in node.next_functions]
    return Counter(node.name() for node in seen)


class FormedLogits(TorchDispatchMode):
    """Sees whether any op gives a batch's logits in memory."""

    any = False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for each in tree_leaves(result):
            self.any |= type(each) is torch.Tensor and each.shape[2:] == (VOCABULARY,) and any(each.stride())
        return result


def reasons(report):
    return {(fusion.op, fusion.module): fusion.reason for fusion in report.left}
