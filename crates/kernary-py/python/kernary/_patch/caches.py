"""A `Step` for each kind of cache that `generate` makes."""

from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from transformers.cache_utils import Cache, DynamicLayer, DynamicSlidingWindowLayer, StaticLayer

from kernary._backend import DEVICES

from .guards import are_alike, is_served
from .masks import runs_of, shared
from .replay import Step

LEAST_ROOM = 256
MOST_WINDOWS = 8
"""A layer with a window gets room for the whole sequence, so that may be only so many times as long."""


class Position:
    """Where every layer of a cache writes the step's token. It stays on the device."""

    def __init__(self, index: Tensor, batch: int) -> None:
        self.index, self.lengths = index, index.expand(batch).to(torch.int32, memory_format=torch.contiguous_format)
        self.unused_ranges = self.lengths.new_empty(batch, 1, 2)


class PlacedLayer(DynamicLayer):  # type: ignore[no-untyped-call]
    is_compileable = True
    keys: Tensor
    values: Tensor

    def __init__(self, keys: Tensor, values: Tensor, position: Position, is_sliding: bool = False) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.keys, self.values, self.position = keys, values, position
        self.is_initialized, self.is_sliding = True, is_sliding

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        keys, values, position = self.keys, self.values, self.position
        # Under autocast they may be narrower than the cache.
        k, v = key_states.to(keys.dtype), value_states.to(values.dtype)
        if not (is_served(k) and are_alike(k, v) and k.shape[0] == len(position.lengths)):
            return keys.index_copy_(2, position.index, k), values.index_copy_(2, position.index, v)
        # One launch for both, which has no queries to rotate.
        unused = {"q": k[:, :0], "q_out": k[:, :0], "key_ranges": position.unused_ranges}
        DEVICES[k.device].run("kv_append", k=k, v=v, lengths=position.lengths, k_cache=keys, v_cache=values, **unused)
        return keys, values

    def get_mask_sizes(self, _: int) -> tuple[int, int]:
        return self.keys.shape[2], 0

    def get_seq_length(self) -> Any:
        return self.position.index[0]


class RoomyLayer:
    """A copy of a dynamic layer, with room for `capacity` tokens."""

    def __init__(self, layer: Any, capacity: int) -> None:
        length = layer.get_seq_length()

        def roomy(held: Tensor) -> Tensor:
            return nn.functional.pad(held, (0, 0, length - held.shape[2], capacity - length)).contiguous()

        self.layer, self.keys, self.values = layer, roomy(layer.keys), roomy(layer.values)
        self.show(length)

    def show(self, length: int) -> None:
        """Gives the layer what its own `update` would have left."""
        first = 0
        if self.layer.is_sliding:
            first, self.layer.cumulative_length = max(length - self.layer.sliding_window + 1, 0), length
        self.layer.keys = self.shown = self.keys.narrow(2, first, length - first)
        self.layer.values = self.values.narrow(2, first, length - first)


class DynamicStep(Step):
    """The cache's tensors become views of buffers with room to grow, so any later step can take the stock path."""

    @classmethod
    def start(cls, model: Any, inputs: dict[str, Any]) -> Self | None:
        cache, mask = inputs["past_key_values"], inputs.get("attention_mask")
        length = cache.get_seq_length()

        def is_known(layer: Any) -> bool:
            if type(layer) is DynamicSlidingWindowLayer:
                return not layer.record_past and length <= MOST_WINDOWS * layer.sliding_window
            return type(layer) is DynamicLayer

        if not all(is_known(layer) and layer.get_seq_length() == length > 0 for layer in cache.layers):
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
        self.layers = [RoomyLayer(layer, capacity) for layer in self.cache.layers]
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
        position = Position(self.position, len(self.ids))
        layers = [PlacedLayer(each.keys, each.values, position, each.layer.is_sliding) for each in self.layers]
        logits = self.logits(Cache(layers=[*layers]), self.mask)
        self.position += 1
        return logits


class StaticStep(Step):
    """`generate` makes the masks for such a cache: one, or one for each kind of layer."""

    @classmethod
    def start(cls, model: Any, inputs: dict[str, Any]) -> Self | None:
        masks = [each for each in tree_leaves(inputs.get("attention_mask")) if each is not None]
        is_known = all(type(each) is StaticLayer and each.is_initialized for each in inputs["past_key_values"].layers)
        is_gapless = all(
            type(each) is Tensor and each.dim() == 4 and each.dtype == torch.bool and runs_of(each)[1] for each in masks
        )
        return cls(model, inputs) if is_known and is_gapless else None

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
        position = Position(lengths[0][None], len(self.ids))
        cache = Cache(layers=[PlacedLayer(each.keys, each.values, position) for each in self.cache.layers])
        logits = self.logits(cache, tree_map_only(Tensor, lambda mask: shared(mask.detach()), self.masks))
        torch._foreach_add_(lengths, 1)
        return logits
