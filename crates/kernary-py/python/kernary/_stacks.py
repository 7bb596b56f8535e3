"""The 3-D parameters of transformers' experts, which quantizing treats as linear layers of the same names."""

import sys
from collections import Counter
from typing import Any

import torch

from kernary import functional
from kernary.nn._fp6 import Fp6Layer
from kernary.nn._fp6_experts import DenseStack, Form, Fp6Experts


def stacks_of(model: torch.nn.Module) -> dict[str, list[str]]:
    """The names of both stacks, for each module behind transformers' interface for experts."""
    if "transformers.integrations.moe" not in sys.modules:
        return {}
    from kernary._patch.experts import has_interface

    found = {}
    for name, module in model.named_modules():
        if has_interface(module):
            own = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
            if all(getattr(module._parameters.get(each), "ndim", 0) == 3 for each in own):
                found[name] = [f"{name}.{each}".lstrip(".") for each in own]
    return found


def _holder(model: torch.nn.Module, name: str) -> tuple[Any, str]:
    holder, _, own = name.rpartition(".")
    return model.get_submodule(holder), own


def is_stack(model: torch.nn.Module, name: str) -> bool:
    """`name` is that of a layer or of a stack in floats."""
    holder, own = _holder(model, name)
    return own in holder._parameters


def layer_at(model: torch.nn.Module, name: str) -> Any:
    return DenseStack(*_holder(model, name)) if is_stack(model, name) else model.get_submodule(name)


def weight_name(model: torch.nn.Module, name: str) -> str:
    return name if is_stack(model, name) else f"{name}.weight"


def _form(experts: Any) -> Form | str:
    """Or why the FP6 op might compute something else than the module."""
    from kernary._patch.experts import FusedExperts

    fused = FusedExperts(experts, frozenset())
    if fused.layer is None:
        return f"its gate is unknown: {fused.flaw}"
    names, given = fused.layer.weights, (functional.experts.__kwdefaults__ or {}) | fused.layer.options
    options = {name: value for name, value in given.items() if name != "transposed"}
    return Form(type(experts), tuple(experts._parameters), names[:2], names[2:], len(experts.down_proj), options)


def obstacle(experts: Any, uses: Counter[int]) -> str | None:
    """Why `experts` must stay in floats, apart from hooks."""
    from kernary._patch.guards import is_own_forward

    if "forward" in vars(experts) and not is_own_forward(experts, experts.forward):
        return "its forward was replaced, as by a `device_map` with several devices"
    if isinstance(form := _form(experts), str):
        return form
    stacks = [experts._parameters[name] for name in form.stacks]
    if any(uses[id(stack)] > 1 for stack in stacks):
        return "its weight is shared"
    return None if {*map(type, stacks)} == {torch.nn.Parameter} else "its weight is not a plain parameter"


def put(model: torch.nn.Module, layers: dict[str, Fp6Layer]) -> None:
    """Puts each in under its name. With a stack, `layers` has the other of its module."""
    for name, layer in layers.items():
        if not is_stack(model, name):
            model.set_submodule(name, layer)
            continue
        experts, own = _holder(model, name)
        if isinstance(form := _form(experts), str):
            raise ValueError(f"cannot put `{name}` in FP6: {form}")
        Fp6Experts.adopt(experts, form, [layers[name.removesuffix(own) + each] for each in form.stacks])
