"""Sends a checkpoint's recomputation down the path that its forward pass took.

Without reentrance, torch matches the tensors that the two passes save by their order, and a fused op saves others than
transformers' code. What decides between them, such as a hook, may come or go in the meantime.
"""

import inspect
import weakref

import torch
from torch.utils.checkpoint import _CheckpointFrame

from .guards import enclosed

FUSED: weakref.WeakKeyDictionary[_CheckpointFrame, dict[object, bool]] = weakref.WeakKeyDictionary()


def checkpoint() -> tuple[_CheckpointFrame | None, bool]:
    """The one that this code runs within, and whether it is recomputing."""
    hooks = None if torch.compiler.is_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(True)
    # The forward pass's hook holds the checkpoint's frame, and the recomputation's a weak reference to it.
    for held in () if hooks is None else enclosed(inspect.unwrap(hooks[0])):
        if isinstance(held, _CheckpointFrame):
            return held, False
        if isinstance(held, weakref.ref) and isinstance(frame := held(), _CheckpointFrame):
            return frame, True
    return None, False


def as_in_forward_pass(
    place: object, is_fused: bool, within: tuple[_CheckpointFrame | None, bool] | None = None
) -> bool:
    """`is_fused`, except in a recomputation, which gets what `place` was given in the forward pass."""
    frame, is_recomputing = within or checkpoint()
    if frame is None:
        return is_fused
    if is_recomputing:
        return FUSED.get(frame, {}).get(place, False)
    FUSED.setdefault(frame, {})[place] = is_fused
    return is_fused
