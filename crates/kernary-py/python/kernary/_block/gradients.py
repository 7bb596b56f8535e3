"""The gradients of a graph's values while a backward pass is listed, and where each is to be written."""

from typing import Any

from .graph import Graph
from .steps import Operand, Steps


class Gradients:
    def __init__(self, graph: Graph, steps: Steps) -> None:
        self.graph, self.steps = graph, steps
        self.found: dict[int, tuple[Operand, float]] = {}
        """Each with a factor, which a product applies at no cost."""
        self.homes: dict[int, Operand] = {}
        """Parts of a joined matrix. Writing a gradient there spares a copy."""

    def __contains__(self, value: int | None) -> bool:
        return value in self.found

    def new(self, value: int, is_dense: bool = False) -> Operand:
        home = None if is_dense else self.homes.pop(value, None)
        item = self.graph.items[value]
        return home or self.steps.new(item.dtype, *(self.graph.matrix_shape(value) if item.shape[1:] else item.shape))

    def add(self, value: int | None, term: Any, scale: float = 1.0, mask: Operand | None = None) -> None:
        if value is None or value not in self.graph.differentiable:
            return
        if value in self.found or mask is not None:
            earlier, total = self.take(value), self.new(value)
            self.steps.add("dropout_add", x=term, y=total, mask=mask, addend=earlier, scale=scale)
            term, scale = total, 1.0
        self.found[value] = term, scale

    def take(self, value: int) -> Any:
        """All of it so far, in the dtype of the value, or None."""
        if value not in self.found:
            return None
        gradient, scale = self.found.pop(value)
        if scale == 1 and gradient.dtype == self.graph.items[value].dtype:
            return gradient
        result = self.new(value)
        self.steps.add("dropout_add", x=gradient, y=result, scale=scale)
        return result

    def join(self, values: list[int]) -> Operand:
        """A matrix whose columns are to hold the gradients of `values`."""
        rows, widths = self.graph.matrix_shape(values[0])[0], [self.graph.items[each].shape[-1] for each in values]
        joined = self.steps.new(self.graph.items[values[0]].dtype, rows, sum(widths))
        self.homes |= zip(values, joined.split(1, widths), strict=True)
        return joined

    def gather(self, values: list[int], joined: Operand) -> list[Operand]:
        """Takes them as the parts of what `join` gave."""
        parts = joined.split(1, [self.graph.items[each].shape[-1] for each in values])
        return [self.steps.copy(self.take(value), part) for value, part in zip(values, parts, strict=True)]
