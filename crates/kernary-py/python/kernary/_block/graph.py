"""Layers over matrices, and which of their results the backward pass needs.

A tensor `[.., n]` counts as a matrix with a row for each token. A value is named by its position in the graph.
"""

from collections import defaultdict
from typing import Any, Literal, NamedTuple

import torch

Kind = Literal["product", "norm", "gate", "rope", "attention", "sum", "cast", "columns"]
Shape = tuple[int, ...]
Settings = tuple[tuple[str, Any], ...]
"""Slots of an op."""
Codes = int | tuple[int, ...]
"""Those of a value, or of the weights of some products."""
# One pass over what is kept anyway makes these again, which costs less than holding them.
REMADE = ("norm", "gate", "columns", "cast")


class Leaf(NamedTuple):
    shape: Shape
    dtype: torch.dtype
    is_contiguous: bool
    wants_gradient: bool


class Layer(NamedTuple):
    """The inputs that a kind does not use are None.

    product: x, weight, bias, and a LoRA adapter's A, B and dropout mask, with `Product`.
    norm:    x, weight and bias, with `Norm`.
    gate:    gate and up, with the `Settings` of `gated_activation`.
    rope:    x, cos and sin, with `Rope`.
    attention: q, k, v and the ranges of keys, with `Attention`.
    sum:     branch, residual and a dropout mask, with the factor of the branch.
    cast:    x.
    columns: x, with the first column.
    """

    shape: Shape
    dtype: torch.dtype
    kind: Kind
    inputs: tuple[Any, ...]
    options: Any


class Product(NamedTuple):
    is_fp8: bool
    scaling: float
    """Of the adapter's term."""
    mask_scale: float


class Norm(NamedTuple):
    op: str
    width: int
    """That of a head, or of the whole row."""
    settings: Settings


class Rope(NamedTuple):
    head_width: int
    table_width: int
    settings: Settings


class Attention(NamedTuple):
    head_width: int
    settings: Settings


class Heads(NamedTuple):
    """A matrix seen as `[batch, seq, heads, width]`, or as `[batch, heads, seq, width]` if they come first."""

    width: int
    come_first: bool

    def shape(self, flat: Shape) -> Shape:
        batch, seq, width = flat
        count = width // self.width
        return (batch, count, seq, self.width) if self.come_first else (batch, seq, count, self.width)


def item_of(fields: tuple[Any, ...], is_differentiated: bool) -> Leaf | Layer:
    """Every call describes its graph, and a plain tuple is made in a tenth of the time."""
    if len(fields) == len(Leaf._fields):
        return Leaf(*fields)._replace(wants_gradient=is_differentiated and fields[-1])
    layer = Layer(*fields)
    named = {"product": Product._make, "norm": Norm._make, "rope": Rope._make, "attention": Attention._make}
    return layer._replace(options=named[layer.kind](layer.options)) if layer.kind in named else layer


def strides_of(flat: Shape, heads: Heads | None) -> Shape:
    """A token's heads are always neighbours."""
    shape = flat if heads is None else Heads(heads.width, False).shape(flat)
    strides = [torch.Size(shape[dim + 1 :]).numel() for dim in range(len(shape))]
    if heads is not None and heads.come_first:
        strides[1], strides[2] = strides[2], strides[1]
    return tuple(strides)


class Graph:
    """Each of `items` comes after its inputs. `demanded` are those that the caller needs, and how it sees them."""

    def __init__(self, items: tuple[Leaf | Layer, ...], demanded: tuple[tuple[int, Heads | None], ...]) -> None:
        self.items = items
        self.leaves = [value for value, item in enumerate(items) if isinstance(item, Leaf)]
        self.layers = {value: item for value, item in enumerate(items) if isinstance(item, Layer)}
        self.users: dict[int, list[int]] = defaultdict(list)
        self.differentiable = {value for value, item in enumerate(items) if getattr(item, "wants_gradient", False)}
        self.saved: set[int] = set()
        self.kept_codes: dict[Codes, Shape] = {}
        """The FP8 matrices that are kept transposed, with their shapes before that."""
        for value, layer in self.layers.items():
            for each in layer.inputs:
                self.users[each].append(value)
        for value, layer in self.layers.items():
            if not self.differentiable.isdisjoint(layer.inputs):
                self.differentiable.add(value)
                self.require(*self.read_backward(value, layer))
        # The rest of the block is likely to read a sum that went into a norm.
        sums = [each for each in self.layers if self.kind(each) == "sum" and "norm" in self.kinds_of_users(each)]
        self.kept = [value for value in self.layers if value in self.saved]
        self.kept_statistics = [value for value in self.kept if self.kind(value) == "attention"]
        self.outputs: dict[int, Heads | None] = dict.fromkeys(sums) | dict(demanded)
        self.outputs |= {value: None for value in self.kept if value in self.outputs}

    def kind(self, value: int) -> Kind | None:
        return self.layers[value].kind if value in self.layers else None

    def kinds_of_users(self, value: int) -> list[Kind]:
        return [self.layers[user].kind for user in self.users[value]]

    def matrix_shape(self, value: int) -> Shape:
        *leading, width = self.items[value].shape
        return torch.Size(leading).numel(), width

    def statistics_shape(self, attention: int) -> Shape:
        batch, queries, width = self.items[attention].shape
        return batch, width // self.layers[attention].options.head_width, queries

    def read_backward(self, value: int, layer: Layer) -> tuple[Any, ...]:
        if layer.kind == "attention":
            return value, *layer.inputs
        if layer.kind != "product":
            counts = {"norm": slice(2), "gate": slice(2), "rope": slice(1, 3), "sum": slice(2, 3)}
            return layer.inputs[counts.get(layer.kind, slice(0))]
        x, weight, _, a, b, mask = layer.inputs
        reads_x = not self.differentiable.isdisjoint((weight, a, b))
        if layer.options.is_fp8:
            tokens, width = self.matrix_shape(x)
            # A gate's backward kernel makes its codes again at next to no cost.
            if weight in self.differentiable and self.kind(x) != "gate":
                self.kept_codes[x], reads_x = (tokens, width), a is not None
            siblings = tuple(self.siblings(value))
            count = sum(self.items[each].shape[-1] for each in siblings)
            # Only while they are small beside the activations, so that sharding the weights keeps its use.
            if x in self.differentiable and 2 * count * width <= tokens * (count + width):
                self.kept_codes[siblings] = count, width
        return x if reads_x else None, weight if x in self.differentiable else None, a, b, mask

    def require(self, *values: int | None) -> None:
        for value in (each for each in values if each is not None):
            layer = self.layers.get(value)
            # The cast of a leaf is smaller than the leaf, or is read by a norm alone.
            if layer is None or layer.kind not in REMADE or (layer.kind == "cast" and layer.inputs[0] in self.leaves):
                self.saved.add(value)
            else:
                self.require(*layer.inputs)

    def siblings(self, product: int) -> list[int]:
        """The products that share its input and can be joined with it, in order."""

        def traits(value: int) -> object:
            layer = self.layers[value]
            is_product = layer.kind == "product"
            return is_product and (
                layer.inputs[0],
                layer.dtype,
                layer.options.is_fp8,
                self.items[layer.inputs[1]].dtype,
            )

        return [user for user in self.users[self.layers[product].inputs[0]] if traits(user) == traits(product)]

    def partner(self, rope: int) -> list[int]:
        """The other tensor that one launch can turn with it, if there is one."""

        def traits(value: int) -> object:
            layer = self.layers[value]
            return self.users[value], layer.kind, layer.inputs[1:], layer.options, layer.dtype, layer.shape[:-1]

        # Then neither is made from the other.
        is_last = self.kinds_of_users(rope) in ([], ["attention"])
        return [each for each in self.layers if each != rope and is_last and traits(each) == traits(rope)][:1]

    def is_private(self, value: int) -> bool:
        """Whether one layer reads it and nothing else does, so that it need not exist on its own."""
        return value in self.layers and len(self.users[value]) == 1 and value not in {*self.outputs, *self.kept}

    def is_of_heads(self, value: int) -> bool:
        layer = self.layers[value]
        return layer.kind == "norm" and layer.options.width != layer.shape[-1]

    def plain_activation(self, value: int) -> str | None:
        """That of a gate which the FP8 kernels can compute."""
        settings = dict(self.layers[value].options) if self.kind(value) == "gate" else {}
        is_plain = settings.keys() == {"activation", "alpha"} and settings["alpha"] == 1
        return settings["activation"] if is_plain else None
