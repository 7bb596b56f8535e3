"""Activations, softmax and elementwise arithmetic."""

from torch import Tensor

from kernary._ops.declared import Declaration, differentiable, forward_operator, schema
from kernary._ops.operator import Gradients, Operator, Run, dense_like, dense_like_if, save_inputs


def _gated(name: str, *more_options: str) -> Operator[Tensor]:
    """With no `up`, each row of `gate` holds both, unless the option `has_up` is false."""
    backward_name, declared = f"{name}_backward", Declaration(name)
    new_y = declared.allocator("y")

    def halves(gate: Tensor, up: Tensor | None, has_up: bool) -> tuple[Tensor, Tensor | None]:
        if up is not None or not has_up:
            return gate, up
        if gate.dim() == 0 or gate.shape[-1] % 2:
            raise ValueError(f"{name}: `gate` has shape {list(gate.shape)}, but with no `up` needs rows of even length")
        gate, up = gate.tensor_split(2, -1)
        return gate, up

    def forward(run: Run, gate: Tensor, up: Tensor | None, *, has_up: bool = True, **options: object) -> Tensor:
        gate, up = halves(gate, up, has_up)
        y = new_y({"gate": gate})
        run(name, gate=gate, up=up, y=y, **options)
        return y

    def backward(
        run: Run, dy: Tensor, gate: Tensor, up: Tensor | None, *, has_up: bool = True, **options: object
    ) -> Gradients:
        results = dense_like(gate), dense_like_if(True, up)
        (gate, up), (dgate, dup) = halves(gate, up, has_up), halves(*results, has_up)
        run(backward_name, gate=gate, up=up, dy=dy, dgate=dgate, dup=dup, **options)
        return results

    tensors, options = ["Tensor gate", "Tensor? up"], [*declared.schema(declared.options), *more_options]
    backward_op = Operator(backward_name, schema(["Tensor dy", *tensors], options, "(Tensor, Tensor?)"), backward)
    op = Operator(name, schema(tensors, options, "Tensor"), forward)
    op.differentiate(save_inputs, lambda ctx, dy: backward_op(dy, *ctx.saved_tensors, **ctx.options))
    return op


swiglu = _gated("swiglu")
geglu = _gated("geglu")
gated_activation = _gated("gated_activation", "bool has_up=True")
softmax = differentiable("softmax")
gelu = differentiable("gelu")
squared_relu = differentiable("squared_relu")
multiply = differentiable("multiply")
add = forward_operator("add")
add.differentiate(lambda *_: None, lambda _, dy: (dy, dy))
