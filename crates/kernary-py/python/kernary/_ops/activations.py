"""The gated activations and softmax."""

from torch import Tensor

from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, dense_like_if, operator, save_inputs


def _gated(name: str, options: str = "") -> Operator[Tensor]:
    backward_name = f"{name}_backward"

    def halves(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
        if up is not None:
            return gate, up
        if gate.dim() == 0 or gate.shape[-1] % 2:
            raise ValueError(f"{name}: `gate` has shape {list(gate.shape)}, but with no `up` needs rows of even length")
        gate, up = gate.tensor_split(2, -1)
        return gate, up

    def forward(run: Run, gate: Tensor, up: Tensor | None, **options: object) -> Tensor:
        gate, up = halves(gate, up)
        y = dense_like(gate)
        run(name, gate=gate, up=up, y=y, **options)
        return y

    def backward(run: Run, dy: Tensor, gate: Tensor, up: Tensor | None, **options: object) -> Gradients:
        results = dense_like(gate), dense_like_if(True, up)
        (gate, up), (dgate, dup) = halves(gate, up), halves(*results)
        run(backward_name, gate=gate, up=up, dy=dy, dgate=dgate, dup=dup, **options)
        return results

    arguments = f"Tensor gate, Tensor? up, *, {options}" if options else "Tensor gate, Tensor? up"
    backward_op = Operator(backward_name, f"(Tensor dy, {arguments}) -> (Tensor, Tensor?)", backward)
    op = Operator(name, f"({arguments}) -> Tensor", forward)
    op.differentiate(save_inputs, lambda ctx, dy: backward_op(dy, *ctx.saved_tensors, **ctx.options))
    return op


swiglu = _gated("swiglu")
geglu = _gated("geglu", "str approximate")


@operator("(Tensor x, *, bool log) -> Tensor")
def softmax(run: Run, x: Tensor, *, log: bool) -> Tensor:
    y = dense_like(x)
    run("softmax", x=x, y=y, log=log)
    return y


@operator("(Tensor dy, Tensor y, *, bool log) -> Tensor")
def softmax_backward(run: Run, dy: Tensor, y: Tensor, *, log: bool) -> Tensor:
    dx = dense_like(y)
    run("softmax_backward", y=y, dy=dy, dx=dx, log=log)
    return dx


def _softmax_gradients(ctx: Context, dy: Tensor) -> Gradients:
    return (softmax_backward(dy, *ctx.saved_tensors, **ctx.options),)


softmax.differentiate(lambda ctx, _, y: ctx.save_for_backward(y), _softmax_gradients)
