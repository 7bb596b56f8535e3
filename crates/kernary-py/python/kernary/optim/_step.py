"""A step across devices and ranks. Rust plans each device's part, and this adds up their norms in between."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from kernary import _native
from kernary._backend import DEVICES
from kernary.optim import _state
from kernary.optim._sharding import Sharding
from kernary.optim._state import Group, State

Slots = dict[str, Any]


class Batch:
    """Parameters of one place that share their settings. `_native.Step` reads it."""

    def __init__(self, group: Group, slots: Slots) -> None:
        self.group, self.slots, self.amsgrad = group, slots, bool(group["amsgrad"])
        self.is_pure_bf16, self.rounding_seed = _state.is_pure_bf16(group), _state.rounding_seed(group)
        self.params: list[Tensor] = []
        self.entries: list[tuple[Tensor, Tensor, State | None, Tensor | None]] = []
        """This rank's part of each parameter, of its gradient, of its state and of its 16-bit copy."""


@dataclass
class Place:
    """The parameters that share a device and a sharding. `_native.Step` reads the tensors."""

    device: torch.device
    sharding: Sharding | None
    batches: list[Batch] = field(default_factory=list)
    grad_norm: Tensor | None = None
    measures_norm: bool = False
    trust_ratios: Tensor | None = None
    squares: Tensor | None = None
    ordered: list[Tensor] = field(default_factory=list)
    """The parameter of each trust ratio."""

    def floats(self, shape: tuple[int, ...], value: float) -> Tensor:
        return torch.full(shape, value, dtype=torch.float32, device=self.device)

    def plan(self, op: str, earlier_batches: int, refit: Callable[[Tensor, Group], State]) -> _native.Step:
        params = [param for batch in self.batches for param in batch.params]
        if op == "lamb":
            # A step that is skipped leaves these as they are.
            self.trust_ratios = self.floats((len(params),), 1.0)
            self.squares = self.floats((len(params), 2), 0.0) if self.sharding and self.sharding.dims else None

        refitted: dict[Tensor, State] = {}

        def local_state(batch: int, entry: int) -> State:
            param = self.batches[batch].params[entry]
            # A parameter that is listed twice has one state.
            if param not in refitted:
                refitted[param] = refit(param, self.batches[batch].group)
            return refitted[param] if self.sharding is None else _state.local(op, refitted[param], param)

        step = _native.Step(DEVICES[self.device], op, self.batches, earlier_batches, self, local_state)
        self.ordered = [params[index] for index in step.order()]
        return step


def run(
    op: str,
    places: list[Place],
    refit: Callable[[Tensor, Group], State],
    found_inf: Tensor | None,
    all_grads: Iterable[Tensor] | None,
) -> None:
    """Queues nothing until every place's part is checked. Clipping is by the norm of `all_grads`, if they are given."""
    every_slots = [batch.slots for place in places for batch in place.batches]
    clips = any(slots["max_grad_norm"] is not None and "grad_norm" not in slots for slots in every_slots)
    steps, earlier_batches = [], 0
    for place in places:
        place.grad_norm = place.floats((), 0.0) if clips or found_inf is not None else None
        place.measures_norm = clips and all_grads is None
        steps.append(place.plan(op, earlier_batches, refit))
        earlier_batches += len(place.batches)

    for step in steps:
        step.prepare()
    norms = [place.grad_norm for place in places if place.grad_norm is not None]
    if clips and (all_grads is not None or len(places) > 1 or places[0].sharding is not None):
        parts = map(_whole_norm, norms, places) if all_grads is None else _norms_by_device(all_grads)
        total = torch.stack([part.to(norms[0].device) for part in parts]).norm()
        for norm in norms:
            norm.copy_(total)
    if found_inf is not None:
        # The kernel skips a step whose norm is not finite.
        for norm in norms + [slots["grad_norm"] for slots in every_slots if "grad_norm" in slots]:
            norm.masked_fill_(found_inf.to(norm.device).reshape(()) != 0, math.inf)
    for place, step in zip(places, steps, strict=True):
        if place.sharding is not None and place.squares is not None:
            step.measure()
            place.sharding.add_up(place.squares)
        step.update()


def _whole_norm(norm: Tensor, place: Place) -> Tensor:
    return norm if place.sharding is None else place.sharding.add_up(norm.square()).sqrt()


def _norms_by_device(grads: Iterable[Tensor]) -> Iterable[Tensor]:
    by_device = defaultdict(list)
    for grad in grads:
        by_device[grad.device].append(grad)
    for device, its_grads in by_device.items():
        norm = torch.empty((), dtype=torch.float32, device=device)
        DEVICES[device].run("grad_norm", grads=its_grads, norm=norm)
        yield norm
