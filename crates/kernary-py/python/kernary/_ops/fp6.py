"""FP6 weights. torch has no such dtype, so codes and packed weights are tensors of bytes."""

from typing import Any

import torch
from torch import Tensor

from kernary._backend import DEVICES, synchronize
from kernary._ops.operator import Context, Gradients, Run, operator

FORMATS = {"e3m2": (3, 2), "e2m3": (2, 3)}
"""The bits of exponent and of mantissa."""
BLOCK = 32
"""The weights of a row that share a block scale."""
NAN_SCALE = 255


def are_block_scales(scales: Tensor) -> bool:
    return scales.dtype == torch.uint8


def unit_scales(rows: int, columns: int, in_blocks: bool, device: torch.device | str | None) -> Tensor:
    if in_blocks:
        return torch.full((rows, -(-columns // BLOCK)), 127, dtype=torch.uint8, device=device)
    return torch.ones(rows, dtype=torch.float32, device=device)


def quantize(weight: Tensor, format: str, scale_rule: str | None) -> tuple[Tensor, Tensor]:
    """A code for each element, and a scale for each row or, by `scale_rule`, for each block.

    It waits, so that a weight that is not finite raises here.
    """
    codes = weight.new_empty(weight.shape, dtype=torch.uint8)
    scales = unit_scales(weight.shape[0], weight.shape[1], scale_rule is not None, weight.device)
    slots = {"scales": scales} if scale_rule is None else {"block_scales": scales, "scale_rule": scale_rule}
    DEVICES[weight.device].run("fp6_quantize", weight=weight, codes=(codes, format, codes.shape, None), **slots)
    synchronize(weight.device)
    return codes, scales


def pack(codes: Tensor, scales: Tensor, format: str) -> tuple[Tensor, str]:
    """`codes` and any block scales as their device's kernels read them, and the name of that arrangement."""
    device, shape, in_blocks = DEVICES[codes.device], (codes.shape[0], codes.shape[1]), are_block_scales(scales)
    packing, size = device.fp6_packing(format, shape, in_blocks)
    packed = codes.new_empty(size)
    device.run(
        "fp6_pack",
        codes=(codes.contiguous(), format, shape, None),
        block_scales=scales if in_blocks else None,
        packed=(packed, format, shape, packing),
    )
    return packed, packing


def as_in_files(codes: Tensor) -> Tensor:
    """Four codes in three bytes, the first in the lowest bits. Rows have a multiple of four."""
    a, b, c, d = codes.unflatten(1, (-1, 4)).unbind(2)
    return torch.stack([a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2], 2).flatten(1)


_WEIGHT = "str format, SymInt[] shape, str packing"


@operator(f"(Tensor packed, *, {_WEIGHT}) -> Tensor")
def fp6_unpack(run: Run, packed: Tensor, *, format: str, shape: list[int], packing: str) -> Tensor:
    codes = packed.new_empty(shape)
    run("fp6_unpack", packed=(packed, format, shape, packing), codes=(codes, format, shape, None))
    return codes


_INPUT = "bool rounds=False, str? activation_format=None, str? activation_scale_rule=None"


@operator(f"(Tensor x, Tensor packed, Tensor scales, Tensor? bias, *, {_WEIGHT}, {_INPUT}) -> Tensor")
def fp6_gemm(
    run: Run,
    x: Tensor,
    packed: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    *,
    format: str,
    shape: Any,
    packing: str,
    rounds: bool = False,
    activation_format: str | None = None,
    activation_scale_rule: str | None = None,
) -> Tensor:
    y = x.new_empty((*x.shape[:-1], shape[0]))
    # `packed` has its own copy of block scales.
    row_scales = None if are_block_scales(scales) else scales
    run(
        "fp6_gemm",
        x=x,
        weight=(packed, format, shape, packing),
        scales=row_scales,
        bias=bias,
        y=y,
        round_activations=rounds,
        activation_format=activation_format,
        activation_scale_rule=activation_scale_rule,
    )
    return y


@operator(f"(Tensor packed, Tensor scales, *, ScalarType dtype, {_WEIGHT}) -> Tensor")
def fp6_dequantize(
    run: Run, packed: Tensor, scales: Tensor, *, dtype: torch.dtype, format: str, shape: Any, packing: str
) -> Tensor:
    weight, row_scales = packed.new_empty(shape, dtype=dtype), None if are_block_scales(scales) else scales
    run("fp6_dequantize", packed=(packed, format, shape, packing), weight=weight, scales=row_scales)
    return weight


def dequantize(codes: Tensor, scales: Tensor, format: str) -> Tensor:
    """The weight in f32, from codes that are not packed and on any device."""
    exponent_bits, mantissa_bits = FORMATS[format]
    # Moved into the fields of an f16, a code keeps its value but for the difference of the exponents' biases.
    bits = codes.to(torch.int16)
    shifted = ((bits & 31) << (10 - mantissa_bits) | (bits & 32) << 10).view(torch.float16)
    values = shifted * float(1 << (16 - (1 << (exponent_bits - 1))))
    if not are_block_scales(scales):
        return values * scales.unsqueeze(1)
    # A block scale is the exponent field of an f32, but for 0, which means the subnormal 2^-127.
    powers = (scales.to(torch.int32) << 23).clamp_min(1 << 22).view(torch.float32)
    return values * powers.repeat_interleave(BLOCK, 1)[:, : codes.shape[1]]


def _gradients(ctx: Context, dy: Tensor) -> Gradients:
    (packed, scales), dx, dbias = ctx.saved_tensors, None, None
    if ctx.needs_input_grad[0]:
        weight = {name: ctx.options[name] for name in ("format", "shape", "packing")}
        dx = dy @ fp6_dequantize(packed, scales, dtype=dy.dtype, **weight)
    if ctx.needs_input_grad[3]:
        dbias = dy.unsqueeze(0).flatten(0, -2).sum(0, dtype=torch.float32)
    return dx, None, None, dbias


fp6_gemm.differentiate(lambda ctx, tensors, _: ctx.save_for_backward(*tensors[1:3]), _gradients)
