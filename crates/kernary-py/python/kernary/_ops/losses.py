"""The losses. One kernel gives a loss, and with further slots its gradient too."""

from typing import Any

from torch import Tensor

from kernary._ops.declared import Declaration, schema
from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, save_inputs


def loss_options(op: Declaration) -> list[str]:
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

    tensors, options = [f"Tensor {inputs[0]}", *declared.schema(inputs[1:])], loss_options(declared)
    backward_op = Operator(f"{name}_backward", schema(["Tensor dloss", *tensors], options, "Tensor"), backward)
    op = Operator(name, schema(tensors, options, "Tensor"), forward)
    op.differentiate(save_inputs, gradients)
    return op


cross_entropy = _loss("cross_entropy", "logits", "labels", "class_weight", "divisor")
kl_div = _loss("kl_div", "x", "target")
jsd = _loss("jsd", "x", "log_target", "labels")
tvd = _loss("tvd", "x", "target", "labels")
