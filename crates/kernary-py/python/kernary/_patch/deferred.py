"""Results that a block's code passes around before they are computed, and the call that computes them together."""

from typing import Any

import torch
from torch import Tensor

from kernary._block.graph import Heads, Kind, Layer, Leaf, Shape
from kernary._block.node import block_of


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Value:
    """A layer's result, or a tensor that went into one. An input is a value, a parameter or None."""

    __slots__ = ("dtype", "heads", "inputs", "is_read", "kind", "options", "shape", "tensor", "version")

    def __init__(self, shape: Shape, dtype: torch.dtype, kind: Kind, inputs: tuple[Any, ...], options: Any) -> None:
        self.shape, self.dtype, self.kind, self.inputs, self.options = shape, dtype, kind, inputs, options
        self.heads: Heads | None = None
        """How it was last seen, and then how its tensor lies."""
        self.tensor: Tensor | None = None
        self.is_read, self.version = False, 0

    def become(self, tensor: Tensor, heads: Heads | None) -> None:
        self.tensor, self.heads, self.version, self.inputs = tensor, heads, version_of(tensor), ()

    def seen_as(self, heads: Heads | None) -> Tensor:
        tensor, own = self.tensor, self.heads
        assert tensor is not None
        if heads == own:
            return tensor
        by_token = tensor.transpose(1, 2) if own and own.come_first else tensor
        if heads is None:
            return by_token.view(self.shape)
        by_token = by_token.view(Heads(heads.width, False).shape(self.shape))
        return by_token.transpose(1, 2) if heads.come_first else by_token


class Outline:
    """The graph behind some values."""

    def __init__(self) -> None:
        self.items: list[Leaf | Layer] = []
        self.leaves: list[Tensor] = []
        self.positions: dict[int, int] = {}
        self.values: dict[int, Value] = {}
        self.is_differentiated = torch.is_grad_enabled()

    def place(self, source: Any) -> int | None:
        if source is None:
            return None
        if (position := self.positions.get(id(source))) is not None:
            return position
        item: Leaf | Layer
        if type(source) is Value and source.tensor is None:
            item = Layer(source.shape, source.dtype, source.kind, tuple(map(self.place, source.inputs)), source.options)
            self.values[len(self.items)] = source
        else:
            leaf = source if type(source) is not Value else unchanged(source)
            item = Leaf(leaf.shape, leaf.dtype, leaf.is_contiguous(), self.is_differentiated and leaf.requires_grad)
            self.leaves.append(leaf)
        position = self.positions[id(source)] = len(self.items)
        self.items.append(item)
        return position


def unchanged(value: Value) -> Tensor:
    if value.tensor is not None and version_of(value.tensor) != value.version:
        raise RuntimeError('patch: a block wrote to a tensor that a fused op had yet to read; pass `disable="block"`')
    return value.seen_as(None)


def compute(demanded: list[Value], stream: Value | None, is_recomputing: bool) -> Tensor | None:
    """Gives them their tensors, and others that cost nothing more. It returns what is to stand for `stream` from now."""
    outline = Outline()
    outputs: Any = tuple((outline.place(each), each.heads) for each in demanded)
    carried = outline.positions.get(id(stream))
    if carried is not None and not getattr(outline.items[carried], "wants_gradient", False):
        carried = None
    block = block_of(tuple(outline.items), outputs, carried)
    tensors = block.run(outline.leaves, is_recomputing)
    for (position, heads), tensor in zip(block.graph.outputs.items(), tensors, strict=False):
        outline.values[position].become(tensor, heads)
    return None if carried is None else tensors[-1]
