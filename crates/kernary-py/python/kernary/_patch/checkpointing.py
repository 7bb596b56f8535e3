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


def as_in_forward_pass(place: object, is_fused: bool) -> bool:
    """`is_fused`, except in a recomputation, which gets what `place` was given in the forward pass."""
    if torch.compiler.is_compiling():
        return is_fused
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(True)
    if hooks is None:
        return is_fused
    # The forward pass's hook holds the checkpoint's frame, and the recomputation's a weak reference to it.
    for held in enclosed(inspect.unwrap(hooks[0])):
        if isinstance(held, _CheckpointFrame):
            FUSED.setdefault(held, {})[place] = is_fused
        elif isinstance(held, weakref.ref) and isinstance(frame := held(), _CheckpointFrame):
            return FUSED.get(frame, {}).get(place, False)
    return is_fused
