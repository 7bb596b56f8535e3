"""The backward pass of the products that share an input."""

from typing import Any

import torch

from kernary._ops.fp8 import E5M2

from .forward import Adapters, Forward
from .gradients import Gradients
from .steps import Fp8, Operand


class Siblings:
    """`input_gradient` comes first, and `weight_gradients` once the input has been made again."""

    def __init__(self, forward: Forward, gradients: Gradients, products: list[int]) -> None:
        self.forward, self.gradients, self.graph, self.steps = forward, gradients, forward.graph, forward.steps
        self.products, self.first = products, self.graph.layers[products[0]]
        self.x: int = self.first.inputs[0]
        self.is_fp8: bool = self.first.options.is_fp8
        # A norm of each head needs its gradient dense, and copying that costs what joining saves.
        has_head_norms = any(self.graph.is_of_heads(user) for each in products for user in self.graph.users[each])
        is_joined = len(products) > 1 and not self.is_fp8 and not has_head_norms
        self.joined = gradients.join(products) if is_joined else None
        self.parts: list[Operand] = []
        self.alpha = 1.0
        self.codes: Fp8 | None = None
        self.low_gradients: list[tuple[Adapters, Operand]] = []

    def inputs(self, position: int) -> list[Any]:
        return [self.graph.layers[each].inputs[position] for each in self.products]

    def trains(self, position: int) -> bool:
        return not self.graph.differentiable.isdisjoint(self.inputs(position))

    def is_fp8_alone(self) -> bool:
        """Whether nothing reads their input or gradients in 16 bits."""
        return self.is_fp8 and not self.trains(2) and all(each is None for each in self.inputs(3))

    def new_codes(self, is_read: bool = True) -> Fp8:
        """For their gradients."""
        shape = self.graph.matrix_shape(self.x)[0], sum(self.forward.widths(self.products))
        self.codes = self.steps.new_fp8(E5M2, shape, is_read, self.trains(1))
        return self.codes

    def collect(self) -> bool:
        """Takes the gradients of those that have one, and says whether any has."""
        if self.codes is not None:
            return True
        gradients, count = self.gradients, len(self.products)
        self.products = [each for each in self.products if each in gradients]
        if not self.products:
            return False
        if self.joined is not None and len(self.products) == count:
            self.parts = gradients.gather(self.products, self.joined)
        elif count == 1 and not self.trains(2) and gradients.found[self.products[0]][0].dtype == self.first.dtype:
            only, self.alpha = gradients.found.pop(self.products[0])
            self.parts = [only]
        else:
            self.joined, self.parts = None, [gradients.take(each) for each in self.products]
        for bias, dy in zip(self.inputs(2), self.parts, strict=True):
            if bias in self.graph.differentiable:
                self.steps.add("column_sum", x=dy, y=(dbias := gradients.new(bias)))
                gradients.add(bias, dbias)
        needs_dx = self.x in self.graph.differentiable
        if self.is_fp8 and (needs_dx or self.trains(1)):
            self.steps.quantized(self.parts, 1, self.new_codes(needs_dx))
        for adapters in self.forward.adapters(tuple(self.products)):
            self.low_gradients.append((adapters, self.through_b(adapters)))
        return True

    def through_b(self, adapters: Adapters) -> Operand:
        joined = self.steps.new(self.first.dtype, self.parts[0].shape[0], sum(adapters.ranks))
        for product, dlow in zip(adapters.products, joined.split(1, adapters.ranks), strict=True):
            layer = self.graph.layers[product]
            b = self.steps.cast(self.forward[layer.inputs[4]], layer.dtype)
            dy = self.parts[self.products.index(product)]
            self.steps.linear(dy, b.T, dlow, alpha=self.alpha * layer.options.scaling)
        return joined

    def input_gradient(self) -> None:
        graph, steps, gradients, target = self.graph, self.steps, self.gradients, self.x
        if target not in graph.differentiable:
            return
        # The product gives f32 as easily, and can then add what has reached that value already.
        if graph.kind(target) == "cast" and graph.items[graph.layers[target].inputs[0]].dtype == torch.float32:
            target = graph.layers[target].inputs[0]
        terms: list[tuple[Operand, Operand, dict[str, Any]]] = []
        for adapters, dlow in self.low_gradients:
            layer = graph.layers[adapters.products[0]]
            if (mask := self.forward[layer.inputs[5]]) is None:
                terms.append((dlow, adapters.a.T, {}))
            else:
                gradients.add(target, steps.linear(dlow, adapters.a.T, dlow.dtype), layer.options.mask_scale, mask)
        for dy, weight, slots in terms + self.factors():
            earlier = gradients.take(target)
            gradients.add(target, steps.linear(dy, weight, gradients.new(target), addend=earlier, **slots))

    def factors(self) -> list[tuple[Operand, Operand, dict[str, Any]]]:
        """Of the products whose sum is the gradient of the input."""
        slots: dict[str, Any] = {"alpha": self.alpha}
        if self.codes is not None:
            codes = self.forward.codes(tuple(self.products), True)
            return [
                (self.codes.codes, codes.transposed, slots | {"x_scale": self.codes.scale, "weight_scale": codes.scale})
            ]
        dtype, weights = self.first.dtype, [self.forward[each] for each in self.inputs(1)]
        # The weights are copied anew in each pass. That pays if it moves less than passing the sum on would.
        if self.joined and (
            weights[0].dtype != dtype or 2 * self.joined.shape[1] < (len(weights) - 1) * self.joined.shape[0]
        ):
            return [(self.joined, self.steps.stacked(weights, dtype).T, slots)]
        return [(dy, self.steps.cast(weight, dtype).T, slots) for dy, weight in zip(self.parts, weights, strict=True)]

    def weight_gradients(self, x_codes: Fp8 | None = None) -> None:
        graph, steps, gradients = self.graph, self.steps, self.gradients
        for adapters, dlow in self.low_gradients:
            self.adapter_gradients(adapters, dlow)
        if not self.trains(1):
            return
        weights, widths = self.inputs(1), self.forward.widths(self.products)
        slots: dict[str, Any] = {"alpha": self.alpha}
        if self.codes is None:
            x, joined, parts = self.forward[self.x].T, self.joined and self.joined.T, [each.T for each in self.parts]
        else:
            x_codes = x_codes or self.forward.codes(self.x, True)
            x, joined, parts = x_codes.transposed, self.codes.transposed, self.codes.transposed.split(0, widths)
            slots |= {"x_scale": self.codes.scale, "weight_scale": x_codes.scale}
        dtype = graph.items[weights[0]].dtype
        if joined and graph.differentiable.issuperset(weights):
            results = steps.linear(joined, x, dtype, **slots).split(0, widths)
        else:
            wanted = [(dy, each in graph.differentiable) for dy, each in zip(parts, weights, strict=True)]
            results = [steps.linear(dy, x, dtype, **slots) if is_wanted else dy for dy, is_wanted in wanted]
        for weight, result in zip(weights, results, strict=True):
            gradients.add(weight, result)

    def adapter_gradients(self, adapters: Adapters, dlow: Operand) -> None:
        graph, steps, layers = self.graph, self.steps, [self.graph.layers[each] for each in adapters.products]
        if graph.differentiable.isdisjoint(each for layer in layers for each in layer.inputs[3:5]):
            return
        x, low = self.forward.through_a(adapters)
        das = steps.linear(dlow.T, x.T, graph.items[layers[0].inputs[3]].dtype).split(0, adapters.ranks)
        for product, layer, da, own in zip(adapters.products, layers, das, low.split(1, adapters.ranks), strict=True):
            (a, b), dy = layer.inputs[3:5], self.parts[self.products.index(product)]
            self.gradients.add(a, da)
            if b in graph.differentiable:
                alpha = self.alpha * layer.options.scaling
                self.gradients.add(b, steps.linear(dy.T, own.T, graph.items[b].dtype, alpha=alpha))
