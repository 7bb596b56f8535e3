"""When a fusion may run. Most of these are asked on every call, so they are cheap and torch.compile can trace them."""

from collections.abc import Callable, Container
from types import CellType, MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as every_module

from kernary import _backend

from .partitions import is_partitioned, only_gathers

Function = Callable[..., Any]


def origin(function: object) -> str:
    """The Python module whose source holds a function. Unlike `__module__`, `functools.wraps` does not forge it."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def enclosed(function: object) -> list[Any]:
    """The values in a function's closure."""
    return [cell.cell_contents for cell in getattr(function, "__closure__", None) or () if cell != CellType()]


def has_hooks(module: nn.Module) -> bool:
    """Whether calling `module` would show its values to anything besides its forward."""
    return bool(
        ((module._forward_hooks or module._forward_pre_hooks) and not (is_partitioned(module) and only_gathers(module)))
        or module._backward_hooks
        or module._backward_pre_hooks
        or every_module._global_forward_hooks
        or every_module._global_forward_pre_hooks
        or every_module._global_backward_hooks
        or every_module._global_backward_pre_hooks
    )


def is_method_of(method: object, function: Function) -> bool:
    return isinstance(method, MethodType) and method.__func__ is function


def has_class_forward(module: nn.Module) -> bool:
    """Whether the instance runs its class's forward. Removing an accelerate hook leaves that on it as an attribute."""
    return "forward" not in module.__dict__ or is_method_of(module.forward, type(module).forward)


def bypass_obstacle(module: nn.Module, known: Container[type[nn.Module]]) -> str | None:
    """Why a fused op may not stand in for a call of `module`, as a phrase that follows the module's name."""
    cls = type(module)
    if cls not in known:
        return f"is a {cls.__module__}.{cls.__name__}"
    if not has_class_forward(module):
        return "has a replaced forward"
    if has_hooks(module):
        return "has a hook"
    return None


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
