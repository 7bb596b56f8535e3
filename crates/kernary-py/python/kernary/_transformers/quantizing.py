"""Float weights on their way through `from_pretrained`, each quantized on its device before the next is read."""

from typing import Any

import torch
from torch import Tensor

from kernary._config import Fp6Config
from kernary._native import UnsupportedError
from kernary._quantize import chosen_layers, count_uses, quantized
from kernary._stacks import layer_at, weight_name
from kernary._transformers.placeholders import Filling
from kernary.nn._fp6 import Fp6Layer


class Quantizing(Filling):
    def __init__(self, model: Any, config: Fp6Config) -> None:
        super().__init__(model)
        self._config = config
        self._chosen = chosen_layers("from_pretrained", model, config.exclude)
        self.planned = {weight_name(model, name) for name in self._chosen} - self._tied
        self._layers: dict[str, Fp6Layer] = {}
        self._error: Exception | None = None

    def convert(self, input_dict: dict[str, Any], *_: Any, **__: Any) -> dict[str, Any]:
        tensors = {target: found[0] if isinstance(found, list) else found for target, found in input_dict.items()}
        return {target: self._take(target, tensor) for target, tensor in tensors.items()}

    def _take(self, target: str, weight: Tensor) -> Tensor:
        if target not in self.planned or weight.shape != self._shapes[target]:
            return weight
        if self._error is None:
            name = target.removesuffix(".weight")
            holder, _, own = target.rpartition(".")
            setattr(self._model.get_submodule(holder), own, torch.nn.Parameter(weight))
            try:
                self._layers[name] = self._quantized(name, layer_at(self._model, name))
            except (ValueError, UnsupportedError) as error:
                # transformers would log it, draw the weight anew and raise an error that names nothing.
                self._error = error
        return self._placeholder(target, weight)

    def _quantized(self, name: str, layer: Any) -> Fp6Layer:
        return quantized(name, layer, self._config.format, self._config.scales, self._config.scale_rule)

    def finish(self) -> list[str]:
        if self._error is not None:
            raise self._error
        self._require_shapes(self._model.name_or_path or "from_pretrained")
        uses = count_uses(self._model)
        weights = {name: self._model.get_parameter(weight_name(self._model, name)) for name in self._chosen}
        untied = [name for name, weight in weights.items() if uses[id(weight)] == 1]
        return self._replace(untied, self._layer, self._config.scale_rule)

    def _layer(self, name: str, replaced: Any) -> Fp6Layer:
        # Its weight was missing and has been drawn, or was to be tied and is not.
        if name not in self._layers:
            return self._quantized(name, replaced)
        # The bias may have been read after the weight.
        layer: Fp6Layer = self._layers.pop(name)._in_place_of(replaced).to(replaced.weight.device)
        return layer
