"""Schemas, outputs and gradients that follow from an op's declaration."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from kernary import _native
from kernary._ops.operator import Context, Gradients, Operator, Run, dense_like, dense_like_if

Slots = dict[str, Any]


class Declaration:
    def __init__(self, op: str) -> None:
        self._slots = {slot.name: slot for slot in _native.slots_of(op)}
        tensors = [slot for slot in self._slots.values() if slot.schema_type.startswith("Tensor")]
        self.inputs = [slot.name for slot in tensors if not slot.is_written]
        self.outputs = [slot.name for slot in tensors if slot.is_written]
        self.options = [name for name, slot in self._slots.items() if slot not in tensors]

    def is_required(self, name: str) -> bool:
        return self._slots[name].schema_type == "Tensor"

    def schema(self, names: Iterable[str]) -> list[str]:
        return [f"{self._slots[name].schema_type} {name}" for name in names]

    def allocator(self, output: str) -> Callable[[Slots], Tensor]:
        """Makes a dense tensor for `output`, given the other slots. One that follows no other's dtype is f32."""
        slot = self._slots[output]
        runs, reduction, dtype_of, first = slot.shape, slot.reduction, slot.dtype_of, self.inputs[0]
        assert runs is not None, f"the shape of `{output}` is its caller's choice"
        if dtype_of is not None and runs == [(dtype_of, None, None)]:
            return lambda slots: dense_like(slots[dtype_of])

        def allocate(slots: Slots) -> Tensor:
            is_reduced = reduction is not None and slots[reduction] != "none"
            shape = [] if is_reduced else [size for name, start, end in runs for size in slots[name].shape[start:end]]
            model: Tensor = slots[dtype_of or first]
            return model.new_empty(shape, dtype=model.dtype if dtype_of else torch.float32)

        return allocate


def schema(tensors: list[str], options: list[str], results: str) -> str:
    return f"({', '.join([*tensors, '*', *options] if options else tensors)}) -> {results}"


def forward_operator(name: str) -> Operator[Tensor]:
    """An op whose one output is `y`. It takes its inputs in order, and its options as keywords."""
    op = Declaration(name)
    inputs, new_y = op.inputs, op.allocator("y")

    def forward(run: Run, *tensors: Tensor | None, **slots: Any) -> Tensor:
        slots.update(zip(inputs, tensors, strict=True))
        y = slots["y"] = new_y(slots)
        run(name, **slots)
        return y

    return Operator(name, schema(op.schema(inputs), op.schema(op.options), "Tensor"), forward)


def differentiable(name: str) -> Operator[Tensor]:
    """`forward_operator`, with `<name>_backward`, which takes the same options and gives `dx` for each input `x`."""
    op, back, backward_name = Declaration(name), Declaration(f"{name}_backward"), f"{name}_backward"
    keeps_result = "y" in back.inputs
    kept = ["y"] if keeps_result else op.inputs
    # An optional gradient is like its tensor, which the backward op may not read, as with a bias.
    plan = [(x, f"d{x}", back.allocator(f"d{x}") if back.is_required(f"d{x}") else None) for x in op.inputs]
    unread = [x for x in kept if x not in back.inputs]

    def backward(run: Run, dy: Tensor, *tensors: Tensor | None, wanted: list[bool], **slots: Any) -> Any:
        slots.update(zip(kept, tensors, strict=True), dy=dy)
        results = []
        for (x, dx, allocate), is_wanted in zip(plan, wanted, strict=True):
            slots[dx] = allocate(slots) if allocate else dense_like_if(is_wanted, slots[x])
            results.append(slots[dx])
        for x in unread:
            del slots[x]
        run(backward_name, **slots)
        return tuple(results) if len(results) > 1 else results[0]

    def save(ctx: Context, tensors: tuple[Tensor | None, ...], y: Tensor) -> None:
        ctx.save_for_backward(*((y,) if keeps_result else tensors))

    def gradients(ctx: Context, dy: Tensor) -> Gradients:
        results = backward_op(dy, *ctx.saved_tensors, wanted=ctx.needs_input_grad[: len(plan)], **ctx.options)
        return tuple(results) if len(plan) > 1 else (results,)

    types = ", ".join("Tensor" if allocate else "Tensor?" for _, _, allocate in plan)
    arguments = ["Tensor dy", *op.schema(kept)], ["bool[] wanted", *op.schema(op.options)]
    backward_op = Operator(backward_name, schema(*arguments, f"({types})" if len(plan) > 1 else types), backward)
    forward_op = forward_operator(name)
    forward_op.differentiate(save, gradients)
    return forward_op
