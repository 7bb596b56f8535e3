"""FP6 and attention as methods of transformers.

This module imports none of transformers, and those within it do.
"""

import inspect
import sys
from functools import cache, partial, wraps
from importlib import import_module
from typing import Any, NamedTuple

import torch

from kernary._imports import after_import
from kernary.nn._fp6 import Fp6Layer, ScaleRule


class Options(NamedTuple):
    """What `kernary.from_pretrained` asks beyond transformers' own."""

    ignore_activations: bool = False
    device: str | None = None
    """Where the FP6 layers go, if not where transformers put their weights."""
    is_strict: bool = False


def _models(model: torch.nn.Module) -> list[Any]:
    """Every transformers model within `model`, since each can be saved."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    return [module for module in model.modules() if isinstance(module, base)]


def foreign_method(model: torch.nn.Module) -> str | None:
    """Another quantization method that a model has. A config names only one."""
    methods = (_method(holder) for holder in _models(model))
    return next((method for method in methods if method not in (None, "kernary")), None)


def _method(model: Any) -> str | None:
    quantizer = getattr(model, "hf_quantizer", None)
    return None if quantizer is None else str(quantizer.quantization_config.quant_method)


def mark(model: torch.nn.Module, scale_rule: ScaleRule | None) -> None:
    """Gives a quantizer to each model with FP6 layers, which `save_pretrained` asks for the tensors to write."""
    for holder in filter(_has_fp6, _models(model)):
        _mark_one(holder, scale_rule)


def _has_fp6(model: torch.nn.Module) -> bool:
    return any(isinstance(layer, Fp6Layer) for layer in model.modules())


def _mark_one(model: Any, scale_rule: ScaleRule | None) -> None:
    from kernary._transformers.quantizer import Fp6Config, Fp6Quantizer

    model.hf_quantizer = Fp6Quantizer(Fp6Config(), scale_rule=scale_rule)


def unmark(model: torch.nn.Module) -> None:
    for holder in _models(model):
        if _method(holder) == "kernary":
            holder.hf_quantizer.remove_quantization_config(holder)


def _is_supported() -> bool:
    """Earlier versions load by other hooks, and must still import."""
    return int(sys.modules["transformers"].__version__.partition(".")[0]) >= 5


def _register(name: str) -> None:
    if _is_supported():
        import_module(f"{__name__}.{name}")


@cache
def watch_saving() -> None:
    """Each FP6 layer calls this as it is made, so a program that has none keeps transformers' own method."""
    after_import("transformers.modeling_utils", _mark_before_saving)


def _mark_before_saving() -> None:
    """A part that is quantized cannot reach the model around it, whose files would then load as random weights."""
    if not _is_supported():
        return
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    stock = base.save_pretrained

    @wraps(stock)
    def save_pretrained(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_fp6(self) and (method := _method(self)) != "kernary":
            if method is None:
                _mark_one(self, None)
            elif not getattr(self, "_hf_peft_config_loaded", False):
                raise ValueError(
                    f"save_pretrained: the model has FP6 layers and is quantized by {method}, but a config names only "
                    "one method; call `kernary.dequantize` first"
                )
        return stock(self, *args, **kwargs)

    # `inspect.getfullargspec` does not follow `wraps`.
    vars(save_pretrained)["__signature__"] = inspect.signature(stock)
    base.save_pretrained = save_pretrained


def join() -> None:
    """Once all of kernary is imported, since with transformers already there this imports much of it."""
    after_import("transformers.quantizers.auto", partial(_register, "quantizer"))
    after_import("transformers.modeling_utils", partial(_register, "attention"))
