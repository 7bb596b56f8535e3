"""A gated MLP as a whole. Its projections are called as modules, so their adapters and hooks run."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn

from .activations import SHAPE, Gate, gate_of
from .forward import FusedForward
from .probes import SOMETHING_ELSE, Trace, recognized, sample
from .reading import Reading, Unrecognized
from .report import Outcomes
from .stand_ins import StandIn
from .stretch import Stretch


@dataclass(frozen=True)
class Mlp:
    """`down(gate(*(up(x) for up in ups)))`. Strings name submodules."""

    ups: tuple[str, ...]
    gate: Gate
    down: str


def between(module: Any, ups: tuple[str, ...], down: str, *projected: Tensor) -> Any:
    """What the module's own code makes of its projections' results. It gets no input, so it can use none."""
    stubs: dict[str, Any] = {name: partial(lambda y, _: y, y) for name, y in zip(ups, projected, strict=True)}
    return type(module).forward(StandIn(module, {**stubs, down: lambda gated: gated}), None)


def find_mlp(reading: Reading, module: nn.Module) -> Mlp:
    if reading.parameters or len(reading.projections) not in (2, 3):
        raise Unrecognized(SOMETHING_ELSE)
    x, results = sample(*SHAPE), {name: sample(*SHAPE) for name in reading.projections}
    calls: list[tuple[str, bool]] = []

    def project(name: str, argument: Tensor) -> Tensor:
        calls.append((name, argument is x))
        return results[name]

    specimen = reading.specimen(module, **{name: partial(project, name) for name in results})
    with Trace():
        y = specimen.forward(x)
    ups, down = tuple(name for name, _ in calls[:-1]), calls[-1][0]
    is_in_order = calls == [*((name, True) for name in ups), (down, False)] and sorted([*ups, down]) == sorted(results)
    if not is_in_order or y is not results[down] or y._version or x._version:
        raise Unrecognized(SOMETHING_ELSE)
    return Mlp(ups, gate_of(partial(between, reading.specimen(module), ups, down), len(ups)), down)


class FusedMlp(FusedForward):
    def __init__(self, module: nn.Module, disabled: frozenset[str]) -> None:
        self.known = recognized(find_mlp, module)
        super().__init__(module, disabled)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.in_order(args, kwargs) if kwargs else args
        if len(inputs) != 1 or not self.fuses():
            return self.unfused(*args, **kwargs)
        if "block" not in self.disabled and (stretch := Stretch.begin(inputs[0])):
            return stretch.end(self.within(stretch, inputs[0]))
        module, mlp = self.module, self.known.form
        return getattr(module, mlp.down)(self.gated([getattr(module, name)(inputs[0]) for name in mlp.ups]))

    def gated(self, projected: Sequence[Tensor]) -> Any:
        mlp = self.known.form
        is_served = mlp.gate.serves(*projected)
        return mlp.gate.compute(*projected) if is_served else between(self.module, mlp.ups, mlp.down, *projected)

    def defer(self, stretch: Stretch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        inputs = self.in_order(args, kwargs) if kwargs else args
        return self.within(stretch, inputs[0]) if len(inputs) == 1 and stretch.fuses(self) else NotImplemented

    def within(self, stretch: Stretch, x: Any) -> Any:
        module, mlp = self.module, self.known.form
        projected = tuple([stretch.call(getattr(module, name), x) for name in mlp.ups])
        gated = mlp.gate.deferred(stretch, *projected) or self.gated(stretch.tensors(projected))
        return stretch.call(getattr(module, mlp.down), gated)

    def obstacle(self) -> str | None:
        return self.known.reading.change(self.module)

    def outcomes(self) -> Outcomes:
        return self.outcome("gated_activation", self.obstacle())
