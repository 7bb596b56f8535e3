"""The steps of a graph's backward pass. A gradient that has reached a value is added inside the next kernel."""

from typing import Any

import torch

from kernary._ops.fp8 import E4M3

from .forward import Forward
from .gradients import Gradients
from .graph import Graph, Layer
from .products import Siblings
from .steps import Operand, Steps


class Backward:
    def __init__(self, graph: Graph, steps: Steps) -> None:
        self.graph, self.steps = graph, steps
        self.forward, self.gradients = Forward(graph, steps, graph.kept, (), False), Gradients(graph, steps)
        products = [each for each in graph.layers if graph.kind(each) == "product"]
        self.siblings = {
            first: Siblings(self.forward, self.gradients, graph.siblings(first))
            for first in products
            if graph.siblings(first)[0] == first
        }
        self.waiting: dict[int, Siblings] = {}
        """Products whose input is a gate, which gives its result again along with its gradients."""
        self.pieces = {each: pieces for each in graph.layers if (pieces := self.tiling(each))}
        self.wholes = {each: self.gradients.join(pieces) for each, pieces in self.pieces.items()}

    def tiling(self, value: int) -> list[int]:
        """Its slices in order, if they cover it exactly."""
        layers, end = self.graph.layers, 0
        pieces = [each for each in self.graph.users[value] if layers[each].kind == "columns"]
        pieces.sort(key=lambda each: layers[each].options)
        for each in pieces:
            end = end + layers[each].shape[-1] if end == layers[each].options else -1
        return pieces if end == layers[value].shape[-1] else []

    def run(self) -> None:
        graph, gradients = self.graph, self.gradients
        for value, layer in reversed(graph.layers.items()):
            if value in self.siblings:
                self.products(self.siblings[value])
            elif layer.kind == "columns":
                self.columns(value, layer)
            elif layer.kind != "product" and value in gradients:
                getattr(self, layer.kind)(value, layer)

    def products(self, siblings: Siblings) -> None:
        if not siblings.collect():
            return
        siblings.input_gradient()
        if self.graph.kind(siblings.x) == "gate" and siblings.x in self.gradients and siblings.x not in self.waiting:
            self.waiting[siblings.x] = siblings
        else:
            siblings.weight_gradients()

    def gate(self, value: int, layer: Layer) -> None:
        graph, forward, gradients, (gate, up) = self.graph, self.forward, self.gradients, layer.inputs
        after, inputs = self.waiting.pop(value, None), [each for each in layer.inputs if each is not None]
        before = self.siblings.get(min(inputs))
        slots = {"gate": forward[gate], "up": forward[up], "dy": gradients.take(value)}
        is_alone = all(len(graph.users[each]) == 1 and each not in gradients for each in inputs)
        if (
            is_alone
            and graph.plain_activation(value)
            and before
            and sorted(inputs) == before.products
            and all(each.is_fp8_alone() for each in (before, after) if each)
        ):
            return self.gate_in_fp8(value, before, after, slots)
        results = [gradients.new(each) for each in inputs]
        if after and any(map(after.trains, (1, 3, 4))) and forward.is_unmade(value):
            slots["y"] = forward.values[value] = forward.new(value)
        slots |= zip(("dgate", "dup"), results, strict=False)
        self.steps.add("gated_activation_backward", **slots, **dict(layer.options))
        for each, result in zip(inputs, results, strict=True):
            gradients.add(each, result)
        if after:
            after.weight_gradients()

    def gate_in_fp8(self, value: int, before: Siblings, after: Siblings | None, slots: dict[str, Any]) -> None:
        layer, (codes, transposed, scale), y = self.graph.layers[value], before.new_codes(), None
        width = layer.shape[-1]
        for name, each in zip(("dgate", "dup"), layer.inputs, strict=True):
            if each is not None:
                start = before.products.index(each) * width
                slots[name] = codes.narrow(1, start, width)
                slots[f"{name}_transposed"] = transposed and transposed.narrow(0, start, width)
        if after and after.trains(1):
            y = self.steps.new_fp8(E4M3, self.graph.matrix_shape(value), False, True)
            slots |= {"y_transposed": y.transposed, "y_scale": y.scale}
        activation = self.graph.plain_activation(value)
        self.steps.add("gated_activation_fp8_backward", gradient_scale=scale, activation=activation, **slots)
        if after:
            after.weight_gradients(y)

    def norm(self, value: int, layer: Layer) -> None:
        graph, forward, gradients, steps = self.graph, self.forward, self.gradients, self.steps
        (x, weight, bias), (op, width, settings) = layer.inputs, layer.options
        rows, dy = (forward.in_rows(each, width) for each in (forward[x], gradients.take(value)))
        slots = dict(settings, dy=dy, weight=steps.beside(rows, forward[weight]))
        results: dict[int, Operand] = {}
        for name, each in (("dweight", weight), ("dbias", bias)):
            if each in graph.differentiable:
                is_served = graph.items[each].dtype in (rows.dtype, torch.float32)
                slots[name] = results[each] = gradients.new(each) if is_served else steps.new(torch.float32, width)
        earlier = None if graph.is_of_heads(value) else gradients.take(x)
        results[x] = gradients.new(x, is_dense=graph.is_of_heads(value))
        if earlier is None:
            steps.add(f"{op}_backward", x=rows, dx=forward.in_rows(results[x], width), **slots)
        else:
            steps.add(f"add_{op}_backward", sum=rows, dsum=earlier, dresidual=results[x], **slots)
        for each, result in results.items():
            gradients.add(each, result)

    def rope(self, value: int, layer: Layer) -> None:
        graph, gradients = self.graph, self.gradients
        turned = [value, *(each for each in graph.partner(value) if each in gradients)]
        sources = [graph.layers[each].inputs[0] for each in turned]
        pairs = [(gradients.take(each), gradients.new(source)) for each, source in zip(turned, sources, strict=True)]
        self.forward.turn(layer, pairs, backward=True)
        for source, (_, result) in zip(sources, pairs, strict=True):
            gradients.add(source, result)

    def attention(self, value: int, layer: Layer) -> None:
        forward, gradients, inputs = self.forward, self.gradients, layer.inputs[:3]
        matrices = {"y": (value, forward[value]), "dy": (value, gradients.take(value))}
        results = [(each, gradients.new(each)) for each in inputs]
        matrices |= zip(("dq", "dk", "dv"), results, strict=True)
        slots = {name: forward.heads(layer, *each) for name, each in matrices.items()}
        lse = forward.statistics(value, is_written=False)
        self.steps.add("attention_backward", lse=lse, **slots, **forward.attention_inputs(layer))
        for each, result in results:
            gradients.add(each, result)

    def sum(self, value: int, layer: Layer) -> None:
        (branch, residual, mask), gradient = layer.inputs, self.gradients.take(value)
        self.gradients.add(residual, gradient)
        self.gradients.add(branch, gradient, layer.options, self.forward[mask])

    def cast(self, value: int, layer: Layer) -> None:
        self.gradients.add(layer.inputs[0], *self.gradients.found.pop(value))

    def columns(self, value: int, layer: Layer) -> None:
        """The first slice of a value stands for all, since by then each has its gradient."""
        graph, gradients, whole = self.graph, self.gradients, layer.inputs[0]
        pieces = [each for each in graph.users[whole] if graph.kind(each) == "columns"]
        if value != pieces[0]:
            return
        if whole in self.pieces and all(each in gradients for each in pieces):
            gradients.gather(self.pieces[whole], self.wholes[whole])
            return gradients.add(whole, self.wholes[whole])
        for each in (each for each in pieces if each in gradients):
            piece, padded = graph.layers[each], self.steps.new(layer.dtype, *graph.matrix_shape(whole))
            self.steps.add("fill", dst=padded, value=0.0)
            self.steps.copy(gradients.take(each), padded.narrow(1, piece.options, piece.shape[-1]))
            gradients.add(whole, padded)
