"""One call of a block, whose layers are noted and run together when other code first needs a result.

The block's own code runs, with `deferring` around it, so attention, caches and masks stay as they are. Whatever is not
known here is called as before, on tensors.
"""

from functools import lru_cache
from math import isfinite, prod
from typing import Any, Literal, Self

import torch
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from torch.utils._device import DeviceContext

from kernary import _dtypes
from kernary._block.graph import Heads, Kind, Settings, Shape

from . import projections
from .checkpointing import as_in_forward_pass, checkpoint
from .deferred import Value, compute, version_of
from .guards import RECORD, is_transformed
from .projections import Projection, dropout_of, is_bare, projection_of

FLOATS, PLAIN, INT = {*_dtypes.HALVES, torch.float32}, {Tensor, nn.Parameter}, {int}
# The vendor's fast products need rows of whole vectors.
WIDTH_MULTIPLE = 8
FUNCTIONS = nn.functional.linear, nn.functional.dropout


class Deferred:
    """Stands for a tensor, but only within code that `deferring` has prepared."""

    __slots__ = ("heads", "stretch", "value")

    def __init__(self, stretch: "Stretch", value: Value, heads: Heads | None = None) -> None:
        self.stretch, self.value, self.heads = stretch, value, heads
        value.heads = heads

    def tensor(self) -> Tensor:
        if self.value.tensor is None:
            self.stretch.flush(self.value)
        return self.value.seen_as(self.heads)

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self.value.shape if self.heads is None else self.heads.shape(self.value.shape))

    @property
    def dtype(self) -> torch.dtype:
        return self.value.dtype

    @property
    def device(self) -> torch.device:
        return self.stretch.device

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def is_by_token(self) -> bool:
        return self.value.tensor is None and not (self.heads and self.heads.come_first)

    def contiguous(self, **options: Any) -> Any:
        return self if self.is_by_token() and not options else self.tensor().contiguous(**options)

    def view(self, *shape: Any, **options: Any) -> Any:
        return (not options and self.split(shape)) or self.tensor().view(*shape, **options)

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return (not options and self.split(shape)) or self.tensor().reshape(*shape, **options)

    def split(self, shape: Any) -> "Deferred | None":
        """In this shape, if that has the same tokens."""
        shape = tuple(shape[0]) if len(shape) == 1 and isinstance(shape[0], (tuple, list)) else shape
        heads = heads_in(self.value.shape, *shape) if self.is_by_token() and INT.issuperset(map(type, shape)) else False
        return None if heads is False else Deferred(self.stretch, self.value, heads)

    def transpose(self, *dims: Any, **named: Any) -> Any:
        if self.heads is None or self.value.tensor is not None or dims not in ((1, 2), (2, 1)):
            return self.tensor().transpose(*dims, **named)
        return Deferred(self.stretch, self.value, turned(self.heads))

    def __getitem__(self, index: Any) -> Any:
        match index:
            case (rest, slice(start=int() | None, stop=int() | None, step=None) as part) if rest is ...:
                start, stop, _ = part.indices(self.value.shape[-1])
                if self.heads is None and self.value.tensor is None and start < stop:
                    return self.stretch.columns(self.value, start, stop - start)
        return self.tensor()[index]

    def __iter__(self) -> Any:
        return iter(self.tensor())


@lru_cache(maxsize=256)
def heads_in(flat: Shape, *shape: int) -> Heads | Literal[False] | None:
    """How `shape` splits the rows of `flat`, or False if it has other rows."""
    if len(flat) != 3 or len(shape) not in (3, 4) or 0 in shape:
        return False
    sizes = tuple(prod(flat) // -prod(shape) if size == -1 else size for size in shape)
    if sizes[:2] != flat[:2] or min(sizes) < 1 or prod(sizes) != prod(flat):
        return False
    return Heads(sizes[3], False) if sizes[3:] else None


@lru_cache(maxsize=256)
def turned(heads: Heads) -> Heads:
    return Heads(heads.width, not heads.come_first)


def has_function_mode() -> bool:
    """Apart from the one that sets the default device."""
    modes = torch.overrides._get_current_function_mode_stack()
    return any(type(each) is not DeviceContext for each in modes)


def is_waiting(x: Any) -> bool:
    return type(x) is Deferred and x.value.tensor is None


class Stretch:
    def __init__(self, first: Tensor) -> None:
        self.device, self.autocast = first.device, _dtypes.of_autocast(first)
        self.checkpoint = checkpoint()
        self.waiting: list[Value] = []
        self.leaves: dict[int, Value] = {}
        """The tensors that those read."""
        self.casts: dict[tuple[Value, torch.dtype], Value] = {}
        self.first, self.first_version = first, version_of(first)
        self.carried: Tensor | None = None
        """`first` after it has passed through a node."""

    @classmethod
    def begin(cls, first: Any) -> Self | None:
        """None if the block is to take the finer path."""
        if torch.compiler.is_compiling() or type(first) is not Tensor:
            return None
        if projections.product_refusal(first.device, _dtypes.of_autocast(first) or first.dtype):
            return None
        is_watched = (
            torch._C._len_torch_dispatch_stack()
            or (torch._C._len_torch_function_stack() and has_function_mode())
            or torch._C._get_tracing_state()
            or is_transformed()
            or every_module._has_any_global_hook()
            or (nn.functional.linear, nn.functional.dropout) != FUNCTIONS
        )
        return cls(first) if as_in_forward_pass(cls, not is_watched) else None

    def end(self, result: Any) -> Any:
        if is_waiting(result):
            compute([result.value], None, self.checkpoint[1])
            return result.tensor()
        self.first_version = -1
        return self.tensors(result)

    def flush(self, *demanded: Value) -> None:
        """Computes those, and all that nothing has read yet."""
        unread = [each for each in self.waiting if not each.is_read and each not in demanded]
        stream = self.leaves.get(id(self.first)) if self.first_version >= 0 else None
        self.waiting, self.leaves, self.casts = [], {}, {}
        if (demanded or unread) and (carried := compute([*demanded, *unread], stream, self.checkpoint[1])) is not None:
            self.carried = carried

    def tensors(self, x: Any) -> Any:
        """`x` for any other code, which may also write to it."""
        kind = type(x)
        if kind is tuple:
            return tuple([self.tensors(each) for each in x])
        if kind is Deferred:
            x = x.tensor()
        elif kind is not Tensor:
            return x
        if self.leaves and id(x) in self.leaves:
            self.flush()
        return x

    def value_of(self, x: Any) -> Value | None:
        """`x` as a matrix that a layer can read."""
        if type(x) is Deferred:
            if x.value.tensor is None:
                return None if x.heads else x.value
            x = x.tensor()
        key = id(x)
        if (value := self.leaves.get(key)) is None:
            if not (self.holds(x) and 2 <= len(shape := tuple(x.shape)) <= 4 and 0 not in shape):
                return None
            # It holds `x`, so that no other tensor gets that id.
            value = self.leaves[key] = Value(shape, x.dtype, "cast", (), x)
            carried = self.carried if x is self.first and version_of(x) == self.first_version else None
            value.become(x if carried is None else carried, None)
        return value

    def holds(self, x: Any) -> bool:
        return type(x) in PLAIN and x.dtype in FLOATS and x.device == self.device and not x.is_nested

    def layer(
        self, shape: Shape, dtype: torch.dtype, kind: Kind, inputs: tuple[Any, ...], options: Any = None
    ) -> Value:
        for each in inputs:
            if type(each) is Value:
                each.is_read = True
        self.waiting.append(value := Value(shape, dtype, kind, inputs, options))
        return value

    def cast(self, x: Value, dtype: torch.dtype) -> Value:
        if x.dtype is dtype:
            return x
        if (x, dtype) not in self.casts:
            self.casts[x, dtype] = self.layer(x.shape, dtype, "cast", (x,))
        return self.casts[x, dtype]

    def columns(self, x: Value, start: int, count: int) -> Deferred:
        return Deferred(self, self.layer((*x.shape[:-1], count), x.dtype, "columns", (x,), start))

    def mask(self, shape: Shape, dtype: torch.dtype, share: float) -> Tensor:
        """The one that torch's dropout would draw for such a tensor, so that a seed gives the same step."""
        blank = torch.empty(shape, dtype=dtype, device=self.device)
        return torch.native_dropout(blank, share, True)[1].view(torch.uint8)

    def allows(self, place: object, is_fused: bool) -> bool:
        return is_fused if self.checkpoint[0] is None else as_in_forward_pass(place, is_fused, self.checkpoint)

    def fuses(self, fused: Any) -> bool:
        """As `FusedForward.fuses`, less what `begin` has asked."""
        return self.allows(fused.module, type(fused.module).forward is fused.stock and fused.obstacle() is None)

    def is_bare_as_before(self, module: nn.Module) -> bool:
        return as_in_forward_pass((Stretch, module), is_bare(module), self.checkpoint)

    def call(self, callee: Any, /, *args: Any, **kwargs: Any) -> Any:
        may_bypass = is_bare if self.checkpoint[0] is None else self.is_bare_as_before
        if isinstance(callee, nn.Module) and may_bypass(callee):
            fused, result = callee.__dict__.get(RECORD), NotImplemented
            if fused is not None:
                result = fused.defer(self, args, kwargs) if fused.module is callee else NotImplemented
            elif len(args) == 1 and not kwargs:
                projection = projection_of(callee, may_bypass)
                result = self.product(projection, args[0]) if projection else self.dropout(callee, args[0])
            if result is not NotImplemented:
                return result
        return callee(*self.tensors(args), **{name: self.tensors(each) for name, each in kwargs.items()})

    def product(self, projection: Projection, given: Any) -> Any:
        (weight, bias, is_fp8, adapter), x = projection, self.value_of(given)
        if x is None or not self.takes(weight, x):
            return NotImplemented
        (count, width), dtype = weight.shape, self.autocast or x.dtype
        if width != x.shape[-1] or not count or count % WIDTH_MULTIPLE or width % WIDTH_MULTIPLE:
            return NotImplemented
        if bias is not None and not (self.takes(bias, x) and bias.shape == (count,)):
            return NotImplemented
        if is_fp8:
            projections.require_fp8(self.device)
        low_rank: tuple[Any, ...] = None, None, None
        scaling, share = 1.0, 0.0
        if adapter is not None:
            a, b, scaling, share = adapter
            if not (self.takes(a, x) and self.takes(b, x)):
                return NotImplemented
            low_rank = a, b, self.mask(x.shape, a.dtype, share) if share else None
        if x.dtype is not dtype and (adapter is not None or not is_fp8):
            x = self.cast(x, dtype)
        inputs, options = (x, weight, bias, *low_rank), (is_fp8, scaling, 1 / (1 - share))
        return Deferred(self, self.layer((*x.shape[:-1], count), dtype, "product", inputs, options))

    def takes(self, parameter: Tensor, x: Value) -> bool:
        """Whether torch would multiply `x` by it."""
        return parameter.device == self.device and (
            parameter.dtype in FLOATS if self.autocast else parameter.dtype is x.dtype
        )

    def dropout(self, module: nn.Module, x: Any) -> Any:
        share = dropout_of(module)
        if share == 0:
            return x
        if share is None or not is_waiting(x) or x.heads:
            return NotImplemented
        inputs = x.value, None, self.mask(x.value.shape, x.dtype, share)
        return Deferred(self, self.layer(x.value.shape, x.dtype, "sum", inputs, 1 / (1 - share)))

    def add(self, left: Any, right: Any) -> Any:
        stream, branch = (left, right) if is_waiting(right) else (right, left)
        if is_waiting(branch) and not branch.heads:
            residual, term = self.value_of(stream), branch.value
            if residual is not None and residual.shape == term.shape:
                inputs, scale = (term, residual, None), 1.0
                if term.kind == "sum" and term.inputs[1] is None:
                    inputs, scale, term.is_read = (term.inputs[0], residual, term.inputs[2]), term.options, True
                dtype = torch.promote_types(residual.dtype, term.dtype)
                return Deferred(self, self.layer(term.shape, dtype, "sum", inputs, scale))
        return self.tensors(left) + self.tensors(right)

    def multiply(self, left: Any, right: Any) -> Any:
        for x, factor in ((left, right), (right, left)):
            if not is_waiting(x):
                continue
            value = x.value
            if type(factor) in (int, float) and isfinite(factor):
                return Deferred(self, self.layer(value.shape, x.dtype, "sum", (value, None, None), factor), x.heads)
            if value.kind == "gate" and value.inputs[1] is None and not x.heads:
                up = self.value_of(factor)
                if up is not None and (up.shape, up.dtype) == (value.shape, value.dtype):
                    value.is_read = True
                    return self.gate(value.inputs[0], up, value.options)
        return self.tensors(left) * self.tensors(right)

    def gate(self, gate: Any, up: Any, settings: Settings) -> Deferred:
        return Deferred(self, self.layer(gate.shape, gate.dtype, "gate", (gate, up), settings))

    def add_branch(self, stream: Any, branch: Any, scale: Any, otherwise: Any) -> Any:
        if not (is_waiting(stream) or is_waiting(branch)):
            return otherwise(*self.tensors((stream, branch, scale)))
        return self.add(stream, branch if type(scale) is float and scale == 1 else self.multiply(branch, scale))
