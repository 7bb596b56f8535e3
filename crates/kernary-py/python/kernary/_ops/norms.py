"""The norms. They compute their statistics again in the backward pass, so they keep only their input."""

from typing import Any

import torch
from torch import Tensor

from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, dense_like_if, save_inputs

_PARAMETERS = "Tensor? weight, Tensor? bias"


def _norm(name: str, options: str) -> Operator[Tensor]:
    backward_name = f"{name}_backward"

    def forward(run: Run, x: Tensor, weight: Tensor | None, bias: Tensor | None, **options: object) -> Tensor:
        y = dense_like(x)
        run(name, x=x, y=y, weight=weight, bias=bias, **options)
        return y

    def backward(
        run: Run,
        dy: Tensor,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *,
        wanted: list[bool],
        **options: Any,
    ) -> Gradients:
        dx, dweight, dbias = dense_like(x), dense_like_if(wanted[0], weight), dense_like_if(wanted[1], bias)
        run(backward_name, x=x, dy=dy, dx=dx, weight=weight, dweight=dweight, dbias=dbias, **options)
        return dx, dweight, dbias

    def gradients(ctx: Context, dy: Tensor) -> Gradients:
        return backward_op(dy, *ctx.saved_tensors, wanted=ctx.needs_input_grad[1:3], **ctx.options)

    schema = f"(Tensor dy, Tensor x, {_PARAMETERS}, *, bool[] wanted, {options}) -> (Tensor, Tensor?, Tensor?)"
    backward_op = Operator(backward_name, schema, backward)
    op = Operator(name, f"(Tensor x, {_PARAMETERS}, *, {options}) -> Tensor", forward)
    op.differentiate(save_inputs, gradients)
    return op


def _add_norm(name: str, options: str) -> Operator[tuple[Tensor, Tensor]]:
    backward_name, options = f"{name}_backward", f"float branch_scale, {options}"

    def forward(
        run: Run, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, **options: object
    ) -> tuple[Tensor, Tensor]:
        y, total = dense_like(x), dense_like(x)
        run(name, x=x, residual=residual, sum=total, y=y, weight=weight, bias=bias, **options)
        return y, total

    def backward(
        run: Run,
        dy: Tensor,
        dsum: Tensor | None,
        total: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        *,
        wanted: list[bool],
        **options: object,
    ) -> Gradients:
        dx, dresidual = dense_like_if(options["branch_scale"] != 1, total), dense_like(total)
        dweight, dbias = dense_like_if(wanted[0], weight), dense_like_if(wanted[1], bias)
        outputs = {"dx": dx, "dresidual": dresidual, "dweight": dweight, "dbias": dbias}
        run(backward_name, sum=total, dy=dy, dsum=dsum, weight=weight, **outputs, **options)
        return dx, dresidual, dweight, dbias

    def save(ctx: Context, tensors: tuple[Tensor | None, ...], result: tuple[Tensor, Tensor]) -> None:
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(result[1], *tensors[2:])

    def gradients(ctx: Context, dy: Tensor | None, dsum: Tensor | None) -> Gradients:
        saved = ctx.saved_tensors
        dy = torch.zeros_like(saved[0]) if dy is None else dy
        dx, dresidual, dweight, dbias = backward_op(dy, dsum, *saved, wanted=ctx.needs_input_grad[2:4], **ctx.options)
        return dresidual if dx is None else dx, dresidual, dweight, dbias

    arguments = f"Tensor dy, Tensor? dsum, Tensor sum, {_PARAMETERS}, *, bool[] wanted, {options}"
    backward_op = Operator(backward_name, f"({arguments}) -> (Tensor?, Tensor, Tensor?, Tensor?)", backward)
    op = Operator(name, f"(Tensor x, Tensor residual, {_PARAMETERS}, *, {options}) -> (Tensor, Tensor)", forward)
    op.differentiate(save, gradients)
    return op


_RMS_OPTIONS = "float eps, float offset, str casting"

rms_norm = _norm("rms_norm", _RMS_OPTIONS)
layer_norm = _norm("layer_norm", "float eps")
group_norm = _norm("group_norm", "SymInt groups, float eps")
add_rms_norm = _add_norm("add_rms_norm", _RMS_OPTIONS)
add_layer_norm = _add_norm("add_layer_norm", "float eps")
