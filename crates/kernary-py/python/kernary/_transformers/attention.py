"""`attn_implementation="kernary"`. It takes the masks of `sdpa`, and leaves to that what it cannot do."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import AttentionMaskInterface, sdpa_mask
from transformers.modeling_utils import AttentionInterface, PreTrainedModel

from kernary import functional
from kernary._patch.deferred import version_of
from kernary._patch.guards import is_served

NAME = "kernary"
LIKE_SDPA = "kernary_without_extras"
"""It ignores a softcap and sinks, as `sdpa` does."""
WIDEST = 256
_RANGES = "_kernary_key_ranges"
_is_trusted = ContextVar("is_trusted", default=False)


@contextmanager
def trusted_masks() -> Iterator[None]:
    """Within it, the device checks masks for gaps, so that the host need not wait."""
    token = _is_trusted.set(True)
    try:
        yield
    finally:
        _is_trusted.reset(token)


def runs_of(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The first true column of each row with the one after its last, and whether no row has a gap between them."""
    starts = torch.cat([mask[..., :1], mask[..., 1:] > mask[..., :-1]], -1).view(torch.uint8)
    first = starts.argmax(-1).int()
    return torch.stack([first, first + mask.sum(-1, dtype=torch.int32)], -1), starts.sum(-1).max() <= 1


def shared(mask: Tensor | None) -> Tensor | None:
    """Marks a mask that was made for one pass, so that its layers need not each read it."""
    if mask is not None and not torch.compiler.is_compiling():
        setattr(mask, _RANGES, (None, None))
    return mask


def shared_mask(**options: Any) -> Tensor | None:
    return shared(sdpa_mask(**options))


def key_ranges(mask: Tensor) -> Tensor | None:
    """None if some query's keys have a gap."""
    is_compiling = torch.compiler.is_compiling()
    is_shared = not is_compiling and hasattr(mask, _RANGES)
    version, ranges = getattr(mask, _RANGES) if is_shared else (None, None)
    if not is_shared or version != version_of(mask):
        ranges, is_gapless = runs_of(mask[:, 0])
        if is_compiling or _is_trusted.get() or (mask.is_cuda and torch.cuda.is_current_stream_capturing()):
            torch._assert_async(is_gapless, 'attention: the mask has a gap; use attn_implementation="sdpa"')
        elif not is_gapless:
            ranges = None
        if is_shared:
            setattr(mask, _RANGES, (version_of(mask), ranges))
    return ranges


def obstacle(q: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> str | None:
    if options.get("dropout") or options.get("position_bias") is not None:
        return "dropout or a bias of its scores"
    if q.shape[3] != v.shape[3] or q.shape[3] > WIDEST:
        return f"heads wider than {WIDEST}, or values of another width"
    if mask is not None and (mask.dtype != torch.bool or mask.dim() != 4 or mask.shape[1] != 1 or 0 in mask.shape):
        return "a mask that is not of booleans, or differs by head"
    return None if torch.compiler.is_compiling() or is_served(q) else f"{q.dtype} on {q.device}"


def attention_forward(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    if any(options.get(name) is not None for name in ("indices", "block_indices")):
        raise ValueError('attention: the model chooses keys by index; use attn_implementation="sdpa"')
    softcap, sinks, (batch, _, queries, _) = options.get("softcap"), options.get("s_aux"), q.shape
    ranges, reason = None, obstacle(q, v, attention_mask, options)
    if reason is None and attention_mask is not None:
        ranges = key_ranges(attention_mask)
        reason = "a mask with gaps" if ranges is None else None
    if reason is not None:
        if softcap is not None or sinks is not None:
            raise ValueError(f'attention: the model has {reason}, and a softcap or sinks; use "eager" attention')
        return sdpa_attention_forward(module, q, k, v, attention_mask, **options)
    is_causal = getattr(module, "is_causal", True) if options.get("is_causal") is None else options["is_causal"]
    is_causal = bool(is_causal and ranges is None and queries > 1)
    if is_causal and k.shape[2] > queries:
        # The prompt in a static cache.
        k, v = k[:, :, :queries], v[:, :, :queries]
    y = functional.attention(
        q,
        k,
        v,
        causal=is_causal,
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
