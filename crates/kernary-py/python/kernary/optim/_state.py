"""What an optimizer keeps for a parameter, under the names that torch and DeepSpeed use."""

from typing import Any

import torch
from torch import Tensor

from kernary.optim import _sharding

Group = dict[str, Any]
State = dict[str, Any]

MOMENTS = {"m": "exp_avg", "v": "exp_avg_sq", "max_v": "max_exp_avg_sq"}
"""The ops' slots, and the keys that hold them."""


def rounding_seed(group: Group) -> int | None:
    option = group["stochastic_rounding"]
    return None if option is None or option is False else 0 if option is True else int(option)


def needs_master(dtype: torch.dtype, group: Group) -> bool:
    if dtype != torch.bfloat16:
        return dtype == torch.float16
    wanted = group["master_weights"]
    return rounding_seed(group) is None if wanted is None else bool(wanted)


def has_begun(state: State) -> bool:
    """Whether it holds more than entries of the user's own."""
    return any(key in state for key in ("step", *MOMENTS.values()))


def in_memory_order(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` with its dimensions in the order that makes `param` contiguous, as for one in channels-last."""
    if tensor.dim() != param.dim():
        return tensor
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True))


class Form:
    """The tensors that a group keeps for a parameter of one dtype."""

    def __init__(self, group: Group, param_dtype: torch.dtype) -> None:
        self.has_master, self.has_maximum = needs_master(param_dtype, group), bool(group.get("amsgrad"))
        self.dtype = torch.float32 if self.has_master else param_dtype
        self.keys = list(MOMENTS.values())[: 2 + self.has_maximum] + ["master"] * self.has_master

    def fresh(self, param: Tensor) -> State:
        state = {key: torch.zeros_like(param, dtype=self.dtype) for key in self.keys if key != "master"}
        master = {"master": param.detach().float()} if self.has_master else {}
        return {"step": count(param, 0, "")} | state | master

    def fits(self, state: State, param: Tensor) -> bool:
        """Whether the kernels take `state` as it is. Users move, cast and replace both it and the parameter."""
        step, device = state.get("step"), param.device
        if not isinstance(step, Tensor) or step.dtype != torch.int64 or step.device != device:
            return False
        for key in self.keys:
            value = state.get(key)
            if value is None or value.dtype != self.dtype or value.device != device or value.shape != param.shape:
                return False
            if value.stride() != param.stride() and not in_memory_order(value, param).is_contiguous():
                return False
        return ("master" in state, MOMENTS["max_v"] in state) == (self.has_master, self.has_maximum)

    def require_same_amsgrad(self, op: str, state: State) -> None:
        if (is_set := self.has_maximum) != (MOMENTS["max_v"] in state):
            raise ValueError(f"{op}: `amsgrad` is {is_set}, but must stay {not is_set}, as in the first step")

    def copy_of(self, given: State, param: Tensor, name: str) -> State:
        """`given` in this form. torch's own loader would round it to the parameter's dtype."""
        state = {key: value for key, value in given.items() if key not in ("master", MOMENTS["max_v"])}
        state["step"] = count(param, given.get("step"), name)
        for key in self.keys:
            value = given.get(key)
            if key == "master" and getattr(value, "shape", None) != param.shape:
                # A master holds only a few more bits of its parameter, which may since have been resized.
                value = param
            if not isinstance(value, Tensor) or value.shape != param.shape:
                found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
                raise ValueError(f"{name} has {found} for `{key}`, but needs shape {list(param.shape)}")
            state[key] = torch.empty_like(param, dtype=self.dtype).copy_(_sharding.placed_like(value.detach(), param))
        return state


def count(param: Tensor, steps: Any, name: str) -> Tensor:
    number = -1.0 if steps is None else float(steps)
    if not (number.is_integer() and 0 <= number < 2**63):
        raise ValueError(f"{name} has a `step` of {steps}, but needs a whole number from 0 on")
    return torch.full((), int(number), dtype=torch.int64, device=param.device)
