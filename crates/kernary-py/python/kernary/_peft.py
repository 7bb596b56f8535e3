"""Telling PEFT's adapters from their base. To PEFT, an FP6 layer is the layer that it replaced."""

import torch

from kernary._imports import after_import
from kernary._trainable import ALL_FROZEN
from kernary.nn._fp6 import Fp6Layer

_BASES = {"base_layer", "base_model", "model", "lora_model"}
"""The names under which PEFT's modules hold what they adapt."""


def is_of_peft(module: torch.nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def is_adapter(parent: torch.nn.Module, name: str) -> bool:
    """Whether the child `name` is PEFT's own, or a layer whose parameter PEFT swaps in every forward pass."""
    return is_of_peft(parent) and (name not in _BASES or "parameter_name" in vars(parent))


def merged_layer(modules: dict[str, torch.nn.Module]) -> str | None:
    """One whose adapter is in its base's weight. PEFT writes to that to disable or change the adapter."""
    return next((name for name, module in modules.items() if vars(module).get("merged_adapters")), None)


def _refuse_to_train_whole(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """PEFT would train the parameters of a copy, and an FP6 weight is none."""
    is_wrapped = name == "original_module" and type(parent).__name__ == "ModulesToSaveWrapper"
    if is_wrapped and child is not None and any(isinstance(layer, Fp6Layer) for layer in child.modules()):
        raise ValueError(
            f"`modules_to_save` has a module with an FP6 weight, which cannot be trained: {child}. "
            "Call `kernary.dequantize` on that module first, or exclude it from quantizing"
        )


def _freeze_base(parent: torch.nn.Module, name: str, child: torch.nn.Module | None) -> None:
    """PEFT freezes the parameters of a model that it wraps, and would have frozen these weights with them."""
    if name in ("model", "base_model") and child is not None and is_of_peft(parent) and not is_of_peft(child):
        for layer in child.modules():
            if isinstance(layer, Fp6Layer):
                layer._trained, layer._frozen_then = False, ALL_FROZEN


def _watch_wrapping() -> None:
    for hook in (_refuse_to_train_whole, _freeze_base):
        torch.nn.modules.module.register_module_module_registration_hook(hook)


after_import("peft.utils.other", _watch_wrapping)
