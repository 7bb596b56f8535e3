"""DeepSpeed's ZeRO-3, which hooks every module to gather its weights for a call and release them afterwards."""

from typing import Any

import torch
from torch import nn

HOOKS = "deepspeed.runtime.zero.parameter_offload"


def is_partitioned(module_or_weight: object) -> bool:
    return hasattr(module_or_weight, "ds_id")


@torch.compiler.disable  # type: ignore[untyped-decorator]
def only_gathers(module: nn.Module) -> bool:
    """Whether all hooks around the forward are ZeRO's, which read and change no value."""
    return all(map(is_gathering, (*module._forward_pre_hooks.values(), *module._forward_hooks.values())))


def is_gathering(hook: Any) -> bool:
    # One of DeepSpeed's decorators hides a function's module, and holds nothing but the function.
    if getattr(hook, "__module__", None) == "deepspeed.utils.nvtx":
        hook = hook.__closure__[0].cell_contents
    return getattr(hook, "__module__", None) == HOOKS


def with_weights(module: nn.Module, function: Any, *tensors: torch.Tensor) -> Any:
    """`function(*tensors)`, for a fused op that reads the weights of `module` in place of calling it."""
    return between_hooks(module, function, *tensors) if is_partitioned(module) else function(*tensors)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def between_hooks(module: nn.Module, function: Any, *tensors: torch.Tensor) -> Any:
    """ZeRO sees the call of `module` that it would have seen, in both passes."""
    state = vars(module)
    forward = state.get("forward")
    state["forward"] = function
    try:
        return module(*tensors)
    finally:
        if forward is None:
            del state["forward"]
        else:
            state["forward"] = forward
