"""The losses. One kernel gives a loss, and with further slots its gradient too."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, operator, save_inputs

_OPTIONS = "str reduction, SymInt ignore_index, float label_smoothing, float z_loss, float? softcap, float logit_scale"


def _empty_loss(data: Tensor, unreduced: Sequence[int], options: dict[str, Any]) -> Tensor:
    return data.new_empty(unreduced if options.get("reduction") == "none" else (), dtype=torch.float32)


def _loss(name: str, tensors: str, options: str, unreduced: Callable[[Tensor], Sequence[int]]) -> Operator[Tensor]:
    """A loss with a gradient for its first tensor.

    That is computed in the backward pass, where the kernel applies the loss scale before it rounds. Computing it with
    the loss and scaling it later would move more bytes.
    """
    slots = [argument.split()[1] for argument in tensors.split(",")]

    def forward(run: Run, *tensors: Tensor, **options: object) -> Tensor:
        loss = _empty_loss(tensors[0], unreduced(tensors[0]), options)
        run(name, loss=loss, **dict(zip(slots, tensors, strict=True)), **options)
        return loss

    def backward(run: Run, dloss: Tensor, *tensors: Tensor, **options: object) -> Tensor:
        gradient = options[f"d{slots[0]}"] = dense_like(tensors[0])
        run(name, loss=dense_like(dloss), dloss=dloss, **dict(zip(slots, tensors, strict=True)), **options)
        return gradient

    def gradients(ctx: Context, dloss: Tensor) -> Gradients:
        return backward_op(dloss, *ctx.saved_tensors, **ctx.options), *(None for _ in slots[1:])

    backward_op = Operator(f"{name}_backward", f"(Tensor dloss, {tensors}, *, {options}) -> Tensor", backward)
    op = Operator(name, f"({tensors}, *, {options}) -> Tensor", forward)
    op.differentiate(save_inputs, gradients)
    return op


_LABELS = "Tensor labels, Tensor? class_weight, Tensor? divisor"

cross_entropy = _loss("cross_entropy", f"Tensor logits, {_LABELS}", _OPTIONS, lambda logits: logits.shape[:-1])
kl_div = _loss("kl_div", "Tensor x, Tensor target", "str reduction, bool log_target", lambda x: x.shape)
jsd = _loss("jsd", "Tensor x, Tensor log_target, Tensor? labels", "float beta, SymInt ignore_index", lambda _: ())

_LINEAR = (
    f"Tensor x, Tensor weight, Tensor? bias, {_LABELS}, *, bool[] wanted, ScalarType? autocast, {_OPTIONS}, "
    "SymInt? max_kept_rows, SymInt? scratch_budget"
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

    loss = _empty_loss(x, x.shape[:-1], options)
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
