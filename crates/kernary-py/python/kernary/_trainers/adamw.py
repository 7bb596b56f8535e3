"""`FusedAdamW` in place of the AdamW that a trainer has made."""

import warnings
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from kernary._backend import refusal
from kernary.optim import FusedAdamW, _sharding
from kernary.optim._base import FusedOptimizer

SETTINGS = ("lr", "betas", "eps", "weight_decay", "amsgrad", "maximize", "differentiable")


def fused(optimizer: Optimizer, device: torch.device) -> Optimizer:
    """One that takes over its groups and state, or else `optimizer` itself.

    `device` is where it will step. Until a model is sharded, its parameters may lie elsewhere on each rank.
    """
    if isinstance(optimizer, FusedOptimizer):
        return optimizer
    try:
        require_served(optimizer, device)
        groups = [dict(group) for group in optimizer.param_groups]
        result = FusedAdamW(groups, **{name: optimizer.defaults[name] for name in SETTINGS})
    except (TypeError, ValueError) as error:
        warn_left(str(error))
        return optimizer
    # The first step fits each entry in turn. `load_state_dict` would hold all the moments twice.
    result.state.update(optimizer.state)
    result.register_state_dict_post_hook(partial(drop_settings, result.defaults.keys() - optimizer.defaults.keys()))
    return result


def drop_settings(names: set[str], _: Optimizer, saved: dict[str, Any]) -> None:
    """`torch.distributed.checkpoint` refuses a checkpoint that lacks any setting, as torch's lack kernary's own."""
    groups = saved["param_groups"]
    saved["param_groups"] = [{name: value for name, value in group.items() if name not in names} for group in groups]


def require_served(optimizer: Optimizer, device: torch.device) -> None:
    kind = type(optimizer)
    if kind is not torch.optim.AdamW:
        raise ValueError(f"it is a {kind.__module__}.{kind.__name__}, and only torch's AdamW has a fused equal")
    if optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks:
        raise ValueError("it has hooks")
    for group in optimizer.param_groups:
        for param in group["params"]:
            if (reason := refusal(device, param.dtype)) is not None:
                raise ValueError(reason)
            _sharding.of("adamw", param)


def warn_left(reason: str) -> None:
    warnings.warn(f"patch_trainer: the optimizer stays as it is: {reason}", stacklevel=2)
