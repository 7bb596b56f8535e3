"""A function that applies RoPE to one tensor or two. The kernel reads as much of the tables as it does."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import product
from typing import Any, Literal

import torch
from torch import Tensor

from kernary import functional

from .guards import is_plain, is_served
from .probes import SOMETHING_ELSE, Dtypes, Probe, may_give
from .reading import Reading, Unrecognized
from .stretch import Deferred, Stretch, is_waiting
from .usage import Usage

# The dimensions before the last, of the data and of the tables: batch, heads and sequence.
ORDERS = (("bhs", "bs"), ("bsh", "bs"), ("sh", "s"), ("bsh", "s"), ("bhs", "s"))
SIZES = {"b": 2, "h": 3, "s": 5}
LANES, OTHER_LANES, PASSED_LANES = 8, 12, 6


@dataclass(frozen=True)
class Rotation:
    """The function takes `count` tensors, then cosines and sines or one complex table."""

    count: int
    order: str
    table_order: str
    tables: Literal["lanes", "pairs", "first half"]
    """The tables have a column for each lane, or for each pair, or twice the pairs' columns and half are read."""
    pairing: Literal["halves", "interleaved", "interleaved to halves"] = "halves"
    has_sine_first: bool = False
    is_reversed: bool = False
    part: Literal["all", "leading", "trailing"] = "all"
    """The lanes that turn if the tables are too narrow for all."""
    dtypes: Dtypes = field(default_factory=dict)

    def lanes(self, table: Tensor) -> int:
        return table.shape[-1] * (2 if self.tables == "pairs" else 1)

    def of(self, *arguments: Any) -> Any:
        """The function's result, or None if the kernel does not serve this call."""
        q, k, cos, sin = arguments[0], arguments[self.count - 1], arguments[self.count], arguments[-1]
        if not (is_served(q) and is_plain(k) and is_plain(cos) and is_plain(sin)):
            return None
        if len(arguments) == self.count + 1:
            if not cos.is_complex():
                return None
            cos, sin = cos.real, cos.imag
        return self.compute(*arguments[: self.count], cos, sin) if self.serves(q, k, cos, sin) else None

    def deferred(self, stretch: Stretch, *arguments: Any) -> Any:
        """As `of`, for heads that are not computed yet."""
        *heads, cos, sin = arguments
        is_direct = self.order == "bhs" and self.table_order == "bs" and self.pairing != "interleaved to halves"
        if not (is_direct and self.part != "trailing" and not self.is_reversed and len(heads) == self.count):
            return None
        if not all(is_waiting(each) and each.heads and each.heads.come_first for each in heads):
            return None
        if not (stretch.holds(cos) and stretch.holds(sin) and self.serves(heads[0], heads[-1], cos, sin)):
            return None
        settings = ("interleaved", self.pairing == "interleaved"), ("lane_tables", self.tables == "lanes")
        options = heads[0].heads.width, cos.shape[-1] // (2 if self.tables == "first half" else 1), settings
        tables = [stretch.value_of(each) for each in ((sin, cos) if self.has_sine_first else (cos, sin))]
        turned = tuple(
            Deferred(stretch, stretch.layer(x.value.shape, x.dtype, "rope", (x.value, *tables), options), x.heads)
            for x in heads
        )
        return turned if self.count == 2 else turned[0]

    def serves(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
        shape, other, table, order = q.shape, k.shape, cos.shape, self.order
        if not (len(shape) == len(other) == len(order) + 1 and len(table) == len(self.table_order) + 1):
            return False
        sequence, lanes = order.index("s"), self.lanes(cos)
        return (
            (shape[0], shape[sequence], shape[-1]) == (other[0], other[sequence], other[-1])
            and table == sin.shape
            and table[-2] == shape[sequence]
            and (len(table) == 2 or table[0] == 1 or table[0] == shape[0])
            and (lanes == shape[-1] or (self.part != "all" and lanes < shape[-1]))
            and lanes > 0
            and lanes % 2 == 0
            and (q.dtype, cos.dtype) == (k.dtype, sin.dtype)
            and q.device == k.device == cos.device == sin.device
            and not (cos.requires_grad or sin.requires_grad)
            and may_give(q, self.dtypes.get((q.dtype, cos.dtype)))
        )

    def compute(self, *arguments: Tensor) -> Any:
        *heads, cos, sin = arguments
        lanes = self.lanes(cos)
        if self.has_sine_first:
            cos, sin = sin, cos
        if self.table_order == "s":
            cos, sin = cos[None], sin[None]
        if self.tables == "first half":
            cos, sin = cos[..., : lanes // 2], sin[..., : lanes // 2]
        if self.is_reversed:
            sin = -sin
        is_direct = self.order == "bhs" and self.part != "trailing" and self.pairing != "interleaved to halves"
        taken = heads if is_direct else [self.for_kernel(each, lanes) for each in heads]
        turned: Sequence[Any] = functional.rope(
            taken[0],
            taken[1] if self.count == 2 else None,
            cos,
            sin,
            interleaved=self.pairing == "interleaved",
            tables="lanes" if self.tables == "lanes" else "pairs",
        )
        if not is_direct:
            turned = tuple(self.from_kernel(turned[index], each) for index, each in enumerate(heads))
        return turned if self.count == 2 else turned[0]

    def for_kernel(self, x: Tensor, lanes: int) -> Tensor:
        if self.part == "trailing":
            x = x[..., -lanes:]
        if self.pairing == "interleaved to halves":
            x = x.unflatten(-1, (-1, 2)).transpose(-1, -2).flatten(-2)
        return x if self.order == "bhs" else (x[None] if self.order == "sh" else x).transpose(1, 2)

    def from_kernel(self, turned: Tensor, x: Tensor) -> Tensor:
        if self.order != "bhs":
            turned = turned.transpose(1, 2).squeeze(0) if self.order == "sh" else turned.transpose(1, 2)
        passed = x.shape[-1] - turned.shape[-1]
        return torch.cat([x[..., :passed], turned], -1) if passed else turned


def find_rotations(reading: Reading, function: Any, usage: Usage) -> tuple[Rotation, ...]:
    """One for each order of dimensions that the function takes."""
    found = []
    for count, (order, table_order), tables in product((2, 1), ORDERS, ("lanes", "pairs")):
        if usage.variables() - count in (1, 2):
            outline = Rotation(count, order, table_order, "lanes" if tables == "lanes" else "pairs")
            found += [proved] if (proved := prove(function, usage, outline)) else []
    if not found:
        raise Unrecognized(SOMETHING_ELSE)
    return tuple(found)


def prove(function: Any, usage: Usage, outline: Rotation) -> Rotation | None:
    def stock(*tensors: Tensor) -> Any:
        if usage.variables() == outline.count + 1:
            tensors = (*tensors[:-2], torch.complex(tensors[-2].float(), tensors[-1].float()))
        result = usage.call(function, *tensors)
        if type(result) is not (tuple if outline.count == 2 else Tensor):
            raise TypeError
        return result

    def probe(lanes: int, passed: int = 0) -> Probe | None:
        heads = [SIZES[each] for each in outline.order]
        table = [*(SIZES[each] for each in outline.table_order), lanes // 2 if outline.tables == "pairs" else lanes]
        try:
            return Probe(stock, [[*heads, lanes + passed]] * outline.count, tables=[table, table])
        # It does not take these shapes.
        except (RuntimeError, IndexError, TypeError, ValueError, Unrecognized):
            return None

    if (first := probe(LANES)) is None or (second := probe(OTHER_LANES)) is None:
        return None
    for rotation in variants(outline):
        if first.agrees(rotation.compute) and second.agrees(rotation.compute):
            if rotation.pairing != "interleaved to halves" and (partial := probe(LANES, PASSED_LANES)):
                parts = (replace(rotation, part="leading"), replace(rotation, part="trailing"))
                rotation = next((each for each in parts if partial.agrees(each.compute)), rotation)
            return replace(rotation, dtypes=first.dtypes(rotation.compute, [*[0] * outline.count, 1, 1]))
    return None


def variants(outline: Rotation) -> Iterator[Rotation]:
    for is_reversed, has_sine_first in product((False, True), repeat=2):
        for pairing in ("halves", "interleaved", "interleaved to halves"):
            variant = replace(outline, pairing=pairing, has_sine_first=has_sine_first, is_reversed=is_reversed)
            yield variant
            if outline.tables == "lanes":
                yield replace(variant, tables="first half")
