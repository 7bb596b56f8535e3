"""RMSNorm and LayerNorm: with or without weights, an offset or a gate."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import permutations, product
from typing import Any

import torch
from torch import Tensor, nn

from kernary import functional
from kernary._block import graph

from .forward import FusedForward, positional_names
from .guards import is_plain, is_served
from .partitions import is_managed_by_fsdp
from .probes import SOMETHING_ELSE, Dtypes, Known, Probe, Trace, may_give, recognized
from .reading import Reading, Unrecognized
from .report import Outcomes
from .stretch import Deferred, Stretch, is_waiting

# For code that knows no size. Two, so that nothing matches by the chance of one.
WIDTHS = (24, 56)


@dataclass(frozen=True)
class Norm:
    op: str
    """The function of `kernary.functional`. It takes the module's inputs, then `parameters`, then `options`."""
    parameters: tuple[str, ...]
    options: dict[str, Any]
    width: int | None = None
    """That of the rows, if the code holds a size."""
    dtypes: Dtypes = field(default_factory=dict)
    casts_back: bool = False
    """Whether the code returns its input's dtype even where autocast would run a LayerNorm in f32."""

    def compute(self, *tensors: Tensor) -> Tensor:
        result: Tensor = getattr(functional, self.op)(*tensors, **self.options)
        return result

    def weights(self, module: Any, x: Tensor) -> list[Tensor] | None:
        """Those of `module`, if the kernel serves them with `x`."""
        if not is_served(x) or x.dim() == 0 or (self.width is not None and x.shape[-1] != self.width):
            return None
        weights = [getattr(module, name) for name in self.parameters]
        for each in weights:
            if not is_plain(each) or each.shape != x.shape[-1:] or each.device != x.device:
                return None
        return weights

    def of(self, module: Any, x: Tensor) -> Tensor | None:
        """The module's result, or None if the kernel does not serve this call."""
        weights = self.weights(module, x)
        if weights is None or not may_give(x, self.dtypes.get((x.dtype, *[each.dtype for each in weights]))):
            return None
        y = self.compute(x, *weights)
        return y.to(x.dtype) if self.casts_back and y.dtype != x.dtype else y

    @cached_property
    def settings(self) -> graph.Settings:
        return tuple(self.options.items())

    def deferred(self, stretch: Stretch, module: Any, given: Any) -> Any:
        heads = given.heads if is_waiting(given) else None
        x, weights = (
            given.value if heads else stretch.value_of(given),
            [getattr(module, name) for name in self.parameters],
        )
        if x is None:
            return NotImplemented
        width, wanted = (
            heads.width if heads else x.shape[-1],
            self.dtypes.get((x.dtype, *[each.dtype for each in weights])),
        )
        if not (self.width in (None, width) and may_give(given, wanted)):
            return NotImplemented
        for each in weights:
            if not (stretch.holds(each) and each.shape == (width,)):
                return NotImplemented
        # On a GPU, autocast makes torch's LayerNorm give f32.
        if self.op == "layer_norm" and stretch.autocast and stretch.device.type == "cuda" and not self.casts_back:
            x = stretch.cast(x, torch.float32)
        options = self.op, width, self.settings
        return Deferred(stretch, stretch.layer(x.shape, x.dtype, "norm", (x, *weights, None, None)[:3], options), heads)

    def gated_of(self, module: Any, x: Tensor, gate: Tensor) -> Tensor | None:
        weights = self.weights(module, x)
        if weights is None or not is_plain(gate) or gate.shape != x.shape or gate.device != x.device:
            return None
        wanted = self.dtypes.get((x.dtype, gate.dtype, *[each.dtype for each in weights]))
        return None if wanted is None else self.compute(x, gate, *weights).to(wanted)


def resemblance(module: object) -> str | None:
    """The fusion that its class's name suggests. It only decides what the report says of a norm that is left."""
    names = " ".join(each.__name__ for each in type(module).__mro__)
    if "RMSNorm" in names:
        return "gated_rms_norm" if "Gated" in names else "rms_norm"
    return "layer_norm" if "LayerNorm" in names else None


def known_norm(module: nn.Module, inputs: int) -> Known[Norm]:
    # ZeRO-3 empties a parameter and keeps its shape aside.
    shapes = {tuple(getattr(each, "ds_shape", each.shape)) for each in module.parameters()}
    if module._modules or any(len(shape) != 1 for shape in shapes):
        raise Unrecognized("its weights are not one row each")
    return recognized(find_norm, module, inputs, max(shapes, default=()))


def find_norm(reading: Reading, module: nn.Module, inputs: int, shape: tuple[int, ...]) -> Norm:
    sizes = [value for _, value in reading.settings if type(value) is int]
    shapes = [value for _, value in reading.settings if isinstance(value, tuple) and len(value) == 1]
    (width,) = shapes[0] if shapes else shape if sizes and shape else (None,)
    if len(reading.parameters) > 2:
        raise Unrecognized(SOMETHING_ELSE)
    for names in permutations(reading.parameters):

        def stock(*tensors: Tensor, names: tuple[str, ...] = names) -> Any:
            weights = dict(zip(names, tensors[inputs:], strict=True))
            return reading.specimen(module, **weights).forward(*tensors[:inputs])

        probes = [Probe(stock, [(2, 4, n)] * inputs, [(n,)] * len(names)) for n in ([width] if width else WIDTHS)]
        probe = probes[-1]
        groups = [n for size in sizes if width and size > 0 and width % size == 0 for n in (size, width // size)]
        for norm in candidates(probe.trace, names, [1, *groups] if inputs == 2 else []):
            if all(each.agrees(norm.compute) for each in probes):
                if norm.op != "layer_norm":
                    castings = [replace(norm, options={**norm.options, "casting": each}) for each in ("llama", "gemma")]
                    norm = min(castings, key=lambda each: probe.mismatches(each.compute))
                dtypes = probe.dtypes(norm.compute, range(inputs + len(names)))
                return replace(norm, width=width, dtypes=dtypes, casts_back=casts_back(probe))
    raise Unrecognized(SOMETHING_ELSE)


def candidates(trace: Trace, names: tuple[str, ...], groups: list[int]) -> Iterator[Norm]:
    """A norm with a gate has `groups` to try."""
    if trace.names.isdisjoint({"mean", "sum", "var", "var_mean", "native_layer_norm", "_fused_rms_norm"}):
        return
    for eps in [*(each for each in trace.terms if each > 0), 0.0]:
        if not groups:
            yield Norm("layer_norm", names, {"eps": eps})
        for offset in [0.0, *trace.terms] if len(names) == 1 else [] if names else [0.0]:
            options = {"eps": eps, "offset": offset}
            if not groups:
                yield Norm("rms_norm", names, options)
            for activation, is_first, count in product(("silu", "sigmoid"), (False, True), groups):
                gating = {"activation": activation, "norm_before_gate": is_first, "groups": count}
                yield Norm("gated_rms_norm", names, options | gating)


def casts_back(probe: Probe) -> bool:
    inputs = probe.inputs([torch.bfloat16] * len(probe.samples))
    with Trace() as trace:
        probe.stock(*inputs)
    return "_to_copy" in trace.names


class FusedNorm(FusedForward):
    def __init__(self, module: nn.Module, disabled: frozenset[str]) -> None:
        self.inputs = 2 if len(positional_names(type(module).forward)) == 2 else 1
        self.known = known_norm(module, self.inputs)
        super().__init__(module, disabled)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        tensors = self.in_order(args, kwargs) if kwargs else args
        if len(tensors) == self.inputs and self.fuses():
            norm = self.known.form
            result = norm.of(self.module, *tensors) if self.inputs == 1 else norm.gated_of(self.module, *tensors)
            if result is not None:
                return result
        return self.unfused(*args, **kwargs)

    def defer(self, stretch: Stretch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        tensors = self.in_order(args, kwargs) if kwargs else args
        if len(tensors) != 1 or self.inputs != 1 or not stretch.fuses(self):
            return NotImplemented
        return self.known.form.deferred(stretch, self.module, tensors[0])

    def obstacle(self) -> str | None:
        return self.known.reading.change(self.module)

    def outcomes(self) -> Outcomes:
        # Outside a forward, FSDP shows only a shard of the weight.
        odd = [] if is_managed_by_fsdp(self.module) else [p for p in self.module.parameters() if not is_plain(p)]
        return self.outcome(self.known.form.op, f"its weight is a {type(odd[0]).__name__}" if odd else None)
