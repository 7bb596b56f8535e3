"""A mixture of experts behind transformers' interface for them."""

from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from kernary import functional

from .activations import Activation, Gate, find_activation, gate_of
from .checkpointing import as_in_forward_pass
from .decorators import is_decorator
from .guards import RECORD, enclosed, is_plain, is_served
from .probes import SOMETHING_ELSE, Known, Probe, recognized
from .reading import Reading, Unrecognized
from .report import Outcomes
from .rewriting import RewrittenForward
from .stand_ins import StandIn
from .usage import Usage

IMPLEMENTATION = "kernary"
CHOSEN_ON = ("cpu", "cuda")
"""Where `patch` prefers the fused layer to transformers' grouped one with a fused gate."""
GROUPED = moe.grouped_mm_experts_forward
DEFAULTS = {"grouped_mm": GROUPED, "auto": getattr(moe, "auto_experts_forward", None)}
"""What transformers chooses by itself, depending on its release."""
# The sizes of the probe.
EXPERTS, WIDTH, INNER = 3, 8, 16


@dataclass(frozen=True)
class Layer:
    weights: tuple[str, ...]
    options: dict[str, Any]
    """Those of `functional.experts`."""


def has_interface(module: nn.Module) -> bool:
    forward = getattr(type(module), "forward", None)
    return (
        forward is not None
        and is_decorator(forward)
        and any(each is moe.ALL_EXPERTS_FUNCTIONS for each in enclosed(forward))
    )


def find_gate(reading: Reading, module: nn.Module) -> Gate:
    if reading.parameters or reading.projections:
        raise Unrecognized("it has weights")
    return gate_of(reading.specimen(module)._apply_gate, 1)


def find_layer(reading: Reading, module: Any, inner: Known[Any], flags: tuple[tuple[str, bool], ...]) -> Layer:
    """`flags` are all those of the experts, so that the probe sees what one of a later release does."""
    form, settings = inner.form, dict(flags)
    is_gated, has_bias, is_transposed = settings["has_gate"], settings["has_bias"], settings["is_transposed"]
    if is_gated and form.is_swapped:
        raise Unrecognized("its gate follows what it multiplies")
    activation: Activation = form.activation if is_gated else form
    options: dict[str, Any] = {"activation": activation.name, "alpha": activation.alpha, "transposed": is_transposed}
    options |= {"gate": form.layout, **form.options} if is_gated else {"gate": "none"}
    products = {"gate_up_proj": (2 * INNER, WIDTH)} if is_gated else {"up_proj": (INNER, WIDTH)}
    products["down_proj"] = WIDTH, INNER
    shapes: dict[str, tuple[int, ...]] = {
        name: (EXPERTS, k, n) if is_transposed else (EXPERTS, n, k) for name, (n, k) in products.items()
    }
    shapes |= {f"{name}_bias": (EXPERTS, n) for name, (n, _) in products.items() if has_bias}
    choices, specimen = torch.tensor([[0, 1], [2, 0], [1, 2], [0, 2], [2, 1]]), reading.specimen(module)
    code = {"_apply_gate": specimen._apply_gate} if is_gated else {"act_fn": specimen.forward}

    def stock(x: Tensor, scores: Tensor, *weights: Tensor) -> Any:
        experts: Any = SimpleNamespace(
            num_experts=EXPERTS, **settings, **code, **dict(zip(shapes, weights, strict=True))
        )
        return GROUPED(experts, x, choices, scores)

    def fused(x: Tensor, scores: Tensor, *weights: Tensor) -> Tensor:
        return functional.experts(x, choices, scores, *weights, **options)

    probe = Probe(stock, (), [(len(choices), WIDTH), choices.shape, *shapes.values()], is_traced=False)
    if not probe.agrees(fused, floor=1.0):
        raise Unrecognized(SOMETHING_ELSE)
    return Layer(tuple(shapes), options)


class FusedExperts(RewrittenForward):
    """Runs the fused layer, or else the implementation that the model has chosen, with a fused gate."""

    def __init__(self, module: Any, disabled: frozenset[str]) -> None:
        if not has_interface(module):
            raise Unrecognized("it does not use the interface for experts")
        super().__init__(module, disabled)
        self.inner_op = "gated_activation" if module.has_gate else "activation"
        self.known: Known[Any] | None = None
        self.layer: Layer | None = None
        self.flaw: str | None = None
        try:
            subject, method = (module, "_apply_gate") if module.has_gate else (module.act_fn, "forward")
            details = () if module.has_gate else (Usage.of_one(),)
            self.known = recognized(find_gate if module.has_gate else find_activation, subject, *details, method=method)
            flags = tuple((name, each) for name, each in vars(module).items() if type(each) is bool)
            self.layer = recognized(find_layer, subject, self.known, flags, method=method).form
        except Unrecognized as error:
            self.flaw = str(error)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.in_order(args, kwargs) if kwargs else args
        forward = self.current_forward()
        if not self.fuses_gate():
            return forward(self.module, *args, **kwargs)
        is_chosen = len(inputs) == 3 and self.choice_obstacle(inputs[0].device) is None
        result = self.fused_layer(*inputs) if is_chosen else None
        return forward(self.with_fused_gate(), *args, **kwargs) if result is None else result

    def fuses_gate(self) -> bool:
        return self.fuses() and as_in_forward_pass((self.module, "gate"), self.gate_obstacle() is None)

    def gate_obstacle(self) -> str | None:
        if self.known is None:
            return self.flaw
        reading = self.known.reading
        return reading.change(self.module) if self.module.has_gate else reading.obstacle(self.module.act_fn)

    def choice_obstacle(self, device: torch.device) -> str | None:
        chosen = self.module.config._experts_implementation
        if chosen == IMPLEMENTATION:
            return None
        if chosen not in DEFAULTS or moe.ALL_EXPERTS_FUNCTIONS[chosen] is not DEFAULTS[chosen]:
            return f"the model has chosen the implementation {chosen}"
        return None if device.type in CHOSEN_ON else f"transformers' grouped implementation is faster on {device.type}"

    def fused_layer(self, x: Tensor, choices: Tensor, scores: Tensor) -> Tensor | None:
        if self.layer is None or "experts" in self.disabled or not (is_served(x) and x.dim() == 2):
            return None
        if not (is_plain(choices) and is_served(scores) and choices.device == scores.device == x.device):
            return None
        weights = [getattr(self.module, name) for name in self.layer.weights]
        is_cast = torch.is_autocast_enabled(x.device.type)
        if not all(
            is_served(each) and each.device == x.device and (is_cast or each.dtype == x.dtype) for each in weights
        ):
            return None
        return functional.experts(x, choices, scores, *weights, **self.layer.options)

    def with_fused_gate(self) -> Any:
        module, known = self.module, self.known
        if known is None or self.inner_op in self.disabled:
            return module
        name = "_apply_gate" if module.has_gate else "act_fn"
        return StandIn(module, {name: partial(fused_or, known.form, getattr(module, name))})

    def outcomes(self) -> Outcomes:
        device = next(self.module.parameters()).device
        reason = self.gate_obstacle()
        choice = self.choice_obstacle(torch.device("cpu") if device.type == "meta" else device)
        found = self.outcome("experts", reason or choice or self.flaw)
        return found | self.outcome(self.inner_op, reason) if any(found.values()) else found


def fused_or(form: Gate | Activation, stock: Any, x: Tensor) -> Any:
    return form.compute(x) if form.serves(x) else stock(x)


def experts_forward(module: Any, x: Tensor, choices: Tensor, scores: Tensor) -> Any:
    """What `experts_implementation="kernary"` runs. Its first call patches the module."""
    fused = getattr(module, RECORD, None) or patched(module)
    if not (isinstance(fused, FusedExperts) and fused.fuses_gate()):
        return GROUPED(module, x, choices, scores)
    result = fused.fused_layer(x, choices, scores)
    return GROUPED(fused.with_fused_gate(), x, choices, scores) if result is None else result


@torch.compiler.disable  # type: ignore[untyped-decorator]
def patched(module: nn.Module) -> FusedExperts:
    fused = FusedExperts(module, frozenset())
    fused.install()
    return fused
