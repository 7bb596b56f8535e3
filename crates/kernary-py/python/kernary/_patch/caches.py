"""A `Step` for each kind of cache that `generate` makes."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from kernary._transformers.attention import runs_of, shared

from .replay import Step

LEAST_ROOM = 256
MOST_WINDOWS = 8
"""A layer with a window gets room for the whole sequence, so that may be only so many times as long."""


class PlacedLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    """A layer of a cache that writes at a position on the device, which all layers share."""

    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, position: Tensor) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.position, self.is_initialized = keys, values, position, True

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        # Under autocast they may be narrower than the cache.
        keys = self.keys.index_copy_(2, self.position, key_states.to(self.keys.dtype))
        return keys, self.values.index_copy_(2, self.position, value_states.to(self.values.dtype))

    def get_mask_sizes(self, _: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.position[0]


class RoomyLayer(PlacedLayer):  # type: ignore[no-untyped-call]
    """A copy of a dynamic layer, with room for `capacity` tokens."""

    def __init__(self, layer: Any, capacity: int, position: Tensor) -> None:
        length = layer.get_seq_length()

        def roomy(held: Tensor) -> Tensor:
            return nn.functional.pad(held, (0, 0, length - held.shape[2], capacity - length)).contiguous()

        super().__init__(roomy(layer.keys), roomy(layer.values), position)
        self.layer, self.is_sliding = layer, layer.is_sliding
        self.show(length)

    def show(self, length: int) -> None:
        """Gives the layer what its own `update` would have left."""
        first = 0
        if self.is_sliding:
            first, self.layer.cumulative_length = max(length - self.layer.sliding_window + 1, 0), length
        self.layer.keys = self.shown = self.keys.narrow(2, first, length - first)
        self.layer.values = self.values.narrow(2, first, length - first)


class DynamicStep(Step):
    """The cache's tensors become views of buffers with room to grow, so any later step can take the stock path."""

    @classmethod
    def start(cls, model: Any, inputs: dict[str, Any]) -> Self | None:
        cache, mask = inputs["past_key_values"], inputs.get("attention_mask")
        length = cache.get_seq_length()

        def is_served(layer: Any) -> bool:
            if type(layer) is DynamicSlidingWindowLayer:
                return not layer.record_past and length <= MOST_WINDOWS * layer.sliding_window
            return type(layer) is DynamicLayer

        if not all(is_served(layer) and layer.get_seq_length() == length > 0 for layer in cache.layers):
            return None
        is_gapless = mask is None or (
            type(mask) is Tensor and mask.shape[1:] == (length + 1,) and runs_of(mask.bool())[1]
        )
        return cls(model, inputs) if is_gapless else None

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__(model, inputs)
        self.length: int = self.cache.get_seq_length()
        capacity = self.length + max(self.length // 4, LEAST_ROOM)
        self.position = self.ids.new_full((1,), self.length, dtype=torch.long)
        self.layers = [RoomyLayer(layer, capacity, self.position) for layer in self.cache.layers]
        self.mask = self.ids.new_zeros((len(self.ids), capacity), dtype=torch.bool)

    def continues(self, inputs: dict[str, Any]) -> bool:
        is_untouched = all(each.layer.keys is each.shown for each in self.layers)
        return super().continues(inputs) and is_untouched and self.length < self.mask.shape[1]

    def run(self, inputs: dict[str, Any]) -> Tensor:
        self.length += 1
        mask = inputs.get("attention_mask")
        self.mask[:, : self.length] = True if mask is None else mask
        logits = super().run(inputs)
        for layer in self.layers:
            layer.show(self.length)
        return logits

    def forward(self) -> Tensor:
        logits = self.logits(Cache(layers=[*self.layers]), self.mask)
        self.position += 1
        return logits


class StaticStep(Step):
    """`generate` makes the masks for such a cache: one, or one for each kind of layer."""

    @classmethod
    def start(cls, model: Any, inputs: dict[str, Any]) -> Self | None:
        masks = [each for each in tree_leaves(inputs.get("attention_mask")) if each is not None]
        is_served = all(type(each) is StaticLayer and each.is_initialized for each in inputs["past_key_values"].layers)
        is_gapless = all(
            type(each) is Tensor and each.dim() == 4 and each.dtype == torch.bool and runs_of(each)[1] for each in masks
        )
        return cls(model, inputs) if is_served and is_gapless else None

    def __init__(self, model: Any, inputs: dict[str, Any]) -> None:
        super().__init__(model, inputs)
        self.masks = tree_map_only(Tensor, Tensor.clone, inputs.get("attention_mask"))

    def run(self, inputs: dict[str, Any]) -> Tensor:
        for ours, given in zip(tree_leaves(self.masks), tree_leaves(inputs.get("attention_mask")), strict=True):
            if ours is not None:
                ours.copy_(given)
        return super().run(inputs)

    def forward(self) -> Tensor:
        lengths = [each.cumulative_length for each in self.cache.layers]
        cache = Cache(layers=[PlacedLayer(each.keys, each.values, lengths[0][None]) for each in self.cache.layers])
        logits = self.logits(cache, tree_map_only(Tensor, lambda mask: shared(mask.detach()), self.masks))
        torch._foreach_add_(lengths, 1)
        return logits
