"""`attn_implementation="kernary"`. It takes the masks of `sdpa`, and leaves to that what it cannot do."""

from functools import wraps
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from kernary import functional
from kernary._patch.guards import is_plain, refusal
from kernary._patch.masks import key_ranges, shared, with_versions

NAME = "kernary"
LIKE_SDPA = "kernary_without_extras"
"""It ignores a softcap and sinks, as `sdpa` does."""
WIDEST = 256
EXTRAS = ("softcap", "s_aux", "indices", "block_indices")
"""The options that only `NAME` reads."""


def shared_mask(**options: Any) -> Tensor | None:
    return shared(with_versions(sdpa_mask, **options))


def is_causal(module: nn.Module, queries: int, mask: Tensor | None, options: dict[str, Any]) -> bool:
    wanted = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    return bool(wanted and mask is None and queries > 1)


def obstacle(module: nn.Module, q: Any, k: Any, v: Any, mask: Tensor | None, options: dict[str, Any]) -> str | None:
    """It reads only the heads' shapes, dtypes and device."""
    if options.get("dropout") or options.get("position_bias") is not None:
        return "dropout or a bias of its scores"
    scale, own, others = options.get("scaling"), q.shape, k.shape
    if scale is not None and not (isinstance(scale, int | float) and 0 < scale < inf):
        return "a scale that is not a positive number"
    if len(own) != 4 or len(others) != 4 or others != v.shape or 0 in (*own, *others):
        return "values of another shape than its keys, or none"
    (batch, heads, queries, width), keys = own, others[2]
    if (batch, width) != (others[0], others[3]) or heads % others[1] or width > WIDEST:
        return f"heads wider than {WIDEST}, or keys that do not match its queries"
    # torch aligns its causal mask with the first key, and we with the last.
    if keys < queries and is_causal(module, queries, mask, options):
        return "fewer keys than causal queries"
    if mask is not None and not (
        mask.dtype == torch.bool
        and mask.dim() == 4
        and (mask.shape[1], mask.shape[3]) == (1, keys)
        and mask.shape[0] in (1, batch)
        and mask.shape[2] in (1, queries)
    ):
        return "a mask that is not of booleans, or differs by head"
    if torch.compiler.is_compiling():
        return None
    is_mixed = not q.dtype == k.dtype == v.dtype and not torch.is_autocast_enabled(q.device.type)
    return f"{q.dtype} on {q.device}" if is_mixed or refusal(q.device, q.dtype) else None


def attention_forward(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("indices", "block_indices")):
        raise ValueError('attention: the model chooses keys by index; use attn_implementation="sdpa"')
    softcap, sinks, ranges = options.get("softcap"), options.get("s_aux"), None
    is_seen = torch.compiler.is_compiling() or is_plain(q)
    reason = obstacle(module, q, k, v, attention_mask, options) if is_seen else f"queries of {type(q).__name__}"
    if reason is None and attention_mask is not None:
        ranges = key_ranges(attention_mask)
        reason = "a mask with gaps" if ranges is None else None
    if reason is not None:
        if softcap is not None or sinks is not None:
            raise ValueError(f'attention: the model has {reason}, and a softcap or sinks; use "eager" attention')
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    batch, _, queries, _ = q.shape
    causal = is_causal(module, queries, attention_mask, options)
    if causal and k.shape[2] > queries:
        # The prompt in a static cache.
        k, v = k[:, :, :queries], v[:, :, :queries]
    y = functional.attention(
        q,
        k,
        v,
        causal=causal,
        scale=options.get("scaling"),
        softcap=softcap,
        sinks=sinks,
        key_ranges=None if ranges is None else ranges.expand(batch, queries, 2),
    )
    return y.transpose(1, 2), None


def attention_like_sdpa(*args: Any, softcap: object = None, s_aux: object = None, **options: Any) -> Any:
    return attention_forward(*args, **options)


def refusing_own_attention(stock: Any) -> Any:
    """transformers takes any registered name for any model, whose own code would then misread the masks."""

    @wraps(stock)
    def choose(model: Any, *args: Any, **kwargs: Any) -> Any:
        chosen = stock(model, *args, **kwargs)
        takes_masks = model._supports_sdpa or model._supports_attention_backend
        if chosen == NAME and not (takes_masks and model._can_set_attn_implementation()):
            raise ValueError(f'attention: {type(model).__name__} has attention of its own, so it cannot take "{NAME}"')
        return chosen

    return choose


_models: Any = PreTrainedModel
_models.get_correct_attn_implementation = refusing_own_attention(_models.get_correct_attn_implementation)
for name, function in {NAME: attention_forward, LIKE_SDPA: attention_like_sdpa}.items():
    AttentionInterface.register(name, function)
    AttentionMaskInterface.register(name, shared_mask)
