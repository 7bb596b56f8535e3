"""When a fusion may run. Most of these are asked on every call, so they are cheap and torch.compile can trace them."""

from collections.abc import Callable
from types import CellType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from kernary import _backend

from .partitions import BENEATH_PLACER, PLACER, only_gathers, only_places

Function = Callable[..., Any]

RECORD = "_kernary_forward"
"""The attribute in which a patched module holds its `FusedForward`."""


def origin(function: object) -> str:
    """The Python module whose source holds a function. Unlike `__module__`, `functools.wraps` does not forge it."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def enclosed(function: object) -> list[Any]:
    """The values in a function's closure."""
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or () if cell != CellType()]


def has_hooks(module: nn.Module, but_fsdp: bool) -> bool:
    """Whether calling `module` would show its values to anything besides its forward."""
    return bool(
        ((module._forward_hooks or module._forward_pre_hooks) and not only_gathers(module, but_fsdp))
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_own_forward(module: nn.Module, forward: object) -> bool:
    """Whether it is the class's or the patch's. Removing an accelerate hook leaves the former as an attribute."""
    if not isinstance(forward, MethodType):
        return False
    fused = module.__dict__.get(RECORD)
    return (fused is not None and forward.__func__ is fused.entry) or forward.__func__ is type(module).forward


def bypass_obstacle(module: nn.Module, but_fsdp: bool = False) -> str | None:
    """Why a fused op may not stand in for a call of `module`, by way of `with_weights`."""
    state = module.__dict__
    is_replaced = "forward" in state and not is_own_forward(module, module.forward)
    if is_replaced and not (PLACER in state and only_places(module) and is_own_forward(module, state[BENEATH_PLACER])):
        return "it has a replaced forward"
    return "it has a hook" if has_hooks(module, but_fsdp) else None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    return _backend.refusal(device, dtype)


def is_transformed() -> bool:
    """Whether `torch.func` or forward-mode differentiation is at work, for which the ops have no rules."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0


def is_plain(tensor: Tensor) -> bool:
    """A subclass, such as a sharded or quantized tensor, gives its memory a meaning of its own."""
    return type(tensor) is Tensor or type(tensor) is nn.Parameter


def is_served(tensor: Tensor) -> bool:
    return is_plain(tensor) and refusal(tensor.device, tensor.dtype) is None


def are_alike(a: Tensor, b: Tensor) -> bool:
    """Whether `b` can meet a served `a` in an elementwise kernel, which neither promotes nor broadcasts."""
    return is_plain(b) and a.dtype == b.dtype and a.shape == b.shape and a.device == b.device
