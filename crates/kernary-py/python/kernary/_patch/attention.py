"""A block's call of transformers' attention interface. In place of `sdpa` it runs ours, where that is tuned."""

from functools import cache
from math import inf
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from kernary._backend import DEVICES
from kernary._block.graph import Heads
from kernary._transformers import attention as ours

from . import masks
from .guards import Function, is_plain, origin
from .stretch import Deferred, Stretch, is_waiting

SDPA = torch._C._nn.scaled_dot_product_attention
BACKENDS = [getattr(torch._C, f"_get_{name}_sdp_enabled") for name in ("flash", "mem_efficient", "math", "cudnn")]
UNDERSTOOD = {"attention_mask", "dropout", "scaling", "is_causal"}


@cache
def device_refusal(device: torch.device, dtype: torch.dtype, width: int) -> str | None:
    """Why ours may be slower than torch's."""
    try:
        heads = torch.empty(1, 1, 128, width, dtype=dtype, device=device)
        answer = DEVICES[device].query("attention", q=heads, k=heads, v=heads)
    except (RuntimeError, ValueError) as error:
        return str(error)
    return None if answer["grade"] == "tuned" and device.type == "cuda" else f"it is not tuned for {device}"


def refusal(module: nn.Module, device: torch.device) -> str | None:
    """For the report, as far as it is known before a call."""
    chosen = getattr(getattr(module, "config", None), "_attn_implementation", "sdpa")
    if chosen == "sdpa":
        return device_refusal(device, torch.bfloat16, 64)
    return None if chosen == ours.NAME else f'the model has chosen "{chosen}"'


@cache
def other_options() -> frozenset[str]:
    """Any name that the installed `sdpa` may read, beyond those that we know."""
    code = sdpa_attention_forward.__code__
    return frozenset(each for each in (*code.co_varnames, *code.co_consts) if type(each) is str) - UNDERSTOOD


def may_replace_sdpa(stretch: Stretch, q: Any, mask: Any, options: dict[str, Any]) -> bool:
    """Not if the user has chosen among torch's kernels, or has put another in their place."""
    return (
        nn.functional.scaled_dot_product_attention is SDPA
        and origin(sdpa_attention_forward) == "transformers.integrations.sdpa_attention"
        and all(is_enabled() for is_enabled in BACKENDS)
        and all(options[name] is None or options[name] is False for name in other_options().intersection(options))
        and (mask is None or masks.can_be_judged(mask))
        and device_refusal(stretch.device, stretch.autocast or q.dtype, q.shape[-1]) is None
    )


def attend(stretch: Stretch, function: Function, module: Any, /, *args: Any, **options: Any) -> Any:
    """`function(module, q, k, v, mask, **options)`, as a layer of the stretch if its heads are not computed yet."""
    is_sdpa = function is sdpa_attention_forward
    is_known = is_sdpa or function is ours.attention_forward or function is ours.attention_like_sdpa
    if is_known and len(args) + ("attention_mask" in options) == 4:
        rest = dict(options)
        q, k, v, mask = args if len(args) == 4 else (*args, rest.pop("attention_mask"))
        mask = stretch.tensors(mask)
        is_served = (
            all(is_waiting(each) or is_plain(stretch.tensors(each)) for each in (q, k, v))
            and (not is_sdpa or may_replace_sdpa(stretch, q, mask, rest))
            and ours.obstacle(module, q, k, v, mask, rest) is None
        )
        if stretch.allows((attend, module), is_served):
            has_extras = function is ours.attention_forward and any(rest.get(name) is not None for name in ours.EXTRAS)
            if not has_extras and (y := deferred(stretch, module, (q, k, v), mask, rest)) is not None:
                return y, None
            if is_sdpa:
                return ours.attention_like_sdpa(module, *stretch.tensors((q, k, v)), mask, **rest)
    return function(module, *stretch.tensors(args), **options)


def deferred(stretch: Stretch, module: Any, heads: tuple[Any, ...], mask: Tensor | None, options: Any) -> Any:
    if not all(is_waiting(each) and each.heads and each.heads.come_first for each in heads):
        return None
    (batch, _, queries, width), dtype = heads[0].shape, stretch.autocast or heads[0].dtype
    ranges = None if mask is None else masks.key_ranges(mask)
    is_causal = ours.is_causal(module, queries, mask, options)
    if (mask is not None and ranges is None) or (is_causal and heads[1].shape[2] != queries):
        return None
    q, k, v = [stretch.cast(each.value, dtype) for each in heads]
    scale = options.get("scaling")
    settings = ("scale", inf if scale is None else scale), ("causal", is_causal)
    inputs = q, k, v, None if ranges is None else ranges.expand(batch, queries, 2)
    return Deferred(stretch, stretch.layer(q.shape, dtype, "attention", inputs, (width, settings)), by_token(width))


@cache
def by_token(width: int) -> Heads:
    return Heads(width, False)
