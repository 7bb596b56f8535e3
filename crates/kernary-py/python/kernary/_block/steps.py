"""Lists the calls of a program, on tensors that do not exist yet."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernary import _native
from kernary._ops.fp8 import transposed_shape

from .graph import Heads, Shape

View = tuple[str, tuple[int, ...]]


@dataclass(eq=False)
class Buffer:
    shape: Shape
    dtype: torch.dtype
    name: Hashable = None
    """That of the caller's tensor. A temporary has none."""
    views: tuple[View, ...] = ()
    """From the caller's tensor to `shape`."""
    is_written: bool = True


class Operand(NamedTuple):
    buffer: Buffer
    shape: Shape
    views: tuple[View, ...] = ()
    is_dense: bool = True

    @property
    def dtype(self) -> torch.dtype:
        return self.buffer.dtype

    @property
    def T(self) -> "Operand":
        return self.transpose(0, 1)

    def viewed(self, view: View, shape: Sequence[int], is_dense: bool = True) -> "Operand":
        return Operand(self.buffer, tuple(shape), (*self.views, view), self.is_dense and is_dense)

    def reshape(self, *shape: int) -> "Operand":
        return self if shape == self.shape else self.viewed(("reshape", shape), shape)

    def transpose(self, a: int, b: int) -> "Operand":
        shape = list(self.shape)
        shape[a], shape[b] = shape[b], shape[a]
        return self.viewed(("transpose", (a, b)), shape, False)

    def narrow(self, dim: int, start: int, length: int) -> "Operand":
        shape = (*self.shape[:dim], length, *self.shape[dim + 1 :])
        return self if shape == self.shape else self.viewed(("narrow", (dim, start, length)), shape, dim == 0)

    def split(self, dim: int, lengths: Sequence[int]) -> list["Operand"]:
        return [
            self.narrow(dim, end - length, length) for length, end in zip(lengths, accumulate(lengths), strict=True)
        ]

    def heads(self, flat: Shape, width: int) -> "Operand":
        """A matrix as `[batch, heads, seq, width]`."""
        return self.reshape(*Heads(width, False).shape(flat)).transpose(1, 2)


class Fp8(NamedTuple):
    """Matrices that are joined along one dimension, as codes with one scale."""

    codes: Any
    transposed: Any
    scale: Operand


class Program(NamedTuple):
    native: _native.Program
    inputs: list[int]
    outputs: list[int]

    def run(self, device: _native.Device, tensors: Sequence[Tensor | None]) -> None:
        if self.outputs:
            device.run_program(self.native, [tensors[i] for i in self.inputs], [tensors[i] for i in self.outputs])


class Steps:
    def __init__(self) -> None:
        self.calls: list[tuple[str, dict[str, Any]]] = []

    def add(self, op: str, **slots: Any) -> None:
        self.calls.append((op, {name: value for name, value in slots.items() if value is not None}))

    def new(self, dtype: torch.dtype, *shape: int) -> Operand:
        return Operand(Buffer(shape, dtype), shape)

    def given(
        self, name: Hashable, dtype: torch.dtype, flat: Shape, heads: Heads | None, is_dense: bool, is_written: bool
    ) -> Operand:
        """One of the caller's tensors as a dense matrix, or a vector. `is_dense` says whether it lies as one."""
        shape = flat if len(flat) == 1 else (torch.Size(flat[:-1]).numel(), flat[-1])
        turn: tuple[View, ...] = (("transpose", (1, 2)),) if heads and heads.come_first else ()
        if is_dense:
            return Operand(Buffer(shape, dtype, name, (*turn, ("reshape", shape)), is_written), shape)
        by_token, dense = flat if heads is None else Heads(heads.width, False).shape(flat), self.new(dtype, *shape)
        self.copy(Operand(Buffer(by_token, dtype, name, turn, is_written), by_token), dense.reshape(*by_token))
        return dense

    def copy(self, source: Operand, destination: Operand) -> Operand:
        if source != destination:
            self.add("copy", src=source, dst=destination)
        return destination

    def cast(self, x: Any, dtype: torch.dtype) -> Any:
        return x if x is None or x.dtype == dtype else self.copy(x, self.new(dtype, *x.shape))

    def beside(self, data: Operand, parameter: Any) -> Any:
        """As kernels take it: in the dtype of `data`, or in f32."""
        return parameter if parameter is None or parameter.dtype == data.dtype else self.cast(parameter, torch.float32)

    def dense(self, x: Operand) -> Operand:
        return x if x.is_dense else self.copy(x, self.new(x.dtype, *x.shape))

    def stacked(self, matrices: Sequence[Operand], dtype: torch.dtype) -> Operand:
        """One below the other."""
        if len(matrices) == 1:
            only: Operand = self.cast(matrices[0], dtype)
            return only
        heights = [each.shape[0] for each in matrices]
        whole = self.new(dtype, sum(heights), matrices[0].shape[1])
        for matrix, part in zip(matrices, whole.split(0, heights), strict=True):
            self.copy(matrix, part)
        return whole

    def linear(self, x: Operand, weight: Operand, y: Operand | torch.dtype, **slots: Any) -> Operand:
        """`y` is the result, or its dtype."""
        y = y if isinstance(y, Operand) else self.new(y, x.shape[0], weight.shape[0])
        is_direct = x.dtype.itemsize == 1 or y.dtype in (x.dtype, torch.float32)
        result = y if is_direct else self.new(torch.float32, *y.shape)
        for name in slots.keys() & {"bias", "addend"}:
            slots[name] = self.cast(slots[name], result.dtype)
        self.add("linear", x=x, weight=weight, y=result, **slots)
        return self.copy(result, y)

    def new_fp8(self, dtype: torch.dtype, shape: Shape, as_it_lies: bool, transposed: bool) -> Fp8:
        codes = self.new(dtype, *shape) if as_it_lies else None
        return Fp8(codes, self.new(dtype, *transposed_shape(shape)) if transposed else None, self.new(torch.float32))

    def quantized(self, parts: Sequence[Operand], dim: int, result: Fp8) -> Fp8:
        """`parts` are joined along `dim`."""
        lengths = [each.shape[dim] for each in parts]
        codes, turned = result.codes and result.codes.split(dim, lengths), result.transposed
        turned = turned and ([turned] if len(parts) == 1 else turned.split(1 - dim, lengths))
        self.add("fp8_quantize", x=list(parts), scale=result.scale, codes=codes, transposed=turned)
        return result

    def program(self, names: Sequence[Hashable]) -> Program:
        """It will be run on tensors with these `names`."""

        def operands(value: Any) -> list[Operand]:
            return [value] if isinstance(value, Operand) else value if isinstance(value, list) else []

        used = dict.fromkeys(each.buffer for _, slots in self.calls for it in slots.values() for each in operands(it))
        inputs = [each for each in used if each.name is not None and not each.is_written]
        outputs = [each for each in used if each.name is not None and each.is_written]
        temporaries = [each for each in used if each.name is None]
        numbers = {buffer: number for number, buffer in enumerate(inputs + outputs + temporaries)}

        def described(value: Any) -> Any:
            return [(numbers[each.buffer], each.buffer.views + each.views) for each in operands(value)] or value

        calls = [(op, {name: described(value) for name, value in slots.items()}) for op, slots in self.calls]
        native = _native.Program([(each.dtype, each.shape) for each in temporaries], calls)
        return Program(native, *([names.index(each.name) for each in group] for group in (inputs, outputs)))
