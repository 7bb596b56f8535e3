"""Activations, alone or as the gate of a product."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any, Literal

from torch import Tensor, nn

from kernary import functional
from kernary._block.graph import Settings

from .forward import FusedForward
from .guards import Function, are_alike, is_served
from .probes import SOMETHING_ELSE, Dtypes, Probe, Trace, recognized
from .reading import Reading, Unrecognized
from .report import Outcomes
from .stretch import Deferred, Stretch, is_waiting
from .usage import Usage

Name = Literal["silu", "gelu", "gelu_tanh", "squared_relu"]
Layout = Literal["apart", "halves", "interleaved"]
APPROXIMATIONS: dict[str, Literal["none", "tanh"]] = {"gelu": "none", "gelu_tanh": "tanh"}
SHAPE = (2, 4, 56)


@dataclass(frozen=True)
class Activation:
    name: Name
    alpha: float = 1.0
    """SiLU is `x * sigmoid(alpha * x)`."""
    dtypes: Dtypes = field(default_factory=dict)

    def compute(self, x: Tensor) -> Tensor:
        if self.name == "silu":
            return functional.activation(x, activation="silu", alpha=self.alpha)
        if self.name == "squared_relu":
            return functional.squared_relu(x)
        return functional.gelu(x, approximate=APPROXIMATIONS[self.name])

    def serves(self, x: Tensor) -> bool:
        return is_served(x) and is_row_major(x) and self.dtypes.get((x.dtype,)) == x.dtype

    def limits(self) -> list[float]:
        return [0.0] if self.name == "squared_relu" else []


@dataclass(frozen=True)
class Gate:
    """`activation(gate) * up`, with the further `options` of `functional.gated_activation`."""

    activation: Activation
    options: dict[str, Any] = field(default_factory=dict)
    layout: Layout = "apart"
    """Whether `gate` and `up` are two tensors, or how they lie in the rows of one."""
    is_swapped: bool = False
    """Whether `up` comes first."""
    dtypes: Dtypes = field(default_factory=dict)

    def compute(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        if self.layout == "interleaved":
            gate, up = gate[..., ::2], gate[..., 1::2]
        if self.is_swapped:
            up, gate = gate.chunk(2, -1) if up is None else (gate, up)
        name, alpha = self.activation.name, self.activation.alpha
        if self.options or alpha != 1 or name == "squared_relu":
            return functional.gated_activation(gate, up, activation=name, alpha=alpha, **self.options)
        if name == "silu":
            return functional.swiglu(gate, up)
        return functional.geglu(gate, up, approximate=APPROXIMATIONS[name])

    @cached_property
    def settings(self) -> Settings:
        return ("activation", self.activation.name), ("alpha", self.activation.alpha), *self.options.items()

    def deferred(self, stretch: Stretch, *inputs: Any) -> Deferred | None:
        """As `compute`, for inputs that are not computed yet."""
        if not all(is_waiting(each) and not each.heads for each in inputs) or self.layout == "interleaved":
            return None
        gate, up = inputs[0].value, inputs[-1].value
        if (gate.shape, gate.dtype) != (up.shape, up.dtype) or self.dtypes.get((gate.dtype,)) != gate.dtype:
            return None
        if self.layout == "halves":
            if gate.shape[-1] % 2:
                return None
            half = gate.shape[-1] // 2
            gate, up = (stretch.columns(up, start, half).value for start in (0, half))
        elif len(inputs) == 1:
            up = None
        return stretch.gate(*((up, gate) if self.is_swapped else (gate, up)), self.settings)

    def serves(self, gate: Tensor, up: Tensor | None = None) -> bool:
        if not is_served(gate) or not is_row_major(gate) or self.dtypes.get((gate.dtype,)) != gate.dtype:
            return False
        return self.layout != "apart" and gate.shape[-1] % 2 == 0 if up is None else are_alike(gate, up)


def is_row_major(x: Tensor) -> bool:
    """The kernels' results are, while torch's keep their input's order in memory, on which a later `view` may rely."""
    return x.dim() > 0 and (x.is_contiguous() or all(x.stride(i) >= x.stride(i + 1) for i in range(x.dim() - 1)))


def activations(trace: Trace) -> Iterator[Activation]:
    names: tuple[Name, ...] = ("silu", "gelu", "gelu_tanh", "squared_relu")
    yield from map(Activation, names)
    yield from (Activation("silu", alpha) for alpha in trace.factors if alpha > 0)


def find_activation(reading: Reading, callee: Any, usage: Usage) -> Activation:
    if reading.parameters or reading.projections:
        raise Unrecognized("it has weights")
    specimen = reading.specimen(callee)
    probe = Probe(lambda x: usage.call(specimen.forward if reading.methods else specimen, x), [SHAPE])
    for activation in activations(probe.trace):
        if probe.agrees(activation.compute, activation.limits()):
            return replace(activation, dtypes=probe.dtypes(activation.compute, [0]))
    raise Unrecognized(SOMETHING_ELSE)


def gate_of(stock: Function, inputs: int) -> Gate:
    """What `stock` computes of a gate and what it multiplies, which are one tensor or two."""
    probe = Probe(stock, [SHAPE] * inputs)
    trace = probe.trace
    layouts: tuple[Layout, ...] = ("apart",) if inputs == 2 else ("halves", "interleaved")
    limits = sorted(trace.limits - {0.0})[:1]
    clamps = [{"limit": limit, **where} for limit in limits for where in ({}, {"clamp_activation": True})] or [{}]
    offsets = [{}, *({"up_offset": each} for each in trace.terms)]
    if probe.outputs[0].shape[-1] * 2 == SHAPE[-1] * inputs:
        for offset, clamp, swap, layout, activation in product(
            offsets, clamps, (False, True), layouts, activations(trace)
        ):
            gate = Gate(activation, clamp | offset, layout, swap)
            if probe.agrees(gate.compute, limits + activation.limits()):
                return replace(gate, dtypes=probe.dtypes(gate.compute, [0] * inputs))
    raise Unrecognized(SOMETHING_ELSE)


class FusedActivation(FusedForward):
    """For one that no rewritten forward calls, as in a `Sequential`."""

    def __init__(self, module: nn.Module, disabled: frozenset[str]) -> None:
        self.known = recognized(find_activation, module, Usage.of_one())
        super().__init__(module, disabled)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self.fuses() and self.known.form.serves(args[0]):
            return self.known.form.compute(args[0])
        return self.unfused(*args, **kwargs)

    def obstacle(self) -> str | None:
        return self.known.reading.change(self.module)

    def outcomes(self) -> Outcomes:
        return self.outcome("activation", None)
