"""Runs a graph, and gives autograd one node for it."""

from collections.abc import Collection, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernary._backend import DEVICES

from .backward import Backward
from .forward import E4M3, Forward
from .graph import Graph, Heads, Layer, Leaf, Shape, strides_of
from .steps import Operand, Program, Steps, transposed_shape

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
        self,
        items: tuple[tuple[Any, ...], ...],
        demanded: tuple[tuple[int, Heads | None], ...],
        carried: int | None,
        is_differentiated: bool,
    ) -> None:
        named = [Layer(*each) if len(each) == len(Layer._fields) else Leaf(*each[:3], each[3] and is_differentiated) for each in items]
        self.graph = graph = Graph(tuple(named), demanded)
        carried = carried if carried in graph.differentiable else None
        codes = [(part, of) for of in graph.kept_codes for part in ("codes", "scale")]
        self.names = [*graph.leaves, *graph.outputs, *codes]
        self.saved = [position for position, name in enumerate(self.names) if name in graph.saved or name in codes]
        self.returned = graph.outputs | ({} if carried is None else {carried: None})
        self.carried = [] if carried is None else [graph.leaves.index(carried)]
        self.constants = [position for position, value in enumerate(self.returned) if value not in graph.differentiable]
        self.strides = [strides_of(named[value].shape, heads) for value, heads in self.returned.items()]
        self.layouts = [
            (heads.shape(named[value].shape) if heads else named[value].shape, strides, named[value].dtype)
            for (value, heads), strides in zip(graph.outputs.items(), self.strides, strict=False)
        ]
        for shape in map(transposed_shape, graph.kept_codes.values()):
            self.layouts += [(shape, strides_of(shape, None), E4M3), ((), (), torch.float32)]
        self.backward_passes: dict[tuple[bool | None, ...], BackwardPass] = {}

    def computing(self, values: Collection[int], given: Collection[int] | None = None) -> Program:
        """Unless it is `given` what is kept, it keeps the codes too."""
        forward = Forward(self.graph, Steps(), given or (), values, keeps_codes=given is None)
        # A later value may make an earlier one on the way, as a norm does its sum.
        for value in sorted(values, reverse=True):
            forward[value]
        for of in self.graph.kept_codes if given is None else ():
            forward.codes(of, False)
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
        device, layouts = leaves[0].device, self.layouts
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
        made = block.launch(program, leaves)
        tensors, outputs = [*leaves, *made], made[: len(block.graph.outputs)] + [leaves[each] for each in block.carried]
        ctx.block, ctx.device = block, leaves[0].device
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*[outputs[position] for position in block.constants])
        ctx.save_for_backward(*[tensors[position] for position in block.saved])
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        block: Block = ctx.block
        key = tuple(
            None if each is None else each.stride() == strides
            for each, strides in zip(gradients, block.strides, strict=True)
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
