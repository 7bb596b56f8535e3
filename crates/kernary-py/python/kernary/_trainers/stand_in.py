"""Standing in for an autograd function of TRL, on patched models alone.

TRL runs a model's decoder and then a function of its own on the head's weight, and has no hook for that. Only the
function is replaced. Masks, scales, losses and metrics remain TRL's code.
"""

import inspect
import sys
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from kernary._patch.guards import is_served, is_transformed
from kernary._patch.marks import fuses_head

from .agreement import disagreement

Results = tuple[Tensor | None, ...]
Probe = tuple[Callable[..., Results], Sequence[tuple[int, ...]]]
"""A function of a head and of tensors, and the shapes of those."""

signature_of = cache(inspect.signature)


@dataclass(frozen=True, kw_only=True)
class StandIn:
    op: str
    module: str
    name: str
    """The global of `module` through which TRL calls its function."""
    caller: str
    variable: str
    """Where `caller`, a function of TRL, holds the model. A weight that was gathered does not show whose it is."""
    fused: Callable[..., Results | None]
    """It takes the arguments of TRL's `forward` by name, and gives None for a call that it does not serve."""
    probes: Callable[[], Iterator[Probe]]

    def installed(self) -> Any:
        return getattr(sys.modules.get(self.module), self.name, None)

    def install(self) -> None:
        stock = self.installed()
        if not hasattr(stock, "forward"):
            return

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def apply(*args: Any, **kwargs: Any) -> Any:
            if fuses_head(self.calling_model()) and not is_transformed() and flaw() is None:
                tensors = (each for each in (*args, *kwargs.values()) if isinstance(each, Tensor))
                is_fit = all(is_served(each) for each in tensors if each.is_floating_point())
                if is_fit and (results := self.answer(stock, *args, **kwargs)) is not None:
                    return results
            return stock.apply(*args, **kwargs)

        @cache
        def flaw() -> str | None:
            if (found := self.flaw_in(stock)) is not None:
                warnings.warn(f"kernary leaves this release of TRL its own {stock.__name__}: {found}", stacklevel=2)
            return found

        members = {"apply": staticmethod(apply), "flaw": staticmethod(flaw)}
        setattr(sys.modules[self.module], self.name, type(stock.__name__, (stock,), members))

    def obstacle(self) -> str | None:
        flaw: Callable[[], str | None] | None = getattr(self.installed(), "flaw", None)
        return f"TRL has no {self.name}" if flaw is None else flaw()

    def calling_model(self) -> Any:
        for frame, _ in traceback.walk_stack(sys._getframe(1)):
            if frame.f_code.co_name == self.caller:
                return frame.f_locals.get(self.variable)
        return None

    def answer(self, stock: Any, *args: Any, **kwargs: Any) -> Results | None:
        """An argument that `fused` does not know must have its default, as it has in the probes."""
        signature, known = signature_of(stock.forward), signature_of(self.fused).parameters
        call = signature.bind(None, *args, **kwargs)
        call.apply_defaults()
        _, *arguments = call.arguments.items()
        if any(name not in known and value is not signature.parameters[name].default for name, value in arguments):
            return None
        return self.fused(**{name: value for name, value in arguments if name in known})

    def flaw_in(self, stock: Any) -> str | None:
        def compared(head: Callable[..., Any], probe: Callable[..., Results], *tensors: Tensor) -> tuple[Tensor, ...]:
            # A probe differentiates every result, so each gets a place in the graph.
            anchor = 0 * tensors[0].sum()
            return tuple(anchor if each is None else anchor + each for each in probe(head, *tensors))

        theirs, ours = partial(compared, stock.apply), partial(compared, partial(self.answer, stock))
        flaws = (disagreement(partial(theirs, probe), partial(ours, probe), shapes) for probe, shapes in self.probes())
        # Under ZeRO-3, TRL would try to gather the probes' weights.
        with mock.patch("transformers.integrations.deepspeed.is_deepspeed_zero3_enabled", lambda: False):
            return next(filter(None, flaws), None)
