"""Runs a graph, and gives autograd one node for it."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernary._backend import DEVICES

from .backward import Backward
from .forward import Forward
from .graph import Graph, Heads, Layer, Leaf, Shape, strides_of
from .steps import Operand, Program, Steps

# Each kind of block has a few for each length of its input.
MOST_BLOCKS = 1024


class BackwardPass(NamedTuple):
    """The program runs on the saved tensors, the outputs' gradients and then the new tensors."""

    program: Program
    new: list[tuple[Shape, torch.dtype]]
    results: list[tuple[int, tuple[int, ...] | None] | None]
    """For each leaf, the tensor that holds its gradient, and the arguments of `narrow` if that holds others too."""


class Block:
    """A graph's programs. The `carried` leaf is an output too, so that its later gradient is added inside a kernel."""

    def __init__(
        self, items: tuple[Leaf | Layer, ...], demanded: tuple[tuple[int, Heads | None], ...], carried: int | None
    ) -> None:
        self.graph = graph = Graph(items, demanded)
        self.names = [*graph.leaves, *graph.outputs]
        self.saved = [position for position, value in enumerate(self.names) if value in graph.saved]
        self.returned = graph.outputs | ({} if carried is None else {carried: None})
        self.carried = [] if carried is None else [graph.leaves.index(carried)]
        self.constants = [position for position, value in enumerate(self.returned) if value not in graph.differentiable]
        self.layouts = [
            (heads.shape(shape) if heads else shape, strides_of(shape, heads), items[value].dtype)
            for value, heads in self.returned.items()
            for shape in [items[value].shape]
        ]
        self.backward_passes: dict[tuple[bool | None, ...], BackwardPass] = {}

    def computing(self, values: Collection[int], given: Collection[int] = ()) -> Program:
        forward = Forward(self.graph, Steps(), given, values)
        # A later value may make an earlier one on the way, as a norm does its sum.
        for value in sorted(values, reverse=True):
            forward[value]
        return forward.steps.program(self.names)

    @cached_property
    def whole(self) -> Program:
        return self.computing(self.graph.outputs)

    @cached_property
    def halves(self) -> tuple[Program, Program]:
        """What the backward pass needs, and the rest."""
        kept = self.graph.kept
        return self.computing(kept), self.computing(self.graph.outputs.keys() - kept, kept)

    def run(self, leaves: list[Tensor], is_recomputing: bool) -> Sequence[Tensor]:
        if not self.graph.differentiable:
            return self.launch(self.whole, leaves)
        if not is_recomputing:
            return tuple(record(self, self.whole, *leaves))
        # A checkpoint stops its recomputation as the last tensor is saved, which spares a block its last product.
        outputs = record(self, self.halves[0], *leaves)
        self.halves[1].run(DEVICES[leaves[0].device], [*leaves, *outputs])
        return tuple(outputs)

    def launch(self, program: Program, leaves: Sequence[Tensor]) -> list[Tensor]:
        device, layouts = leaves[0].device, self.layouts[: len(self.graph.outputs)]
        outputs = [torch.empty_strided(shape, strides, dtype=dtype, device=device) for shape, strides, dtype in layouts]
        program.run(DEVICES[device], [*leaves, *outputs])
        return outputs

    def backward_pass(self, are_dense: tuple[bool | None, ...]) -> BackwardPass:
        """For each output, whether its gradient lies as it does, or None if it has none."""
        graph, steps = self.graph, Steps()
        backward, names = Backward(graph, steps), list[Any](self.names[position] for position in self.saved)
        shapes = {}
        for (value, heads), is_dense in zip(self.returned.items(), are_dense, strict=True):
            item = graph.items[value]
            names.append(name := f"gradient {value}")
            shapes[name] = None if heads else item.shape
            if is_dense is not None:
                backward.gradients.add(value, steps.given(name, item.dtype, item.shape, heads, is_dense, False))
        backward.run()

        new: list[tuple[Shape, torch.dtype]] = []

        def result(gradient: Operand, shape: Shape) -> tuple[int, tuple[int, ...] | None]:
            buffer, views = gradient.buffer, gradient.views
            is_part = len(views) == 1 and views[0][0] == "narrow" and gradient.is_dense and len(shape) == 2
            whole = buffer.shape if is_part else shape
            if (views and not is_part) or shapes.get(buffer.name, whole) != whole:
                return result(steps.copy(gradient, steps.new(gradient.dtype, *gradient.shape)), shape)
            if buffer.name is None:
                buffer.name, buffer.views = f"result {len(new)}", (("reshape", buffer.shape),)
                shapes[buffer.name] = whole
                names.append(buffer.name)
                new.append((whole, buffer.dtype))
            return names.index(buffer.name), views[0][1] if is_part else None

        gradients = [(backward.gradients.take(leaf), graph.items[leaf].shape) for leaf in graph.leaves]
        results = [gradient and result(gradient, shape) for gradient, shape in gradients]
        return BackwardPass(steps.program(names), new, results)


class KernaryBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, program: Program, *leaves: Tensor) -> tuple[Tensor, ...]:
        outputs = block.launch(program, leaves)
        tensors = [*leaves, *outputs]
        outputs += [leaves[position] for position in block.carried]
        ctx.block, ctx.device = block, leaves[0].device
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[outputs[position] for position in block.constants])
        ctx.save_for_backward(*[tensors[position] for position in block.saved])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        block: Block = ctx.block
        key = tuple(
            None if each is None else each.stride() == layout[1]
            for each, layout in zip(gradients, block.layouts, strict=True)
        )
        if key not in block.backward_passes:
            block.backward_passes[key] = block.backward_pass(key)
        program, new, results = block.backward_passes[key]
        saved, device = ctx.saved_tensors, ctx.device
        tensors: list[Any] = [*saved, *gradients, *[torch.empty(shape, dtype=dtype, device=device) for shape, dtype in new]]
        program.run(DEVICES[device], tensors)
        found = [each and (tensors[each[0]] if each[1] is None else tensors[each[0]].narrow(*each[1])) for each in results]
        if torch.is_grad_enabled():
            found = Final.apply(found, *saved, *gradients)  # type: ignore[no-untyped-call]
        return None, None, *found


class Final(torch.autograd.Function):
    """Under `create_graph`, it stands between a block's gradients and what they depend on."""

    @staticmethod
    def forward(ctx: Any, gradients: list[Tensor | None], *_: Tensor | None) -> tuple[Tensor | None, ...]:
        return tuple(None if each is None else each.detach() for each in gradients)

    @staticmethod
    def backward(ctx: Any, *_: Tensor) -> None:
        raise NotImplementedError("kernary's block cannot be differentiated twice")


# `Function.apply` spends microseconds on functorch, which the caller has ruled out, before it calls this one.
record = super(torch.autograd.Function, KernaryBlock).apply  # type: ignore[misc]
block_of = lru_cache(MOST_BLOCKS)(Block)
