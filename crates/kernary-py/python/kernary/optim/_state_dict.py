"""Fitting a saved state dict to an optimizer."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from kernary.optim._state import Group, State, fitted, rounding_seed

VERSION = 2
VERSION_KEY = "kernary_version"
"""Kept in each group, since tools that convert a state dict drop entries of its own."""

_WRAPPERS = {"module", "_orig_mod", "_fsdp_wrapped_module", "_checkpoint_wrapped_module"}
"""What DDP, `torch.compile`, FSDP and activation checkpointing add to a parameter's name."""


def exported(state: State) -> State:
    """With the count as a float on the host, as torch keeps it."""
    return state | {"step": torch.as_tensor(state["step"]).to("cpu", torch.float64)} if "step" in state else state


def all_keys(saved: dict[str, Any]) -> set[Any]:
    """Those in a state dict's `state` that stand for parameters. Any other is the user's own."""
    return {key for group in saved["param_groups"] for key in group["params"]}


def upgraded(op: str, saved: Group) -> Group:
    version = saved.get(VERSION_KEY, VERSION)
    if version not in range(1, VERSION + 1):
        raise ValueError(f"the state has version {version}, but this kernary reads up to {VERSION}")
    if version == 1 and op == "lamb" and not saved.get("master_weights"):
        # That was the default, under which bf16 stalls, so the optimizer's own choice stands.
        saved = {key: value for key, value in saved.items() if key != "master_weights"}
    return saved | {VERSION_KEY: VERSION}


def upgrade_pickled(op: str, optimizer: Optimizer) -> None:
    """For one that version 1 pickled whole, whose parameters also share their step counts."""
    for group in (optimizer.defaults, *optimizer.param_groups):
        settings = {"master_weights": None, "stochastic_rounding": False} | upgraded(op, group)
        group.update(settings)
        for param in group.get("params", ()):
            if state := optimizer.state.get(param):
                optimizer.state[param] = fitted(state, param, group, f"{op}: a parameter's state")


def with_rounding_of(own: Group, loaded: Group) -> Group:
    """`loaded`, but with the master weights or stochastic rounding of `own`, without which bf16 may stall."""
    is_stochastic = rounding_seed(loaded) is not None
    if own["master_weights"] is None or rounding_seed(own) is not None:
        # LAMB's default asks for either. A stochastic state brings its seed.
        is_kept = not is_stochastic
    else:
        is_kept = own["master_weights"]
    return loaded | {key: own[key] for key in ("master_weights", "stochastic_rounding") if is_kept}


def keys_of_params(own: Group, saved: Group) -> Sequence[Any]:
    """The key in the saved state of each of the group's parameters: by name if both sides have names."""
    keys: list[Any] = saved["params"]
    own_names, saved_names = (list(map(_unwrapped, group.get("param_names", ()))) for group in (own, saved))
    # torch.distributed.checkpoint has keys that are names, and has put them in order.
    if not own_names or not saved_names or own_names == saved_names or isinstance(keys[0], str):
        return keys
    way_out = "to load in order, delete `param_names` from the state's groups"
    by_name = dict(zip(saved_names, keys, strict=True))
    if len(by_name) < len(keys) or len(set(own_names)) < len(keys):
        raise ValueError(f"the state has other `param_names` than the optimizer, and some are there twice; {way_out}")
    if missing := [name for name in own_names if name not in by_name]:
        raise ValueError(f"the state has no parameter named {missing[0]!r} in the same group; {way_out}")
    return [by_name[name] for name in own_names]


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def keep_rate_tensors(rates: list[Any], optimizer: Optimizer) -> None:
    """Puts the loaded rates into the tensors that the groups had, which a schedule or a graph may hold too."""
    if isinstance(default := optimizer.defaults["lr"], Tensor):
        # It is one of those, but a group that is added later must not get a loaded rate.
        optimizer.defaults["lr"] = default.clone()
    taken: dict[int, float] = {}
    for rate, group in zip(rates, optimizer.param_groups, strict=True):
        if isinstance(rate, Tensor):
            value = float(group["lr"])
            # Groups share the default's tensor, which cannot hold two rates.
            is_free = taken.setdefault(id(rate), value) == value
            group["lr"] = (rate if is_free else rate.clone()).fill_(value)
