"""The norms. They compute their statistics again in the backward pass, so they keep only their input."""

import torch
from torch import Tensor

from kernary._ops.declared import Declaration, differentiable
from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, dense_like_if

_PARAMETERS = "Tensor? weight, Tensor? bias"


def _add_norm(name: str) -> Operator[tuple[Tensor, Tensor]]:
    backward_name, declared = f"{name}_backward", Declaration(name)
    options, new_y, new_sum = ", ".join(declared.schema(declared.options)), *map(declared.allocator, ("y", "sum"))

    def forward(
        run: Run, x: Tensor, residual: Tensor, weight: Tensor | None, bias: Tensor | None, **options: object
    ) -> tuple[Tensor, Tensor]:
        y, total = new_y({"x": x}), new_sum({"x": x})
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


rms_norm = differentiable("rms_norm")
layer_norm = differentiable("layer_norm")
group_norm = differentiable("group_norm")
dyt = differentiable("dyt")
poly_norm = differentiable("poly_norm")
add_rms_norm = _add_norm("add_rms_norm")
add_layer_norm = _add_norm("add_layer_norm")
gated_rms_norm = differentiable("gated_rms_norm")
