"""What an optimizer keeps for a parameter, under the names that torch and DeepSpeed use."""

from typing import Any

import torch
from torch import Tensor

from kernary import _native
from kernary.optim import _sharding

Group = dict[str, Any]
State = dict[str, Any]

MAXIMUM = "max_exp_avg_sq"
MOMENTS = ("exp_avg", "exp_avg_sq", MAXIMUM)


def rounding_seed(group: Group) -> int | None:
    option = group["stochastic_rounding"]
    return None if option is None or option is False else 0 if option is True else int(option) % 2**64


def is_pure_bf16(group: Group) -> bool:
    wanted = group["master_weights"]
    return rounding_seed(group) is not None if wanted is None else not wanted


def needs_master(dtype: torch.dtype, group: Group) -> bool:
    return _native.needs_master(dtype, is_pure_bf16(group))


def has_begun(state: State) -> bool:
    """Whether it holds more than entries of the user's own."""
    return any(key in state for key in ("step", *MOMENTS))


def fitted(given: State, param: Tensor, group: Group, name: str) -> State:
    """A copy of `given` as the kernels take it. torch's own loader would round it to the parameter's dtype."""
    has_master, moments = needs_master(param.dtype, group), MOMENTS[: 3 if group["amsgrad"] else 2]
    dtype = torch.float32 if has_master else param.dtype
    state = {key: value for key, value in given.items() if key not in ("master", MAXIMUM)}
    if has_begun(given):
        state["step"], values = _count(param, given.get("step"), name), {key: given.get(key) for key in moments}
    else:
        state |= {"step": _count(param, 0, name)} | {key: torch.zeros_like(param, dtype=dtype) for key in moments}
        values = {}
    if has_master:
        # A master holds only a few more bits of its parameter, which may since have been resized.
        values["master"] = given["master"] if getattr(given.get("master"), "shape", None) == param.shape else param
    for key, value in values.items():
        if not isinstance(value, Tensor) or value.shape != param.shape:
            found = f"shape {list(value.shape)}" if isinstance(value, Tensor) else "no tensor"
            raise ValueError(f"{name} has {found} for `{key}`, but needs shape {list(param.shape)}")
        state[key] = torch.empty_like(param, dtype=dtype).copy_(_sharding.placed_like(value.detach(), param))
    return state


def local(op: str, state: State, param: Tensor) -> State:
    """This rank's part of the state of a `DTensor`."""
    keys = [key for key in (*MOMENTS, "master") if _sharding.is_dtensor(state.get(key))]
    return state | {key: _sharding.matching_part(op, key, state[key], param) for key in keys}


def _count(param: Tensor, steps: Any, name: str) -> Tensor:
    number = -1.0 if steps is None else float(steps)
    if not (number.is_integer() and 0 <= number < 2**63):
        raise ValueError(f"{name} has a `step` of {steps}, but needs a whole number from 0 on")
    return torch.full((), int(number), dtype=torch.int64, device=param.device)
