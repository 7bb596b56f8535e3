"""The losses. One kernel gives a loss, and with further slots its gradient too."""

from typing import Any

import torch
from torch import Tensor

from kernary._ops.declared import Declaration, schema
from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, operator, save_inputs


def _options(op: Declaration) -> list[str]:
    """A loss scale arrives as the loss's gradient."""
    return op.schema(option for option in op.options if option != "grad_scale")


def _loss(name: str, *inputs: str) -> Operator[Tensor]:
    """A loss with a gradient for its first tensor.

    That is computed in the backward pass, where the kernel applies the loss scale before it rounds. Computing it with
    the loss and scaling it later would move more bytes.
    """
    declared, gradient = Declaration(name), f"d{inputs[0]}"
    new_loss, new_gradient = declared.allocator("loss"), declared.allocator(gradient)

    def forward(run: Run, *tensors: Tensor, **slots: Any) -> Tensor:
        slots.update(zip(inputs, tensors, strict=True))
        loss = new_loss(slots)
        run(name, loss=loss, **slots)
        return loss

    def backward(run: Run, dloss: Tensor, *tensors: Tensor, **slots: Any) -> Tensor:
        slots.update(zip(inputs, tensors, strict=True))
        result = slots[gradient] = new_gradient(slots)
        run(name, loss=dense_like(dloss), dloss=dloss, **slots)
        return result

    def gradients(ctx: Context, dloss: Tensor) -> Gradients:
        return backward_op(dloss, *ctx.saved_tensors, **ctx.options), *(None for _ in inputs[1:])

    tensors, options = [f"Tensor {inputs[0]}", *declared.schema(inputs[1:])], _options(declared)
    backward_op = Operator(f"{name}_backward", schema(["Tensor dloss", *tensors], options, "Tensor"), backward)
    op = Operator(name, schema(tensors, options, "Tensor"), forward)
    op.differentiate(save_inputs, gradients)
    return op


cross_entropy = _loss("cross_entropy", "logits", "labels", "class_weight", "divisor")
kl_div = _loss("kl_div", "x", "target")
jsd = _loss("jsd", "x", "log_target", "labels")
tvd = _loss("tvd", "x", "target", "labels")

_new_linear_loss = Declaration("linear_cross_entropy").allocator("loss")
_LINEAR = (
    "Tensor x, Tensor weight, Tensor? bias, Tensor labels, Tensor? class_weight, Tensor? divisor, *, bool[] wanted, "
    f"ScalarType? autocast, {', '.join(_options(Declaration('cross_entropy')))}, SymInt? max_kept_rows, "
    "SymInt? scratch_budget"
)
_LossAndGradients = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None]


def _linear(
    run: Run,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    labels: Tensor,
    class_weight: Tensor | None,
    divisor: Tensor | None,
    *,
    wanted: list[bool],
    autocast: torch.dtype | None,
    **options: object,
) -> _LossAndGradients:
    """Autocast's casts are made here, so that an f32 weight gets its gradient in f32, straight from the product."""
    dtype = autocast or x.dtype

    def gradient(is_wanted: bool, tensor: Tensor | None) -> Tensor | None:
        if tensor is None or not is_wanted:
            return None
        # In f16, a gradient would underflow before the loss scale reached it.
        keeps_range = tensor.dtype == dtype == torch.bfloat16
        return tensor.new_empty(tensor.shape, dtype=dtype if keeps_range else torch.float32)

    loss = _new_linear_loss({"x": x, **options})
    dx, dweight, dbias = map(gradient, wanted, (x, weight, bias))
    if autocast is not None:
        x, weight, bias = x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
    options.update(labels=labels, class_weight=class_weight, divisor=divisor, dx=dx, dweight=dweight, dbias=dbias)
    run("linear_cross_entropy", x=x, weight=weight, bias=bias, loss=loss, **options)
    return loss, dx, dweight, dbias


linear_cross_entropy = Operator("linear_cross_entropy", f"({_LINEAR}) -> (Tensor, Tensor?, Tensor?, Tensor?)", _linear)
"""The loss, and the `wanted` gradients of `x`, `weight` and `bias`, which saves making the logits twice."""


@operator(f"(Tensor dloss, {_LINEAR}) -> (Tensor?, Tensor?, Tensor?)")
def linear_cross_entropy_backward(run: Run, dloss: Tensor, *tensors: Any, **options: Any) -> Gradients:
    return _linear(run, *tensors, dloss=dloss, **options)[1:]


def _save_linear(ctx: Context, tensors: tuple[Tensor | None, ...], result: _LossAndGradients) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(*(gradient for gradient in result[1:] if gradient is not None))
    ctx.save_for_backward(*result[1:], *tensors)


def _linear_gradients(ctx: Context, dloss: Tensor | None, *_: None) -> Gradients:
    if dloss is None:
        return (None,) * 6
    saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
    # Under `create_graph`, only the operator leaves a node that refuses a second differentiation.
    if torch.is_grad_enabled() or list(wanted) != list(ctx.options["wanted"]):
        gradients = linear_cross_entropy_backward(dloss, *saved[3:], **{**ctx.options, "wanted": wanted})
        return *gradients, None, None, None
    # With a dimension, the factor is not rounded to the gradients' dtype before it is used.
    factor = dloss.reshape(1)
    # A second copy of the weight's gradient would come at the peak of a step's memory.
    is_last_use = ctx.is_direct and not torch._C._autograd._get_current_graph_task_keep_graph()

    def scaled(gradient: Tensor) -> Tensor:
        return gradient.mul_(factor) if is_last_use else (gradient * factor).to(gradient.dtype)

    return *(None if gradient is None else scaled(gradient) for gradient in saved[:3]), None, None, None


linear_cross_entropy.differentiate(_save_linear, _linear_gradients)
