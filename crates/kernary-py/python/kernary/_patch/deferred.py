"""Results that a block's code passes around before they are computed, and the call that computes them together."""

from typing import Any

import torch
from torch import Tensor

from kernary._block.graph import Heads, Kind, Shape
from kernary._block.node import block_of


def version_of(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


class Value:
    """A layer's result, or a tensor that went into one. An input is a value, a parameter or None."""

    __slots__ = ("dtype", "heads", "inputs", "is_read", "kind", "options", "shape", "slices", "tensor", "version")

    def __init__(self, shape: Shape, dtype: torch.dtype, kind: Kind, inputs: tuple[Any, ...], options: Any) -> None:
        self.shape, self.dtype, self.kind, self.inputs, self.options = shape, dtype, kind, inputs, options
        self.heads: Heads | None = None
        """How it was last seen, and then how its tensor lies."""
        self.tensor: Tensor | None = None
        self.is_read, self.version = False, 0
        self.slices: tuple[Value, ...] = ()
        """Those that are computed. They share no memory with it, so it must not be read after a write to one."""

    def become(self, tensor: Tensor, heads: Heads | None) -> None:
        if self.kind == "columns":
            self.inputs[0].slices += (self,)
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
    """The graph behind some values, with plain tuples for its leaves and layers."""

    def __init__(self) -> None:
        self.items: list[tuple[Any, ...]] = []
        self.leaves: list[Tensor] = []
        self.positions: dict[Value, int] = {}
        self.values: dict[int, Value] = {}

    def place(self, value: Value) -> int:
        items, positions = self.items, self.positions
        if value in positions:
            return positions[value]
        for each in value.slices:
            require_unchanged(each)
        if value.tensor is not None:
            require_unchanged(value)
            positions[value] = self.leaf(value.seen_as(None))
        else:
            inputs = [
                None if each is None else self.place(each) if type(each) is Value else self.leaf(each)
                for each in value.inputs
            ]
            positions[value] = len(items)
            self.values[len(items)] = value
            items.append((value.shape, value.dtype, value.kind, tuple(inputs), value.options))
        return len(items) - 1

    def leaf(self, tensor: Tensor) -> int:
        self.leaves.append(tensor)
        self.items.append((tensor.shape, tensor.dtype, tensor.is_contiguous(), tensor.requires_grad))
        return len(self.items) - 1


def require_unchanged(value: Value) -> None:
    if value.tensor is not None and version_of(value.tensor) != value.version:
        raise RuntimeError('patch: a block wrote to a tensor that a fused op had yet to read; pass `disable="block"`')


def compute(demanded: list[Value], stream: Value | None, is_recomputing: bool) -> Tensor | None:
    """Gives them their tensors, and others that cost nothing more. It returns what now stands for `stream`."""
    outline = Outline()
    outputs = tuple([(outline.place(each), each.heads) for each in demanded])
    carried = None if stream is None else outline.positions.get(stream)
    block = block_of(tuple(outline.items), outputs, carried, torch.is_grad_enabled())
    tensors = block.run(outline.leaves, is_recomputing)
    for index, (position, heads) in enumerate(block.outputs):
        outline.values[position].become(tensors[index], heads)
    return tensors[-1] if block.carries else None
