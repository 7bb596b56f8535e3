"""Switches one transformers model to the fused ops, and back."""

import sys
from collections.abc import Iterable
from typing import Any, Literal

from torch import nn

from kernary._imports import after_import

from .marks import mark
from .report import FUSIONS, Fusion, PatchReport

__all__ = ["Fusion", "PatchReport", "patch", "unpatch"]


def patch(
    model: nn.Module, *, disable: str | Iterable[str] | None = None, precision: Literal["fp8"] | None = None
) -> PatchReport:
    """Makes `model` use the fused norms, residual adds, activations, RoPE, experts and loss.

    `model` is any transformers model, or a wrapper of one such as a `PeftModel`. Its parts are recognized by what they
    compute. Only this instance changes, and its classes, parameters and checkpoints do not. What is not recognized is
    left, as is a fusion that would bypass a hook or an adapter, or one on a device that is not served. The report says
    which and why. Patching again reviews every fusion, and keeps `disable` and `precision` unless they are given.

    On an NVIDIA GPU, a block runs as one call and one autograd node, LoRA adapters included, or as two around an
    attention that is not kernary's. On Hopper, kernary's takes the place of `sdpa`. With `precision="fp8"`, the blocks'
    products take FP8 factors in both passes. Parameters and gradients keep their dtypes. On a GPU, `generate` replays
    one graph for each token after the prompt.

    `disable` names fusions to leave out: `block`, `attention`, `rms_norm`, `layer_norm`, `gated_rms_norm`,
    `add_rms_norm`, `add_layer_norm`, `gated_activation`, `activation`, `rope`, `experts`, `linear_cross_entropy`,
    `cross_entropy` or `decode`.

    Raises:
        TypeError: `model` holds no transformers model.
        ValueError: `disable` or `precision` holds another name, or no layer can multiply in FP8.
        UnsupportedError: FP8 is asked of a card that has no FP8 products.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1))
    >>> report = kernary.patch(model)
    >>> "linear_cross_entropy" in [fusion.op for fusion in report.replaced]
    True
    >>> kernary.unpatch(model)
    """
    require_module("patch", model)
    disabled = None if disable is None else frozenset([disable] if isinstance(disable, str) else disable)
    if unknown := [name for name in disabled or () if name not in FUSIONS]:
        raise ValueError(f"patch: `disable` holds {unknown[0]!r}, but needs names among {', '.join(FUSIONS)}")
    if precision not in (None, "fp8"):
        raise ValueError(f'patch: `precision` is {precision!r}, but must be "fp8" or None')
    # transformers is optional, and both it and torch's compiler are slow to import.
    from .model import patch_model

    return patch_model(model, disabled, precision == "fp8")


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, as in its example. It does nothing to a model that is not patched."""
    require_module("unpatch", model)
    from .model import OPTIONS, remove

    mark(model, False)
    for module in model.modules():
        remove(module)
        vars(module).pop(OPTIONS, None)


def require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: `model` is a {type(model).__name__}, but needs to be a torch.nn.Module")


def experts_forward(*args: Any) -> Any:
    from . import experts

    return experts.experts_forward(*args)


EXPERTS = "transformers.integrations.moe"
after_import(EXPERTS, lambda: sys.modules[EXPERTS].ALL_EXPERTS_FUNCTIONS.register("kernary", experts_forward))
