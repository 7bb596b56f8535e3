"""The output layers that hold the logits of only some rows at a time."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from kernary._backend import DEVICES
from kernary._dtypes import multiplied_in
from kernary._ops.declared import Declaration, Slots, schema
from kernary._ops.losses import loss_options
from kernary._ops.operator import Context, Gradients, Operator, Run

_LAYER = ("x", "weight", "bias")
_FACTORS = frozenset({*_LAYER, "teacher_x", "teacher_weight", "teacher_bias"})
_LIMITS = ["SymInt? max_kept_rows", "SymInt? scratch_budget"]
_GRADIENTS = "Tensor?, Tensor?, Tensor?"


def _options(op: Declaration) -> list[str]:
    return [*op.schema(name for name in op.options if name not in ("max_kept_rows", "scratch_budget")), *_LIMITS]


def _launch(
    run: Run, op: str, *, autocast: torch.dtype | None, wanted: list[bool] | None = None, **slots: Any
) -> Gradients:
    """Gives the `wanted` gradients of the layer.

    Autocast's casts are made here, so that an f32 weight gets its gradient in f32, straight from the product.
    """
    dtype = autocast or slots["x"].dtype
    for name, is_wanted in zip(_LAYER, wanted or (), strict=False):
        if is_wanted and (tensor := slots[name]) is not None:
            # In f16, a gradient would underflow before the loss scale reached it.
            keeps_range = tensor.dtype == dtype == torch.bfloat16
            slots[f"d{name}"] = tensor.new_empty(tensor.shape, dtype=dtype if keeps_range else torch.float32)
    slots.update({name: multiplied_in(autocast, slots[name]) for name in _FACTORS & slots.keys()})
    run(op, **slots)
    return tuple(slots.get(f"d{name}") for name in _LAYER)


def _linear_loss(
    name: str, inputs: list[str], options: list[str], body: Callable[..., Any], *more: str
) -> Operator[tuple[Tensor, ...]]:
    """An op that gives a loss, the `wanted` gradients, which saves making the logits twice, and then `more`."""

    def forward(run: Run, *tensors: Tensor | None, **slots: Any) -> Any:
        return body(run, **dict(zip(inputs, tensors, strict=True)), **slots)

    def backward(run: Run, dloss: Tensor, *tensors: Tensor | None, **slots: Any) -> Any:
        return forward(run, *tensors, dloss=dloss, **slots)[1:4]

    def save(ctx: Context, tensors: tuple[Tensor | None, ...], result: Gradients) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(tensor for tensor in result[1:] if tensor is not None))
        ctx.save_for_backward(*result[1:4], *tensors)

    def gradients(ctx: Context, dloss: Tensor | None, *_: None) -> Gradients:
        constants = (None,) * (len(inputs) - 3)
        if dloss is None:
            return None, None, None, *constants
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[:3]
        # Under `create_graph`, only the operator leaves a node that refuses a second differentiation.
        if torch.is_grad_enabled() or list(wanted) != list(ctx.options["wanted"]):
            return *backward_op(dloss, *saved[3:], **{**ctx.options, "wanted": wanted}), *constants
        # With a dimension, the factor is not rounded to the gradients' dtype before it is used.
        factor = dloss.reshape(1)
        # A second copy of the weight's gradient would come at the peak of a step's memory.
        is_last_use = ctx.is_direct and not torch._C._autograd._get_current_graph_task_keep_graph()

        def scaled(gradient: Tensor) -> Tensor:
            if not is_last_use:
                return (gradient * factor).to(gradient.dtype)
            # On the CPU, torch needs no scratch for it.
            if not (gradient.is_cuda and gradient.is_contiguous()) or type(factor) is not Tensor:
                return gradient.mul_(factor)
            DEVICES[gradient.device].run("rescale", x=gradient, factor=factor)
            return gradient

        return *(None if gradient is None else scaled(gradient) for gradient in saved[:3]), *constants

    tensors, options = Declaration(name).schema(inputs), ["bool[] wanted", "ScalarType? autocast", *options]
    backward_op = Operator(f"{name}_backward", schema(["Tensor dloss", *tensors], options, f"({_GRADIENTS})"), backward)
    op = Operator(name, schema(tensors, options, f"({', '.join(['Tensor', _GRADIENTS, *more])})"), forward)
    op.differentiate(save, gradients)
    return op


_new_loss = Declaration("linear_cross_entropy").allocator("loss")
_new_score = Declaration("linear_log_probs").allocator("log_probs")


def _cross_entropy(run: Run, **slots: Any) -> Gradients:
    loss = _new_loss(slots)
    return loss, *_launch(run, "linear_cross_entropy", loss=loss, **slots)


def _jsd(run: Run, *, sums: bool, dloss: Tensor | None = None, **slots: Any) -> Gradients:
    loss, entropy = _new_score(slots), _new_score(slots)
    dloss = None if dloss is None else dloss.expand_as(loss).contiguous()
    gradients = _launch(run, "linear_jsd", loss=loss, entropy=entropy, dloss=dloss, **slots)
    return loss.sum() if sums else loss, *gradients, entropy


linear_cross_entropy = _linear_loss(
    "linear_cross_entropy",
    [*_LAYER, "labels", "class_weight", "divisor"],
    [*loss_options(Declaration("cross_entropy")), *_LIMITS],
    _cross_entropy,
)
linear_jsd = _linear_loss(
    "linear_jsd",
    [*_LAYER, "teacher_x", "teacher_weight", "teacher_bias", "labels"],
    ["bool sums", *_options(Declaration("linear_jsd"))],
    _jsd,
    "Tensor",
)


def _log_probs() -> Operator[tuple[Tensor, ...]]:
    declared, inputs = Declaration("linear_log_probs"), [*_LAYER, "labels"]
    upstream = ["dlog_probs", "dentropy"]

    def forward(run: Run, *tensors: Tensor | None, **slots: Any) -> tuple[Tensor, ...]:
        slots.update(zip(inputs, tensors, strict=True))
        scores: Slots = {name: _new_score(slots) for name in declared.outputs}
        _launch(run, "linear_log_probs", **scores, **slots)
        return tuple(scores.values())

    def backward(run: Run, *tensors: Tensor | None, **slots: Any) -> Gradients:
        slots.update(zip(upstream + inputs, tensors, strict=True))
        return _launch(run, "linear_log_probs_backward", **slots)

    def save(ctx: Context, tensors: tuple[Tensor | None, ...], scores: tuple[Tensor, ...]) -> None:
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*scores[2:])
        ctx.save_for_backward(*tensors)

    def gradients(ctx: Context, dlog_probs: Tensor | None, dentropy: Tensor | None, *_: None) -> Gradients:
        if dlog_probs is None:
            if dentropy is None:
                return (None,) * 4
            dlog_probs = torch.zeros_like(dentropy)
        wanted = ctx.needs_input_grad[:3]
        return *backward_op(dlog_probs, dentropy, *ctx.saved_tensors, wanted=wanted, **ctx.options), None

    tensors, options = declared.schema(inputs), ["ScalarType? autocast", *_options(declared)]
    arguments = ["Tensor dlog_probs", "Tensor? dentropy", *tensors], ["bool[] wanted", *options]
    backward_op = Operator("linear_log_probs_backward", schema(*arguments, f"({_GRADIENTS})"), backward)
    op = Operator(
        "linear_log_probs", schema(tensors, options, f"({', '.join('Tensor' for _ in declared.outputs)})"), forward
    )
    op.differentiate(save, gradients)
    return op


linear_log_probs = _log_probs()
