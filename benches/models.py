"""Patches a tiny random model of each causal type in transformers, and prints the table of docs/models.md.

    python benches/models.py [MODEL_TYPE ...]

A model is right if its loss and every gradient match the stock model's in f32, on the finer path and with its blocks as
programs. It is fully fused if torch formed no logits, and ran no op of a norm, an activation or RoPE on what needs a
gradient, outside a recurrent mixer.
"""

import copy
import re
import sys
import traceback
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from itertools import cycle, islice
from typing import Any
from unittest import mock

import kernary
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

VOCAB, ROWS, LENGTH, LAYERS, TOLERANCE, MOST_WEIGHTS = 211, 2, 20, 4, 1e-4, 30e6
# The first pattern that matches the name of a config's number gives its value.
SMALL = {
    r".*vocab_size.*": VOCAB,
    r"num_(hidden_|decoder_|encoder_)?layers|n_layers?|(en|de)coder_layers|num_blocks|depth": LAYERS,
    r"hidden_size|d_model|n_embd|emb(ed)?_dim|(.*_)?embedding_(size|dim)|word_embed_proj_dim|mamba_d_ssm": 64,
    r"lru_width|out_hidden_size|hidden_size_global|encoder_hash_byte_group_vocab": 64,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|d_inner|n_inner|dff|d_ff|dim_ff|feed_forward_size": 96,
    r"(num|encoder|decoder|num_encoder|num_decoder)_attention_heads|n_heads?|num_heads": 4,
    r"linear_num_value_heads|mamba_n_heads|mamba_num_heads|index_n_heads": 4,
    r"num_key_value_heads|linear_num_key_heads": 2,
    r"qk_(rope|nope)_head_dim|rotary_dim": 8,
    r".*head_dim|d_head|dim_head|d_kv|kv_channels|mamba_d_head|.*_lora_rank|hidden_size_per_layer_input": 16,
    r"mamba_d_state|(ssm_)?state_size|sliding_window|(mamba_)?chunk_size|index_topk": 16,
    r"num_experts|num_local_experts|n_routed_experts|moe_num_experts|zero_expert_num": 4,
    r"num_experts_per_tok(en)?|moe_topk|moe_k|o_groups": 2,
    r"n_groups?|topk_group|first_k_dense_replace|(mamba_)?expand": 1,
    r"(pad|bos|eos|decoder_start)_token_id": 0,
    r".*dropout.*|.*pdrop|.*layerdrop|.*jitter_noise|num_kv_shared_layers": 0,
    # Values at which a fusion that forgets them is wrong.
    r"final_logit_softcapping|logits_scaling|logits_soft_cap": 3.0,
    r"residual_multiplier|lm_head_multiplier|swiglu_limit": 0.7,
    r"initializer_range|init_std": 0.05,
}
# What the patterns cannot give.
SPECIAL: dict[str, dict[str, Any]] = {
    "deepseek_v4": {"num_key_value_heads": 1},
    "cohere_compass_text": {
        "rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
    },
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "qwen4_exp_text": {f"indexer_{name}": 4 for name in ("n_heads", "budget", "compress_ratio")}
    | {"indexer_kv_heads": 1, "indexer_head_dim": 16},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * LAYERS, "local_attn_chunk_length": 10},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"attention_hidden_size": 128},
    "zamba2": {"attention_hidden_size": 128, "mamba_headdim": 8, "hybrid_layer_ids": [1, 3]},
    "zaya": {"num_experts_per_tok": 1},
}
LATENT_ATTENTION = {"num_key_value_heads": 4, "head_dim": 8, "qk_head_dim": 16, "num_experts_per_tok": 2}
KINDS = {"rsqrt": "norm", "pow": "norm", "native_layer_norm": "norm", "silu": "activation", "gelu": "activation"}
MIXERS = re.compile("Mixer|Mamba|GatedDeltaNet")

Step = tuple[torch.Tensor, list[torch.Tensor]]
"""A loss, and its gradients."""


def shrunk(config: Any) -> dict[str, Any]:
    layers = getattr(config, "num_hidden_layers", None)

    def small(name: str, value: Any) -> Any:
        if isinstance(inner := vars(config).get(name), transformers.PreTrainedConfig):
            return shrunk(inner)
        if isinstance(value, list) and len(value) == layers:
            # One entry for each layer: keep every kind.
            return list(islice(cycle(each for at, each in enumerate(value) if each not in value[:at]), LAYERS))
        if type(value) in (int, float) or (value is None and name in ("head_dim", "num_key_value_heads")):
            found = next((each for pattern, each in SMALL.items() if re.fullmatch(pattern, name)), value)
            return float(found) if type(value) is float else found
        return value

    stated = config.to_dict().items()
    options = {name: small(name, value) for name, value in stated if name not in ("_name_or_path", "output_attentions")}
    if options.get("per_layer_config"):
        options["per_layer_config"] = {1: {"head_dim": 32}, 3: {"head_dim": 32}}
    if options.get("kv_lora_rank"):
        options |= {name: value for name, value in LATENT_ATTENTION.items() if name in options}
    if "is_decoder" in options:
        options["is_decoder"] = True
    return options | SPECIAL.get(config.model_type, {})


def build(model_type: str) -> Any:
    """Of a multimodal type, the model of its text alone, where transformers has one."""
    whole = transformers.AutoConfig.for_model(model_type)
    classes = transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    text = whole.get_text_config()
    model_class = classes.get(type(whole), None) or classes[type(text)]
    full = text if model_class.config_class is type(text) else whole
    config = type(full)(**shrunk(full))
    with torch.device("meta"):
        if (weights := model_class(copy.deepcopy(config)).num_parameters()) > MOST_WEIGHTS:
            raise MemoryError(f"{weights} weights remain")
    torch.manual_seed(0)
    model = model_class(config).float().train()
    for weight in model.parameters():
        # Norms start at 0 or 1 and biases at 0, which would hide mistakes.
        if weight.numel() and weight.min() == weight.max():
            weight.data.add_(torch.randn_like(weight), alpha=0.1)
    return model


def is_in_mixer() -> bool:
    """Looks at the stack, since a hook on a module would itself stand in the way of fusions."""
    return any(MIXERS.search(frame.f_code.co_qualname) for frame, _ in traceback.walk_stack(sys._getframe()))


class Watch(TorchDispatchMode):  # type: ignore[misc]
    """What is left to torch, and which of kernary's ops run."""

    def __init__(self) -> None:
        super().__init__()
        self.left: set[str] = set()
        self.fused: Counter[str] = Counter()
        # By address, whatever was computed from sines and cosines and needs no gradient. Holding it keeps the address.
        self.tables: dict[int, torch.Tensor] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        name, inputs, outputs = op.overloadpacket.__name__.rstrip("_"), tensors_in(args), tensors_in(result)
        reads_table = any(each.untyped_storage().data_ptr() in self.tables for each in inputs)
        if op.namespace == "kernary":
            self.fused[name] += 1
        elif name in ("mm", "addmm", "bmm") and outputs and outputs[0].shape[-1] == VOCAB:
            self.left.add("logits")
        elif not any(each.requires_grad for each in inputs):
            if reads_table or name in ("cos", "sin", "polar"):
                self.tables |= {each.untyped_storage().data_ptr(): each for each in outputs}
        elif (name in KINDS or (name in ("mul", "addcmul") and reads_table)) and not is_in_mixer():
            self.left.add(KINDS.get(name, "RoPE"))
        return result


def tensors_in(tree: Any) -> list[torch.Tensor]:
    return [each for each in tree_leaves(tree) if type(each) in (torch.Tensor, torch.nn.Parameter) and each.numel()]


@contextmanager
def as_on_a_gpu() -> Iterator[mock.Mock]:
    """Blocks run as programs, with our attention. This counts them."""
    from kernary._block.steps import Program

    with (
        mock.patch("kernary._patch.projections.product_refusal", return_value=None),
        mock.patch("kernary._patch.attention.device_refusal", return_value=None),
        mock.patch.object(Program, "run", autospec=True, side_effect=Program.run) as run,
    ):
        yield run


def step(model: Any, watch: AbstractContextManager[Any], **inputs: Any) -> Step:
    model.zero_grad()
    torch.manual_seed(1)
    tokens = torch.randint(1, VOCAB, (ROWS, LENGTH))
    with watch:
        loss = model(**{"input_ids": tokens, "labels": tokens, "use_cache": False, **inputs}).loss
    loss.backward()
    return loss.detach(), [torch.zeros_like(each) if each.grad is None else each.grad for each in model.parameters()]


def worst_error(found: Step, expected: Step) -> float:
    """A gradient that is zero but for rounding, as that of a key's bias, is measured against the largest."""
    floor = 1e-2 * max(each.norm() for each in expected[1])
    errors = [(a - b).norm() / max(b.norm(), floor) for a, b in zip(found[1], expected[1], strict=True)]
    return float(torch.stack([*errors, (found[0] / expected[0] - 1).abs()]).max())


@dataclass
class Verdict:
    result: str
    fused: Counter[str] = field(default_factory=Counter)
    left: set[str] = field(default_factory=set)
    report: object = None
    detail: str = ""


def compare(stock: Any, **inputs: Any) -> Verdict:
    model, stock_watch, watch = copy.deepcopy(stock), Watch(), Watch()
    try:
        expected = step(stock, stock_watch, **inputs)
        assert "logits" in stock_watch.left, "the watch does not see the stock model's logits"
        assert worst_error(expected, expected) == 0, "the stock model's gradients are not finite"
    except Exception as error:
        return Verdict("not built", detail=repr(error))
    try:
        report = kernary.patch(model)
        errors = [worst_error(step(model, watch, **inputs), expected)]
        with as_on_a_gpu() as programs:
            errors.append(worst_error(step(model, nullcontext(), **inputs), expected))
        worst = float(torch.tensor(errors).max())
    except Exception as error:
        return Verdict("wrong", detail=repr(error))
    result = "wrong" if not worst <= TOLERANCE else "partly fused" if watch.left else "fully fused"
    return Verdict(result, watch.fused, watch.left, report, f"{worst:.0e}, {programs.call_count} programs")


def judge(model_type: str) -> Verdict:
    try:
        stock = build(model_type)
    except Exception as error:
        return Verdict("not built", detail=repr(error))
    return compare(stock)


def main(types: list[str]) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    groups: dict[tuple[str, str, str], list[str]] = {}
    counts: Counter[str] = Counter()
    for model_type in types or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdict = judge(model_type)
        print(model_type, verdict.result, *verdict.left, " ".join(verdict.detail.split())[:150], file=sys.stderr)
        key = verdict.result, ", ".join(sorted(verdict.left)), ", ".join(sorted(verdict.fused))
        groups.setdefault(key, []).append(model_type)
        counts[verdict.result] += 1
    print(f"transformers {transformers.__version__}, torch {torch.__version__}:", dict(counts))
    print("\n| Result | Left to torch | Ops of kernary that ran | Model types |\n| --- | --- | --- | --- |")
    for key, names in sorted(groups.items(), key=lambda item: (item[0][0] == "not built", *item[0][:2], -len(item[1]))):
        print("|", " | ".join([*key, ", ".join(names)]), "|")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
