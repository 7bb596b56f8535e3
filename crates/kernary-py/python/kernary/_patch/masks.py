"""transformers' masks as the ranges of keys that our attention takes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .deferred import version_of

_NOTE = "_kernary_key_ranges"
_is_trusted = ContextVar("is_trusted", default=False)


@dataclass
class Note:
    """On a mask that was made for one pass, so that its layers need not each read it."""

    gapless_version: int | None
    """The version at which it is known to have no gap."""
    version: int | None = None
    ranges: Tensor | None = None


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
    # A sum would first widen the whole mask.
    codes, columns = mask.view(torch.uint8), mask.shape[-1]
    has_any, first = codes.max(-1, keepdim=True)
    end = (columns - codes.flip(-1).argmax(-1, keepdim=True)) * has_any
    places = torch.arange(columns, device=mask.device)
    return torch.cat([first, end], -1).int(), ((places >= first) & (places < end)).eq(mask).all()


def with_versions(create: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes a mask outside inference mode, whose tensors do not count their changes."""
    if torch.compiler.is_compiling() or not torch.is_inference_mode_enabled():
        return create(*args, **kwargs)
    with torch.inference_mode(False), torch.no_grad():
        return create(*args, **kwargs)


def shared(mask: Tensor | None, is_gapless: bool = False) -> Tensor | None:
    if mask is not None and not torch.compiler.is_compiling() and not mask.is_inference():
        setattr(mask, _NOTE, Note(version_of(mask) if is_gapless else None))
    return mask


def is_capturing(mask: Tensor) -> bool:
    return mask.is_cuda and torch.cuda.is_current_stream_capturing()


def can_be_judged(mask: Tensor) -> bool:
    """Whether `key_ranges` waits at most once in a pass, and never leaves a gap to an assertion."""
    note: Note | None = getattr(mask, _NOTE, None)
    return note is not None and (note.gapless_version == version_of(mask) or not is_capturing(mask))


def key_ranges(mask: Tensor) -> Tensor | None:
    """None if some query's keys have a gap."""
    is_compiling = torch.compiler.is_compiling()
    note: Note | None = None if is_compiling else getattr(mask, _NOTE, None)
    if note is not None and note.version == version_of(mask):
        return note.ranges
    ranges, is_gapless = runs_of(mask[:, 0])
    is_known = note is not None and note.gapless_version == version_of(mask)
    is_unread = is_compiling or is_known or _is_trusted.get() or is_capturing(mask)
    if is_unread:
        torch._assert_async(is_gapless, 'attention: the mask has a gap; use attn_implementation="sdpa"')
    found = ranges if is_unread or is_gapless else None
    if note is not None:
        note.version, note.ranges = version_of(mask), found
    return found
