"""What an optimizer keeps for a parameter, under the names that torch and DeepSpeed use.

A kernel reads one step count for its whole list, so parameters that have taken the same steps share one tensor.
"""

from typing import Any

import torch
from torch import Tensor

from kernary.optim import _sharding

Group = dict[str, Any]
State = dict[str, Tensor]

VERSION = 1
VERSION_KEY = "kernary_version"
"""Kept in each group, since tools that convert a state dict drop entries of its own."""

MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq", "max_v": "max_exp_avg_sq"}
"""The ops' slots, and the keys that hold them."""


class Counts:
    """Hands out one tensor for each device and number of steps."""

    def __init__(self) -> None:
        self._tensors: dict[tuple[torch.device, int], Tensor] = {}

    def of(self, param: Tensor, steps: int) -> Tensor:
        if (param.device, steps) not in self._tensors:
            self._tensors[param.device, steps] = torch.full((), steps, dtype=torch.int64, device=param.device)
        return self._tensors[param.device, steps]


def needs_master(param: Tensor, group: Group) -> bool:
    return param.dtype == torch.float16 or (param.dtype == torch.bfloat16 and bool(group["master_weights"]))


def require_unchanged(op: str, param: Tensor, group: Group, state: State) -> None:
    """Refuses a change to an option that decided which tensors `fresh` made."""
    for option, is_set, key in (
        ("amsgrad", bool(group.get("amsgrad")), MOMENTS["max_v"]),
        ("master_weights", needs_master(param, group), "master"),
    ):
        if is_set != (key in state):
            raise ValueError(f"{op}: `{option}` is {is_set}, but must stay {not is_set}, as in the first step")


def fresh(param: Tensor, group: Group, step: Tensor) -> State:
    has_master = needs_master(param, group)
    weights = param.detach().float() if has_master else param
    keys = list(MOMENTS.values())[: 3 if group.get("amsgrad") else 2]
    state = {"step": step} | {key: torch.zeros_like(weights) for key in keys}
    return state | {"master": weights} if has_master else state


def exported(state: State) -> State:
    """With a count of its own, as a float on the host. torch would add to a shared one once for each parameter."""
    return state and state | {"step": state["step"].to("cpu", torch.float64)}


def restored(saved: dict[str, Any], param: Tensor, group: Group, counts: Counts, name: str) -> State:
    """A copy of `saved` on the parameter's device. torch's own loader would round it to the parameter's dtype."""
    steps = float(saved.get("step", -1))
    if not steps.is_integer() or steps < 0:
        raise ValueError(f"{name} has a `step` of {saved.get('step')}, but needs a whole number from 0 on")
    state = fresh(param, group, counts.of(param, int(steps)))
    for key in state.keys() - {"step"}:
        value = saved.get(key, param if key == "master" else None)
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
            raise ValueError(f"{name} has {found} for `{key}`, but needs shape {list(param.shape)}")
        state[key].copy_(_sharding.placed_like(value.detach(), param))
    return state


def follow_edits(param: Tensor, master: Tensor) -> None:
    """Takes over the elements of `param` that are no longer the rounded master weight."""
    param, master = _sharding.local(param), _sharding.local(master)
    torch.where(master.to(param.dtype) == param, master, param, out=master)
