"""FP6 weights. torch has no such dtype, so codes and packed weights are tensors of bytes."""

from typing import Any

import torch
from torch import Tensor

from kernary._backend import DEVICES, synchronize
from kernary._ops.operator import Context, Gradients, Run, operator

FORMATS = {"e3m2": (3, 2), "e2m3": (2, 3)}
"""The bits of exponent and of mantissa."""


def quantize(weight: Tensor, format: str) -> tuple[Tensor, Tensor]:
    """A code for each element and a scale for each row. It waits, so that a weight that is not finite raises here."""
    codes, scales = (
        weight.new_empty(weight.shape, dtype=torch.uint8),
        weight.new_empty(len(weight), dtype=torch.float32),
    )
    DEVICES[weight.device].run("fp6_quantize", weight=weight, codes=(codes, format, codes.shape, None), scales=scales)
    synchronize(weight.device)
    return codes, scales


def pack(codes: Tensor, format: str) -> tuple[Tensor, str]:
    """`codes` as their device's kernels read them, and the name of that arrangement."""
    device, shape = DEVICES[codes.device], (codes.shape[0], codes.shape[1])
    packing, size = device.fp6_packing(format, shape)
    packed = codes.new_empty(size)
    device.run("fp6_pack", codes=(codes.contiguous(), format, shape, None), packed=(packed, format, shape, packing))
    return packed, packing


_WEIGHT = "str format, SymInt[] shape, str packing"


@operator(f"(Tensor packed, *, {_WEIGHT}) -> Tensor")
def fp6_unpack(run: Run, packed: Tensor, *, format: str, shape: list[int], packing: str) -> Tensor:
    codes = packed.new_empty(shape)
    run("fp6_unpack", packed=(packed, format, shape, packing), codes=(codes, format, shape, None))
    return codes


@operator(f"(Tensor x, Tensor packed, Tensor scales, Tensor? bias, *, {_WEIGHT}) -> Tensor")
def fp6_gemm(
    run: Run, x: Tensor, packed: Tensor, scales: Tensor, bias: Tensor | None, *, format: str, shape: Any, packing: str
) -> Tensor:
    y = x.new_empty((*x.shape[:-1], shape[0]))
    run("fp6_gemm", x=x, weight=(packed, format, shape, packing), scales=scales, bias=bias, y=y)
    return y


def dequantize(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """The weight in f32."""
    exponent_bits, mantissa_bits = FORMATS[format]
    # Moved into the fields of an f16, a code keeps its value but for the difference of the exponents' biases.
    bits = codes.to(torch.int16)
    shifted = ((bits & 31) << (10 - mantissa_bits) | (bits & 32) << 10).view(torch.float16)
    return shifted * float(1 << (16 - (1 << (exponent_bits - 1)))) * scales.unsqueeze(1)


def _gradients(ctx: Context, dy: Tensor) -> Gradients:
    (packed, scales), dx, dbias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        dx = dy @ dequantize(fp6_unpack(packed, **ctx.options), scales, ctx.options["format"]).to(dy.dtype)
    if ctx.needs_input_grad[3]:
        dbias = dy.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return dx, None, None, dbias


fp6_gemm.differentiate(lambda ctx, tensors, _: ctx.save_for_backward(*tensors[1:3]), _gradients)
