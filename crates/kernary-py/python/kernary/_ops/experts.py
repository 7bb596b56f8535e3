"""A mixture of experts. It keeps the first layers' outputs, and makes all else again in the backward pass."""

from typing import Any

import torch
from torch import Tensor

from kernary._dtypes import multiplied_in
from kernary._ops.declared import Declaration, Slots, schema
from kernary._ops.operator import Context, Gradients, Run, dense_like, dense_like_if, operator

_DECLARED = Declaration("experts")
_TENSORS = _DECLARED.schema(_DECLARED.inputs)
_OPTIONS = ["ScalarType? autocast", "bool transposed", *_DECLARED.schema(_DECLARED.options)]
_MATRICES = ("gate_up_proj", "down_proj")
_new_hidden = _DECLARED.allocator("hidden")


def _slots(
    tensors: tuple[Tensor | None, ...], *, autocast: torch.dtype | None, transposed: bool, **slots: Any
) -> Slots:
    """With casts and views made here, autograd keeps the parameters themselves, and an f32 one's gradient is f32."""
    slots.update(zip(_DECLARED.inputs, tensors, strict=True))
    for name in (*_MATRICES, "gate_up_bias", "down_bias"):
        slots[name] = multiplied_in(autocast, slots[name])
    for name in _MATRICES:
        if slots[name].dim() != 3:
            raise ValueError(f"experts: `{name}` has shape {list(slots[name].shape)}, but must have 3 dimensions")
    if transposed:
        slots.update({key: slots[key].mT for name in _MATRICES for key in (name, f"d{name}") if key in slots})
    return slots


@operator(schema(_TENSORS, ["bool keeps_hidden", *_OPTIONS], "(Tensor, Tensor?)"))
def experts(run: Run, *tensors: Tensor | None, keeps_hidden: bool, **options: Any) -> tuple[Tensor, Tensor | None]:
    slots = _slots(tensors, **options)
    y, hidden = dense_like(slots["x"]), _new_hidden(slots) if keeps_hidden else None
    run("experts", y=y, hidden=hidden, **slots)
    return y, hidden


@operator(
    schema(
        ["Tensor dy", "Tensor hidden", *_TENSORS],
        ["bool[] wanted", *_OPTIONS],
        f"({', '.join('Tensor?' for _ in _TENSORS)})",
    )
)
def experts_backward(
    run: Run, dy: Tensor, hidden: Tensor, *tensors: Tensor | None, wanted: list[bool], **options: Any
) -> Gradients:
    def new(is_wanted: bool, tensor: Tensor | None) -> Tensor | None:
        if is_wanted and tensor is not None and tensor.dtype != dy.dtype:
            return tensor.new_empty(tensor.shape, dtype=torch.float32)
        return dense_like_if(is_wanted, tensor)

    gradients = tuple(map(new, wanted, tensors))
    outputs: Slots = {f"d{name}": it for name, it in zip(_DECLARED.inputs, gradients, strict=True) if it is not None}
    slots = _slots(tensors, **outputs, **options)
    del slots["gate_up_bias"]
    run("experts_backward", dy=dy, hidden=hidden, **slots)
    return gradients


def save(ctx: Context, tensors: tuple[Tensor | None, ...], result: tuple[Tensor, Tensor | None]) -> None:
    ctx.set_materialize_grads(False)
    if result[1] is not None:
        ctx.mark_non_differentiable(result[1])
    ctx.save_for_backward(result[1], *tensors)


def _gradients(ctx: Context, dy: Tensor | None, _: None) -> Gradients:
    if dy is None:
        return (None,) * len(_TENSORS)
    options = {name: value for name, value in ctx.options.items() if name != "keeps_hidden"}
    return experts_backward(dy, *ctx.saved_tensors, wanted=ctx.needs_input_grad[: len(_TENSORS)], **options)


experts.differentiate(save, _gradients)
