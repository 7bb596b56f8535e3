"""How FP6 layers get into a model that `from_pretrained` is filling.

transformers renames, ties and merges tensors as it loads them, by rules of each architecture, so only it knows where a
weight goes. A linear layer that is to be in FP6 gets a placeholder of one element, and is replaced at the end.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from transformers.core_model_loading import ConversionOps

from kernary._quantize import replace_layers
from kernary._stacks import layer_at
from kernary._transformers import device_map
from kernary.nn._fp6 import Fp6Layer, ScaleRule


class Placeholder(torch.nn.Parameter):
    """accelerate moves the modules of a nested `device_map`, and a plain parameter's copy would have every element."""

    def __new__(cls, data: Tensor, requires_grad: bool = True) -> Self:
        return Tensor._make_subclass(cls, data.detach(), requires_grad)

    def to(self, *args: Any, **kwargs: Any) -> Self:
        return type(self)(self.detach()[0, 0].to(*args, **kwargs).expand(self.shape), self.requires_grad)


class Filling(ConversionOps):
    """One call's state, and the step that transformers takes with each tensor."""

    planned: set[str]
    """The parameters that will be in FP6, which is known before a device is chosen for any."""

    def __init__(self, model: Any) -> None:
        """`model` has no values yet, nor ties."""
        self._model = model
        self._shapes = {name: param.shape for name, param in model.named_parameters()}
        self._tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}

    def adapt(self, conversions: list[Any]) -> list[Any]:
        """The conversions to load by, given the model's."""
        return conversions

    @abstractmethod
    def finish(self) -> list[str]:
        """Puts the FP6 layers in, and returns their names."""

    def working_bytes(self) -> int:
        """What a device needs beyond its layers: one weight in floats, and its codes before they are packed."""
        weights = map(self._model.get_parameter, self.planned)
        return max((weight.numel() * (weight.element_size() + 1) for weight in weights), default=0)

    def _placeholder(self, target: str, like: Tensor) -> Tensor:
        return Placeholder(like.new_full((), torch.nan).expand(self._shapes[target]))

    def _require_shapes(self, source: object) -> None:
        """With a quantizer, transformers takes a tensor of any shape."""
        for name, param in self._model.named_parameters():
            if param.shape != (needed := self._shapes.get(name, param.shape)):
                raise ValueError(
                    f"{source}: `{name}` has shape {list(param.shape)}, but the model needs {list(needed)}, which "
                    "`ignore_mismatched_sizes` does not change for an FP6 model"
                )

    def _replace(
        self, names: Iterable[str], make: Callable[[str, Any], Fp6Layer], scale_rule: ScaleRule | None
    ) -> list[str]:
        """`make` gives the FP6 layer for a name and the layer that has it now."""
        layers = {}
        for name in names:
            replaced = layer_at(self._model, name)
            hook = device_map.take_hook(replaced)
            layers[name] = make(name, replaced)
            device_map.give_hook(layers[name], hook)
        return replace_layers(self._model, layers, scale_rule)
