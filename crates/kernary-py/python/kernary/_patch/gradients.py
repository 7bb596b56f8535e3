"""Autograd's graph for a fused loss and its deferred logits.

The loss comes after the logits, as in transformers, so a hook on them, `retain_grad` or `autograd.grad` finds its
gradient. That gradient is lazy too. If it reaches the head unread, the fused op's gradients serve instead.
"""

import weakref
from typing import Any

import torch
from torch import Tensor

from .guards import Function
from .head import Head
from .lazy import LazyTensor, Values


class LossGradient(Values):
    """That of the logits of `head`, from their loss alone."""

    def __init__(self, head: Head, values: list[Tensor], loss_of: Function, dloss: Tensor) -> None:
        creates_graph = torch.is_grad_enabled()

        def compute() -> Tensor:
            refuse_graph(creates_graph)
            with torch.enable_grad():
                logits = head.logits(*values).requires_grad_()
                return torch.autograd.grad(loss_of(logits), logits, dloss)[0]

        super().__init__(compute)
        self.head, self.dloss = head, dloss


class LossNode(torch.autograd.Function):
    """`loss`, which equals `loss_of(logits)`."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, loss: Tensor, head: Head, values: list[Tensor], loss_of: Function) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.held, ctx.like = (head, values, loss_of), (logits.shape, logits.dtype, logits.device)
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, dloss: Tensor | None) -> tuple[Tensor | None, ...]:
        if dloss is None:
            return (None,) * 5
        head, values, loss_of = take_held(ctx)
        contents = LossGradient(head, values, loss_of, dloss)
        # Whoever keeps it beyond this pass may read it after the optimizer's step.
        kept = weakref.ref(contents)
        engine: Any = torch.autograd.Variable._execution_engine
        engine.queue_callback(lambda: (alive := kept()) and alive.get())
        return LazyTensor(contents, *ctx.like), None, None, None, None


class LogitsNode(torch.autograd.Function):
    """The place of `head.logits(*values)`, without its memory. `values` equal `inputs`, which get the gradients."""

    @staticmethod
    def forward(ctx: Any, head: Head, values: list[Tensor], fused_loss: Tensor, *inputs: Tensor) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.held = head, values
        shape = (*values[0].shape[:-1], len(values[1]))
        return values[0].new_empty_strided(shape, [0] * len(shape), dtype=head.dtype)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        (head, values), needs = take_held(ctx), ctx.needs_input_grad[3:]
        contents = gradient.contents if isinstance(gradient, LazyTensor) else None
        if isinstance(contents, LossGradient) and contents.head is head and contents.tensor is None:
            return None, None, contents.dloss, *(None for _ in needs)
        refuse_graph(torch.is_grad_enabled())
        leaves = [each.detach().requires_grad_(need) for each, need in zip(values, needs, strict=True)]
        with torch.enable_grad():
            logits = head.logits(*leaves)
        found = iter(torch.autograd.grad(logits, [each for each in leaves if each.requires_grad], gradient))
        return None, None, None, *(next(found) if need else None for need in needs)


def take_held(ctx: Any) -> Any:
    """Frees it when saved tensors are freed. Those would pass through hooks that offload them, in every step."""
    held = ctx.held
    if held is None:
        raise RuntimeError(
            "patch: this is a second backward pass through `lm_head`; give the first `retain_graph=True`"
        )
    if not torch._C._autograd._get_current_graph_task_keep_graph():
        ctx.held = None
    return held


def refuse_graph(creates_graph: bool) -> None:
    if creates_graph:
        raise NotImplementedError("patch: `logits` cannot be differentiated under `create_graph`; unpatch the model")
