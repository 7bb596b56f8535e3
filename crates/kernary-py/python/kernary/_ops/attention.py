"""Attention. It keeps its inputs, its result and a number for each query."""

from typing import Any

import torch
from torch import Tensor

from kernary._ops.declared import Declaration, schema
from kernary._ops.operator import Context, Gradients, Run, dense_like_if, operator
from kernary._ops.rotary import empty_heads, is_by_token

_DECLARED = Declaration("attention")
_TENSORS, _OPTIONS = _DECLARED.schema(_DECLARED.inputs), _DECLARED.schema(_DECLARED.options)


@operator(schema(_TENSORS, _OPTIONS, "(Tensor, Tensor)"))
def attention(run: Run, q: Tensor, *others: Tensor | None, **slots: Any) -> tuple[Tensor, Tensor]:
    slots.update(zip(_DECLARED.inputs, (q, *others), strict=True))
    y, lse = empty_heads(q, by_token=True), q.new_empty(q.shape[:3], dtype=torch.float32)
    run("attention", y=y, lse=lse, **slots)
    return y, lse


@operator(
    schema(
        ["Tensor dy", "Tensor y", "Tensor lse", *_TENSORS],
        ["bool[] by_token", "bool wants_dsinks", *_OPTIONS],
        "(Tensor, Tensor, Tensor, Tensor?)",
    )
)
def attention_backward(
    run: Run, dy: Tensor, y: Tensor, lse: Tensor, *inputs: Any, by_token: list[bool], wants_dsinks: bool, **slots: Any
) -> Gradients:
    slots.update(zip(_DECLARED.inputs, inputs, strict=True))
    dq, dk, dv = map(empty_heads, inputs[:3], by_token)
    dsinks = dense_like_if(wants_dsinks, slots["sinks"])
    run("attention_backward", dy=dy, y=y, lse=lse, dq=dq, dk=dk, dv=dv, dsinks=dsinks, **slots)
    return dq, dk, dv, dsinks


def _save(ctx: Context, tensors: tuple[Tensor | None, ...], result: tuple[Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(result[1])
    ctx.save_for_backward(*result, *tensors)


def _gradients(ctx: Context, dy: Tensor | None, _: None) -> Gradients:
    if dy is None:
        return (None,) * len(_TENSORS)
    saved = ctx.saved_tensors
    wanted = {"by_token": [is_by_token(heads) for heads in saved[2:5]], "wants_dsinks": ctx.needs_input_grad[4]}
    dq, dk, dv, dsinks = attention_backward(dy, *saved, **wanted, **ctx.options)
    return dq, dk, dv, None, dsinks


attention.differentiate(_save, _gradients)
