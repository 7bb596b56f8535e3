"""A lone linear layer in FP8. Within a block, the same steps are a part of its programs."""

from typing import Any

import torch
from torch import Tensor

from kernary._ops.operator import Context, Gradients, Run, operator

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
ROW_MULTIPLE = 16
"""The vendors' FP8 products need rows of a multiple of so many codes."""


def transposed_shape(shape: tuple[int, ...]) -> tuple[int, ...]:
    rows, width = shape
    return width, rows + -rows % ROW_MULTIPLE


def _quantized(run: Run, x: Tensor, dtype: torch.dtype, *layouts: str) -> tuple[Tensor, ...]:
    """The scale, and the codes in each of `layouts`."""
    shapes = {"codes": x.shape, "transposed": transposed_shape(x.shape)}
    scale, made = (
        x.new_empty((), dtype=torch.float32),
        {each: x.new_empty(shapes[each], dtype=dtype) for each in layouts},
    )
    run("fp8_quantize", x=[x.contiguous()], scale=scale, **{name: [codes] for name, codes in made.items()})
    return scale, *made.values()


@operator("(Tensor x, Tensor weight, Tensor? bias, *, ScalarType dtype) -> Tensor")
def fp8_linear(run: Run, x: Tensor, weight: Tensor, bias: Tensor | None, *, dtype: torch.dtype) -> Tensor:
    y = x.new_empty((x.shape[0], weight.shape[0]), dtype=dtype)
    (x_scale, x), (weight_scale, weight) = (_quantized(run, each, E4M3, "codes") for each in (x, weight))
    bias = None if bias is None else bias.to(dtype).contiguous()
    run(
        "linear", x=x, weight=weight, y=y, bias=bias, x_scale=x_scale, weight_scale=weight_scale, fast_accumulation=True
    )
    return y


@operator("(Tensor dy, Tensor x, Tensor weight, *, bool wants_dx, bool wants_dweight) -> (Tensor?, Tensor?)")
def fp8_linear_backward(
    run: Run, dy: Tensor, x: Tensor, weight: Tensor, *, wants_dx: bool, wants_dweight: bool
) -> tuple[Tensor | None, Tensor | None]:
    dy_scale, dy_codes, dy_transposed = _quantized(run, dy, E5M2, "codes", "transposed")

    def gradient(of: Tensor, codes: Tensor, factor: Tensor) -> Tensor:
        (scale, transposed), result = _quantized(run, factor, E4M3, "transposed"), of.new_empty(of.shape)
        run("linear", x=codes, weight=transposed[:, : codes.shape[1]], y=result, x_scale=dy_scale, weight_scale=scale)
        return result

    return (
        gradient(x, dy_codes, weight) if wants_dx else None,
        gradient(weight, dy_transposed, x) if wants_dweight else None,
    )


def _save(ctx: Context, tensors: Any, _: Tensor) -> None:
    ctx.save_for_backward(*tensors[:2])


def _backward(ctx: Context, dy: Tensor) -> Gradients:
    wants_dx, wants_dweight, wants_dbias = (*ctx.needs_input_grad, False)[:3]
    dx, dweight = fp8_linear_backward(dy, *ctx.saved_tensors, wants_dx=wants_dx, wants_dweight=wants_dweight)
    return dx, dweight, dy.sum(0, dtype=torch.float32) if wants_dbias else None


fp8_linear.differentiate(_save, _backward)
