"""Runs a graph, and gives autograd one node for it. What runs on every call is short, since small steps wait for it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from functools import cached_property, lru_cache, partial
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernary._backend import DEVICES
from kernary._ops.fp8 import E4M3, transposed_shape

from .backward import Backward
from .forward import Forward
from .graph import Graph, Heads, Shape, item_of, strides_of
from .steps import Operand, Program, Steps

# Each kind of block has a few for each length of its input.
MOST_BLOCKS = 1024
Layout = tuple[Shape, Shape, torch.dtype]


def layout_of(flat: Shape, dtype: torch.dtype, heads: Heads | None = None) -> Layout:
    return tuple(heads.shape(flat) if heads else flat), strides_of(flat, heads), dtype


def allocator(device: torch.device) -> Callable[[Shape, Shape, torch.dtype], Tensor]:
    # What torch's own compiled code calls, in a third of the time.
    if device.type == "cuda" and device.index == torch._C._cuda_getDevice():
        return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined, no-any-return]
    return partial(allocate, device)


def allocate(device: torch.device, shape: Shape, strides: Shape, dtype: torch.dtype) -> Tensor:
    return torch.empty_strided(shape, strides, dtype=dtype, device=device)


class BackwardPass(NamedTuple):
    """Its tensors are those that were saved, the outputs' gradients, the `new` ones, their parts, and None."""

    program: Program
    new: list[Layout]
    splits: list[tuple[int, list[int]]]
    """The tensors that hold several gradients, with the rows of each."""
    results: list[int]
    """The gradient of each leaf."""


class Block:
    """A graph's programs. The `carried` leaf is an output too, so that its later gradient is added inside a kernel."""

    def __init__(
        self,
        items: tuple[tuple[Any, ...], ...],
        demanded: tuple[tuple[int, Heads | None], ...],
        carried: int | None,
        is_differentiated: bool,
    ) -> None:
        self.graph = graph = Graph(tuple(item_of(each, is_differentiated) for each in items), demanded)
        self.outputs = list(graph.outputs.items())
        self.carries = carried in graph.differentiable
        returned = graph.outputs | ({carried: None} if carried is not None and self.carries else {})
        made = graph.outputs | dict.fromkeys(graph.kept)
        extras: list[Hashable] = [(part, of) for of in graph.kept_codes for part in ("codes", "scale")]
        extras += [("lse", of) for of in graph.kept_statistics]
        self.names: list[Hashable] = [*graph.leaves, *made, *extras]
        self.layouts = [layout_of(*graph.items[value][:2], heads) for value, heads in made.items()]
        for shape in graph.kept_codes.values():
            self.layouts += [layout_of(transposed_shape(shape), E4M3), layout_of((), torch.float32)]
        self.layouts += [layout_of(graph.statistics_shape(of), torch.float32) for of in graph.kept_statistics]
        self.saved = [position for position, name in enumerate(self.names) if name in graph.saved or name in extras]
        self.returned = [self.names.index(value) for value in returned]
        self.constants = [self.names.index(value) for value in returned if value not in graph.differentiable]
        self.backward_pass = lru_cache(16)(partial(backward_pass, graph, [self.names[i] for i in self.saved], returned))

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
        return self.computing({*self.graph.outputs, *self.graph.kept})

    @cached_property
    def halves(self) -> tuple[Program, Program]:
        """What the backward pass needs, and the rest."""
        kept = self.graph.kept
        return self.computing(kept), self.computing(self.graph.outputs.keys() - kept, kept)

    def run(self, leaves: list[Tensor], is_recomputing: bool) -> Sequence[Tensor]:
        device = leaves[0].device
        new, native = allocator(device), DEVICES[device]
        tensors = leaves + [new(*layout) for layout in self.layouts]
        is_halved = is_recomputing and bool(self.graph.differentiable)
        (self.halves[0] if is_halved else self.whole).run(native, tensors)
        if not self.graph.differentiable:
            return tensors[len(leaves) :]
        outputs: Sequence[Tensor] = record(self, tensors, *leaves)
        # A checkpoint stops its recomputation as the last tensor is saved, which spares a block its last product.
        if is_halved:
            self.halves[1].run(native, tensors)
        return outputs


def backward_pass(
    graph: Graph, saved: list[Hashable], returned: dict[int, Heads | None], *strides: Shape | None
) -> BackwardPass:
    """For gradients with these `strides`, which are None for an output that has none."""
    backward, names, shapes = Backward(graph, steps := Steps()), list(saved), dict[Hashable, Shape | None]()
    for (value, heads), found in zip(returned.items(), strides, strict=True):
        shape, dtype = graph.items[value][:2]
        names.append(name := f"gradient {value}")
        shapes[name] = None if heads else shape
        if found is not None:
            is_dense = found == strides_of(shape, heads)
            backward.gradients.add(value, steps.given(name, dtype, shape, heads, is_dense, is_written=False))
    backward.run()

    new: list[Layout] = []
    cuts: dict[Hashable, set[int]] = defaultdict(set)

    def result(gradient: Operand, shape: Shape) -> Hashable:
        """The name of the tensor that holds it, or that with the row where it starts."""
        buffer, views = gradient.buffer, gradient.views
        is_part = len(views) == 1 and views[0][0] == "narrow" and gradient.is_dense and len(shape) == 2
        whole = buffer.shape if is_part else shape
        if (views and not is_part) or shapes.get(buffer.name, whole) != whole:
            return result(steps.copy(gradient, steps.new(gradient.dtype, *gradient.shape)), shape)
        if buffer.name is None:
            buffer.name, buffer.views = f"result {len(new)}", (("reshape", buffer.shape),)
            shapes[buffer.name] = whole
            names.append(buffer.name)
            new.append(layout_of(whole, buffer.dtype))
        if not is_part:
            return buffer.name
        _, start, rows = views[0][1]
        cuts[buffer.name] |= {0, start, start + rows, whole[0]}
        return buffer.name, start

    gradients = [(backward.gradients.take(leaf), graph.items[leaf].shape) for leaf in graph.leaves]
    results = [gradient and result(gradient, shape) for gradient, shape in gradients]
    bounds = {name: list(pairwise(sorted(rows))) for name, rows in cuts.items()}
    names += [*((name, start) for name, parts in bounds.items() for start, _ in parts), None]
    splits = [(names.index(name), [end - start for start, end in parts]) for name, parts in bounds.items()]
    return BackwardPass(steps.program(names), new, splits, [names.index(each) for each in results])


class KernaryBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, block: Block, tensors: list[Tensor], *_: Tensor) -> tuple[Tensor, ...]:
        ctx.block, ctx.device = block, tensors[0].device
        ctx.set_materialize_grads(False)
        if block.constants:
            ctx.mark_non_differentiable(*[tensors[position] for position in block.constants])
        ctx.save_for_backward(*[tensors[position] for position in block.saved])
        return tuple([tensors[position] for position in block.returned])

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        strides = [None if each is None else each.stride() for each in gradients]
        program, layouts, splits, results = ctx.block.backward_pass(*strides)
        # A hook on saved tensors may give one back with other strides.
        saved, new = [each.contiguous() for each in ctx.saved_tensors], allocator(ctx.device)
        tensors: list[Any] = [*saved, *gradients, *[new(*layout) for layout in layouts]]
        program.run(DEVICES[ctx.device], tensors)
        for position, rows in splits:
            tensors += tensors[position].unsafe_split_with_sizes(rows)
        tensors.append(None)
        found = [tensors[position] for position in results]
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
record: Any = super(torch.autograd.Function, KernaryBlock).apply
block_of = lru_cache(MOST_BLOCKS)(Block)
