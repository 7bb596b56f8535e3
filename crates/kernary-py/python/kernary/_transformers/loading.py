"""FP6 weights on their way through `from_pretrained`.

One that reaches a linear layer unchanged, or is only stacked with other experts', stays in FP6. Any other is widened.
"""

import copy
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from kernary._checkpoint import Checkpoint
from kernary._quantize import count_uses
from kernary._stacks import stacks_of
from kernary._transformers import Options
from kernary._transformers.placeholders import Filling
from kernary._transformers.stored_stacks import Route, stored_stacks
from kernary.nn._fp6 import Fp6Layer, ScaleRule

_READ_ELSEWHERE = "read_by_kernary"
_STACK = "stack_of_kernary_"
"""With its number, a stack's key while the model's renamings apply, none of which knows it."""


class Loading(Filling):
    def __init__(self, model: Any, files: list[Path], options: Options, scale_rule: ScaleRule | None) -> None:
        super().__init__(model)
        self._options, self._scale_rule = options, scale_rule
        self._checkpoint = Checkpoint(files[0].parent, options.ignore_activations)
        if others := set(files) - set(self._checkpoint.files):
            taken = self._checkpoint.files[0].name
            raise ValueError(f"{min(others)}: the FP6 weights of its folder are those of {taken}; move it to its own")
        self._uses = count_uses(model)
        self._sources = {entry.codes: name for name, entry in self._checkpoint.fp6.items()}
        self._stored_names: dict[str, list[str]] = {}
        self._widened: list[str] = []
        self._missing: set[str] = set()
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), _READ_ELSEWHERE}

    def adapt(self, conversions: list[Any]) -> list[Any]:
        """The model's conversions, made to see each FP6 weight as one tensor of floats."""
        plain, sources, widen = self._checkpoint.plain, self._sources, self._widen
        routes = list(self._routes(conversions))
        self._stored_names = stored_stacks(self._model, self._checkpoint, routes, conversions, self._uses)
        stacks = list(self._stored_names)
        self._checkpoint.require_plain_inputs(part for parts in self._stored_names.values() for part in parts)
        # Only a stack's first part goes through transformers, to put a placeholder on the right device.
        keys = {part: _READ_ELSEWHERE for parts in self._stored_names.values() for part in parts}
        keys |= {self._stored_names[stack][0]: f"{_STACK}{number}" for number, stack in enumerate(stacks)}

        # These are classes of this call, since transformers makes a deep copy of a converter for each of its targets.
        class OneKeyForEachWeight(WeightRenaming):
            def rename_source_key(self, source_key: str) -> tuple[str, None]:
                name = source_key if source_key in plain else sources.get(source_key, _READ_ELSEWHERE)
                return keys.get(name, name), None

        class ToStack(WeightRenaming):
            def rename_source_key(self, source_key: str) -> tuple[str, None]:
                number = re.search(rf"{_STACK}(\d+)", source_key)
                return stacks[int(number[1])] if number else source_key, None

        class Widening(WeightConverter):
            __slots__ = ()

            def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
                renamed, pattern = super().rename_source_key(source_key)
                return (source_key, None) if source_key in stacks else (renamed, pattern)

            def add_tensor(self, target_key: str, source_key: str, source_pattern: str, future: Any) -> None:
                name = sources.get(source_key)
                read: Callable[[], Tensor] = future if name is None else lambda: widen(name, future())
                super().add_tensor(target_key, source_key, source_pattern, read)  # type: ignore[arg-type]

            def convert(self, *args: Any, **kwargs: Any) -> Any:
                self.quantization_operation = None
                return super().convert(*args, **kwargs)

        direct = (route for route in routes if route.pattern is None and route.name not in keys)
        self.planned = {target for name, target, _ in direct if self._stays(name, target)} | {*stacks}
        self._stock_conversions = conversions
        self._conversions = [OneKeyForEachWeight(_READ_ELSEWHERE, _READ_ELSEWHERE), *map(copy.copy, conversions)]
        self._conversions.append(ToStack(_STACK, _STACK))
        for conversion in self._conversions:
            if isinstance(conversion, WeightConverter):
                conversion.__class__ = Widening
        return self._conversions

    def _routes(self, conversions: list[Any]) -> Iterator[Route]:
        """Those of the FP6 weights that the model has a place for."""
        # Some renamings remember the names that they have seen.
        rules, prefix, state = copy.deepcopy(conversions), self._model.base_model_prefix, self._model.state_dict()
        renamings = [rule for rule in rules if isinstance(rule, WeightRenaming)]
        converters = [rule for rule in rules if isinstance(rule, WeightConverter)]
        state |= {f"{stack}.weight": state[stack] for pair in stacks_of(self._model).values() for stack in pair}
        for name in self._checkpoint.fp6:
            target, converted = rename_source_key(name, renamings, converters, prefix, state)
            if target not in state:
                target, converted = name, None
            if target in state:
                yield Route(name, target, converted)

    def _stays(self, name: str, target: str) -> bool:
        return target not in self._tied and not self._checkpoint.misfit(name, self._model, target, self._uses)

    def convert(self, input_dict: dict[str, Any], source_patterns: list[str], *_: Any, **rest: Any) -> dict[str, Any]:
        self._missing = rest["missing_keys"]
        name = self._sources.get(source_patterns[0])
        if name is None:
            return input_dict
        [(target, [stored])] = input_dict.items()
        if target not in self._stored_names:
            if not self._stays(name, target):
                return {target: self._widen(name, stored)}
            self._stored_names[target.removesuffix(".weight")] = [name]
        return {target: self._placeholder(target, stored)}

    def _widen(self, name: str, like: Tensor) -> Tensor:
        self._widened.append(name)
        weight = self._checkpoint.layer(name, like.device).dequantize().to(like.dtype)
        return weight.T.contiguous() if self._checkpoint.fp6[name].was_transposed else weight

    def finish(self) -> list[str]:
        model, folder = self._model, self._checkpoint.path
        # An adapter beside the weights is loaded next, by this same list.
        self._conversions[:] = self._stock_conversions
        model._weight_conversions = []
        # transformers would draw a missing tensor, and reports only an adapter's if it loads one.
        optional = model._keys_to_ignore_on_load_missing or ()
        missing = [name for name in self._missing if not any(re.search(pattern, name) for pattern in optional)]
        if self._options.is_strict and missing:
            raise ValueError(f"{folder}: has no `{min(missing)}`, which {type(model).__name__} needs")
        self._require_shapes(folder)
        self._checkpoint.require_plain_inputs(self._widened)
        if not (self._checkpoint.fp6 or self._options.is_strict):
            warnings.warn(
                f"{folder}: the config tells of FP6, but no weight is stored so; to quantize while loading, give "
                "`quantization_config` to `from_pretrained` itself",
                stacklevel=2,
            )
        if self._widened:
            count, kind = len(self._widened), type(model).__name__
            warnings.warn(
                f"{folder}: {count} FP6 weights, such as `{min(self._widened)}`, are not those of plain linear layers "
                f"in {kind}, so they are held in {model.dtype}",
                stacklevel=2,
            )
        return self._replace(self._stored_names, self._layer, self._scale_rule)

    def _layer(self, holder: str, replaced: Any) -> Fp6Layer:
        device = torch.device(self._options.device or replaced.weight.device)
        first, *below = self._stored_names[holder]
        return self._checkpoint.layer(first, device, replaced, *below)
