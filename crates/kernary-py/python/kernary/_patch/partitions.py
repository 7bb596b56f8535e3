"""Libraries that give a module its weights for the length of a call: ZeRO-3, FSDP2 and accelerate's `device_map`."""

from functools import partial
from typing import Any

import torch
from torch import nn

ZERO_HOOKS = "deepspeed.runtime.zero.parameter_offload"
FSDP_HOOKS = "torch.distributed.fsdp."
PLACER, BENEATH_PLACER = "_hf_hook", "_old_forward"
"""The attributes that hold accelerate's hook, and the forward that it runs around."""


def is_partitioned(module_or_weight: object) -> bool:
    """By ZeRO-3."""
    return hasattr(module_or_weight, "ds_id")


def is_sharded_alone(module: nn.Module) -> bool:
    """By FSDP2, which then gathers its weights when it is called, and not with those of its parent."""
    return hasattr(type(module), "_get_fsdp_state")


def is_managed_by_fsdp(module: nn.Module) -> bool:
    return getattr(module, "_is_fsdp_managed_module", False)


def is_offloaded(module: nn.Module) -> bool:
    return PLACER in module.__dict__ and any(getattr(hook, "offload", False) for hook in placers(module))


def placers(module: nn.Module) -> Any:
    hook = module.__dict__[PLACER]
    return getattr(hook, "hooks", (hook,))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def only_places(module: nn.Module) -> bool:
    """Whether accelerate's hook is all that is around the forward, and only moves the inputs and its own weights."""
    forward = module.forward
    if not isinstance(forward, partial) or forward.func.__module__ != "accelerate.hooks":
        return False
    return all(
        (type(hook).__module__, type(hook).__name__) == ("accelerate.hooks", "AlignDevicesHook")
        and not hook.no_grad
        and not (hook.offload and hook.place_submodules and module._modules)
        for hook in placers(module)
    )


def only_gathers(module: nn.Module, by_fsdp: bool) -> bool:
    """Whether all hooks around the forward are ZeRO's, which read and change no value, or FSDP's, which may cast."""
    if is_partitioned(module):
        return bool(has_only_hooks_of(module, ZERO_HOOKS))
    return by_fsdp and is_sharded_alone(module) and has_only_hooks_of(module, FSDP_HOOKS)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def has_only_hooks_of(module: nn.Module, library: str) -> bool:
    hooks = (*module._forward_pre_hooks.values(), *module._forward_hooks.values())
    return all(source_of(hook).startswith(library) for hook in hooks)


def source_of(hook: Any) -> str:
    # One of DeepSpeed's decorators hides a function's module, and holds nothing but the function.
    if getattr(hook, "__module__", None) == "deepspeed.utils.nvtx":
        hook = hook.__closure__[0].cell_contents
    return getattr(hook, "__module__", None) or ""


def with_weights(module: nn.Module, function: Any, *tensors: Any, **options: Any) -> Any:
    """`function(*tensors, **options)`, for a fused op that reads the weights of `module` in place of calling it."""
    if module._forward_pre_hooks and (is_partitioned(module) or is_sharded_alone(module)):
        return between_hooks(module, function, *tensors, **options)
    if (hook := module.__dict__.get(PLACER)) is None:
        return function(*tensors, **options)
    tensors, options = hook.pre_forward(module, *tensors, **options)
    return hook.post_forward(module, function(*tensors, **options))


@torch.compiler.disable  # type: ignore[untyped-decorator]
def between_hooks(module: nn.Module, function: Any, *tensors: Any, **options: Any) -> Any:
    """The library sees the call of `module` that it would have seen, in both passes."""
    state = vars(module)
    forward = state.get("forward")
    state["forward"] = function
    try:
        return module(*tensors, **options)
    finally:
        if forward is None:
            del state["forward"]
        else:
            state["forward"] = forward
