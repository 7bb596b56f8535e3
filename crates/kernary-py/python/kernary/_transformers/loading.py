"""FP6 weights on their way through `from_pretrained`.

transformers renames, ties and merges tensors as it loads them, by rules of each architecture, so only it knows where a
weight goes. One that reaches a linear layer unchanged leaves a placeholder of one element there, and the layer is
replaced at the end. Any other is widened.
"""

import copy
import re
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from kernary._checkpoint import Checkpoint
from kernary._quantize import count_uses, replace_layers
from kernary._transformers import Options
from kernary.nn._fp6 import ScaleRule

_READ_ELSEWHERE = "read_by_kernary"


class Loading(ConversionOps):
    """One call's state, and the step that transformers takes with each tensor that it has only renamed."""

    def __init__(self, model: Any, files: list[Path], ignore_activations: bool) -> None:
        """`model` has no values yet."""
        folder = files[0].parent
        self._checkpoint = Checkpoint(folder, ignore_activations)
        if others := set(files) - set(self._checkpoint.files):
            taken = self._checkpoint.files[0].name
            raise ValueError(f"{min(others)}: the FP6 weights of its folder are those of {taken}; move it to its own")
        self._model, self._uses = model, count_uses(model)
        self._shapes = {name: param.shape for name, param in model.named_parameters()}
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        self._sources = {entry.codes: name for name, entry in self._checkpoint.fp6.items()}
        self._holders: dict[str, str] = {}
        self._widened: list[str] = []
        self._missing: set[str] = set()
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _READ_ELSEWHERE}

    def adapt(self, conversions: list[Any]) -> list[Any]:
        """The model's conversions, made to see each FP6 weight as one tensor of floats."""
        plain, sources, widen = self._checkpoint.plain, self._sources, self._widen

        # These are classes of this call, since transformers makes a deep copy of a converter for each of its targets.
        class OneKeyForEachWeight(WeightRenaming):
            def rename_source_key(self, source_key: str) -> tuple[str, None]:
                return source_key if source_key in plain else sources.get(source_key, _READ_ELSEWHERE), None

        class Widening(WeightConverter):
            __slots__ = ()

            def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
                name = sources.get(source_key)
                read: Callable[[], Tensor] = future if name is None else lambda: widen(name, future())
                super().add_tensor(target_key, source_key, source_pattern, read)  # type: ignore[arg-type]

            def convert(self, *args: Any, **kwargs: Any) -> Any:
                self.quantization_operation = None
                return super().convert(*args, **kwargs)

        self._stock_conversions = conversions
        self._conversions = [OneKeyForEachWeight(_READ_ELSEWHERE, _READ_ELSEWHERE), *map(copy.copy, conversions)]
        for conversion in self._conversions:
            if isinstance(conversion, WeightConverter):
                conversion.__class__ = Widening
        return self._conversions

    def convert(self, input_dict: dict[str, Any], source_patterns: list[str], *_: Any, **rest: Any) -> dict[str, Any]:
        self._missing = rest["missing_keys"]
        name = self._sources.get(source_patterns[0])
        if name is None:
            return input_dict
        [(target, [stored])] = input_dict.items()
        if target in self._tied or self._checkpoint.misfit(name, self._model, target, self._uses):
            return {target: self._widen(name, stored)}
        self._holders[name] = target.removesuffix(".weight")
        return {target: stored.new_full((), torch.nan).expand(self._shapes[target])}

    def _widen(self, name: str, like: Tensor) -> Tensor:
        self._widened.append(name)
        weight = self._checkpoint.layer(name, like.device).dequantize().to(like.dtype)
        return weight.T.contiguous() if self._checkpoint.fp6[name].was_transposed else weight

    def finish(self, options: Options, scale_rule: ScaleRule | None) -> list[str]:
        """Puts the FP6 layers in, and returns their names."""
        model, folder = self._model, self._checkpoint.path
        # An adapter beside the weights is loaded next, by this same list.
        self._conversions[:] = self._stock_conversions
        model._weight_conversions = []
        # transformers would draw a missing tensor, and reports only an adapter's if it loads one.
        optional = model._keys_to_ignore_on_load_missing or ()
        missing = [name for name in self._missing if not any(re.search(pattern, name) for pattern in optional)]
        if options.is_strict and missing:
            raise ValueError(f"{folder}: has no `{min(missing)}`, which {type(model).__name__} needs")
        # With a quantizer, transformers takes a tensor of any shape.
        for name, param in model.named_parameters():
            if param.shape != (needed := self._shapes.get(name, param.shape)):
                raise ValueError(
                    f"{folder}: `{name}` has shape {list(param.shape)}, but the model needs {list(needed)}"
                )
        if self._widened:
            count, kind = len(self._widened), type(model).__name__
            warnings.warn(
                f"{folder}: {count} FP6 weights, such as `{min(self._widened)}`, are not those of plain linear layers "
                f"in {kind}, so they are held in {model.dtype}",
                stacklevel=2,
            )
        layers = {}
        for name, holder in self._holders.items():
            layer = model.get_submodule(holder)
            layers[holder] = self._checkpoint.layer(name, torch.device(options.device or layer.weight.device), layer)
        return replace_layers(model, layers, scale_rule)
