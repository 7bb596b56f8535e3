"""The steps that compute a graph's values. A value is made when it is first asked for, so both passes use this."""

from collections.abc import Collection, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from kernary._ops.fp8 import E4M3, transposed_shape

from .graph import Codes, Graph, Layer, Leaf
from .steps import Buffer, Fp8, Operand, Steps


class Adapters(NamedTuple):
    """LoRA adapters that read the same input: all those of sibling products, unless each has its own dropout."""

    products: tuple[int, ...]
    ranks: tuple[int, ...]
    a: Operand
    """Their first matrices, one below the other."""


class Forward:
    """The caller has tensors for the leaves and for the values in `given`, and gets those in `written`."""

    def __init__(
        self, graph: Graph, steps: Steps, given: Collection[int], written: Collection[int], keeps_codes: bool
    ) -> None:
        self.graph, self.steps, self.given, self.written, self.keeps_codes = graph, steps, given, written, keeps_codes
        self.values: dict[int, Operand] = {}
        self.codes, self.adapters, self.through_a = (
            cache(self.cast_codes),
            cache(self.join_adapters),
            cache(self.apply_a),
        )

    def __getitem__(self, value: int | None) -> Any:
        if value is None:
            return None
        if value not in self.values:
            item = self.graph.items[value]
            if isinstance(item, Leaf):
                self.values[value] = self.steps.given(value, item.dtype, item.shape, None, item.is_contiguous, False)
            elif value in self.given:
                self.values[value] = self.tensor(value, is_written=False)
            else:
                self.values[value] = getattr(self, item.kind)(value, item)
        return self.values[value]

    def tensor(self, value: int, is_written: bool) -> Operand:
        layer = self.graph.layers[value]
        return self.steps.given(value, layer.dtype, layer.shape, self.graph.outputs.get(value), True, is_written)

    def new(self, value: int) -> Operand:
        if value in self.written:
            return self.tensor(value, is_written=True)
        return self.steps.new(self.graph.items[value].dtype, *self.graph.matrix_shape(value))

    def is_unmade(self, value: int) -> bool:
        return value in self.graph.layers and value not in self.values and value not in self.given

    def product(self, value: int, layer: Layer, y: Operand | None = None, **epilogue: Any) -> Operand:
        steps, (x, weight, bias, a, b, _), y = self.steps, layer.inputs, y or self.new(value)
        siblings = tuple(self.graph.siblings(value))
        if a is not None:
            (adapters,) = (each for each in self.adapters(siblings) if value in each.products)
            low = self.through_a(adapters)[1].split(1, adapters.ranks)[adapters.products.index(value)]
            term = steps.linear(low, steps.cast(self[b], layer.dtype), layer.dtype, alpha=layer.options.scaling)
            epilogue["addend"] = term
        if not layer.options.is_fp8:
            return steps.linear(self[x], steps.cast(self[weight], layer.dtype), y, bias=self[bias], **epilogue)
        inputs, weights = self.codes(x, False), self.codes(siblings, False)
        own = weights.codes.split(0, self.widths(siblings))[siblings.index(value)]
        epilogue |= {"x_scale": inputs.scale, "weight_scale": weights.scale, "fast_accumulation": True}
        # The vendor's FP8 product adds no bias to a result in f32.
        if bias is None or y.dtype != torch.float32:
            return steps.linear(inputs.codes, own, y, bias=self[bias], **epilogue)
        return steps.copy(steps.linear(inputs.codes, own, torch.bfloat16, bias=self[bias], **epilogue), y)

    def widths(self, values: Sequence[int]) -> list[int]:
        return [self.graph.items[each].shape[-1] for each in values]

    def cast_codes(self, of: Codes, transposed: bool) -> Fp8:
        graph, steps = self.graph, self.steps
        if transposed and of in graph.kept_codes:
            return self.kept_codes(of, None, is_written=False)
        matrices = [of] if isinstance(of, int) else [graph.layers[each].inputs[1] for each in of]
        shape = sum(graph.matrix_shape(each)[0] for each in matrices), graph.items[matrices[0]].shape[-1]
        result = steps.new_fp8(E4M3, shape, not transposed, transposed)
        if self.keeps_codes and of in graph.kept_codes:
            result = self.kept_codes(of, result.codes, is_written=True)
        activation = None if transposed else graph.plain_activation(matrices[0])
        if not (activation and self.is_unmade(matrices[0]) and graph.is_private(matrices[0])):
            return steps.quantized([self[each] for each in matrices], 0, result)
        gate, up = (self[each] for each in graph.layers[matrices[0]].inputs)
        steps.add("gated_activation_fp8", gate=gate, up=up, y=result.codes, y_scale=result.scale, activation=activation)
        return result

    def kept_codes(self, of: Codes, codes: Operand | None, is_written: bool) -> Fp8:
        layouts = {"codes": (transposed_shape(self.graph.kept_codes[of]), E4M3), "scale": ((), torch.float32)}
        buffers = [Buffer(shape, dtype, (name, of), (), is_written) for name, (shape, dtype) in layouts.items()]
        return Fp8(codes, *(Operand(each, each.shape) for each in buffers))

    def join_adapters(self, siblings: tuple[int, ...]) -> list[Adapters]:
        layers, by_mask = self.graph.layers, dict[object, tuple[int, ...]]()
        for each in siblings:
            _, _, _, a, _, mask = layers[each].inputs
            if a is not None:
                by_mask[mask] = (*by_mask.get(mask, ()), each)
        found = []
        for products in by_mask.values():
            matrices = [self[layers[each].inputs[3]] for each in products]
            stacked = self.steps.stacked(matrices, layers[products[0]].dtype)
            found.append(Adapters(products, tuple(each.shape[0] for each in matrices), stacked))
        return found

    def apply_a(self, adapters: Adapters) -> tuple[Operand, Operand]:
        """The adapters' input after dropout, and its product with their first matrices."""
        layer = self.graph.layers[adapters.products[0]]
        x, mask = self[layer.inputs[0]], self[layer.inputs[5]]
        if mask is not None:
            x, whole = self.steps.new(x.dtype, *x.shape), x
            self.steps.add("dropout_add", x=whole, y=x, mask=mask, scale=layer.options.mask_scale)
        return x, self.steps.linear(x, adapters.a, layer.dtype)

    def absorbs_product(self, layer: Layer) -> bool:
        """Whether the product that is this sum's branch can add the residual."""
        graph, (branch, residual, mask) = self.graph, layer.inputs
        if graph.kind(branch) != "product" or not graph.is_private(branch) or mask is not None:
            return False
        product = graph.layers[branch]
        _, _, bias, a, _, _ = product.inputs
        # An adapter's term takes the place of the addend, and would be lost if it were rounded with the residual.
        return (
            a is None
            and (bias is None or (layer.options == 1 and not (product.options.is_fp8 and layer.dtype.itemsize > 2)))
            and (residual is None or graph.items[residual].dtype == layer.dtype)
        )

    def sum(self, value: int, layer: Layer) -> Operand:
        (branch, residual, mask), y = layer.inputs, self.new(value)
        if self.absorbs_product(layer):
            return self.product(branch, self.graph.layers[branch], y, addend=self[residual], alpha=layer.options)
        self.steps.add("dropout_add", x=self[branch], y=y, mask=self[mask], addend=self[residual], scale=layer.options)
        return y

    def norm(self, value: int, layer: Layer) -> Operand:
        graph, steps, (x, *parameters), (op, width, settings) = self.graph, self.steps, layer.inputs, layer.options
        y = self.new(value)
        slots = dict(zip(("weight", "bias"), (steps.beside(y, self[each]) for each in parameters), strict=True))
        slots |= settings
        if not graph.is_of_heads(value) and self.is_unmade(x) and self.is_plain_sum(total := graph.layers[x]):
            terms = {"x": self[total.inputs[0]], "residual": self[total.inputs[1]], "branch_scale": total.options}
            self.values[x] = self.new(x)
            steps.add(f"add_{op}", sum=self.values[x], y=y, **terms, **slots)
        else:
            steps.add(op, x=self.in_rows(self[x], width), y=self.in_rows(y, width), **slots)
        return y

    def is_plain_sum(self, layer: Layer) -> bool:
        if layer.kind != "sum" or layer.inputs[1] is None or layer.inputs[2] is not None or self.absorbs_product(layer):
            return False
        return all(self.graph.items[each].dtype == layer.dtype for each in layer.inputs[:2])

    def in_rows(self, matrix: Operand, width: int) -> Operand:
        rows, whole = matrix.shape
        return matrix if width == whole else self.steps.dense(matrix).reshape(rows * whole // width, width)

    def gate(self, value: int, layer: Layer) -> Operand:
        (gate, up), y = layer.inputs, self.new(value)
        self.steps.add("gated_activation", gate=self[gate], up=self[up], y=y, **dict(layer.options))
        return y

    def rope(self, value: int, layer: Layer) -> Operand:
        turned = {each: self.new(each) for each in (value, *filter(self.is_unmade, self.graph.partner(value)))}
        self.turn(layer, [(self[self.graph.layers[each].inputs[0]], y) for each, y in turned.items()], backward=False)
        self.values |= turned
        return turned[value]

    def turn(self, layer: Layer, pairs: list[tuple[Operand, Operand]], backward: bool) -> None:
        """Each of one or two `pairs` is a matrix and its result."""
        head_width, table_width, settings = layer.options
        slots = dict(settings, backward=backward)
        for name, table in zip(("cos", "sin"), layer.inputs[1:], strict=True):
            entries = self.steps.beside(pairs[0][0], self[table]).reshape(*self.graph.items[table].shape)
            slots[name] = entries.narrow(2, 0, table_width)
        for name, (x, y) in zip("qk", pairs, strict=False):
            flat = (*layer.shape[:-1], x.shape[1])
            slots[name], slots[f"{name}_out"] = x.heads(flat, head_width), y.heads(flat, head_width)
        self.steps.add("rope", **slots)

    def attention(self, value: int, layer: Layer) -> Operand:
        y, is_kept = self.new(value), value in self.graph.kept_statistics
        lse = self.statistics(value, is_written=True) if is_kept else None
        self.steps.add("attention", y=self.heads(layer, value, y), lse=lse, **self.attention_inputs(layer))
        return y

    def heads(self, attention: Layer, value: int, matrix: Operand) -> Operand:
        return matrix.heads(self.graph.items[value].shape, attention.options.head_width)

    def attention_inputs(self, layer: Layer) -> dict[str, Any]:
        *heads, ranges = layer.inputs
        slots = {name: self.heads(layer, each, self[each]) for name, each in zip("qkv", heads, strict=True)}
        key_ranges = None if ranges is None else self[ranges].reshape(*self.graph.items[ranges].shape)
        return dict(layer.options.settings, key_ranges=key_ranges, **slots)

    def statistics(self, attention: int, is_written: bool) -> Operand:
        shape = self.graph.statistics_shape(attention)
        return Operand(Buffer(shape, torch.float32, ("lse", attention), (), is_written), shape)

    def cast(self, value: int, layer: Layer) -> Operand:
        return self.steps.copy(self[layer.inputs[0]], self.new(value))

    def columns(self, value: int, layer: Layer) -> Operand:
        part: Operand = self[layer.inputs[0]].narrow(1, layer.options, layer.shape[-1])
        return self.steps.copy(part, self.new(value)) if value in self.written else part
