"""RoPE's tables. The kernel reads half of each, so it takes only those that are known to repeat it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .architectures import Architecture
from .forward import FusedForward
from .guards import Function, has_hooks
from .proofs import blank, call_of, proved


class RepeatingTables(NamedTuple):
    """Casts and moves of a block's arguments keep this type. Whoever makes tables of their own passes a plain tuple."""

    cos: Tensor
    sin: Tensor


def has_repeating_tables(*arguments: object) -> bool:
    return RepeatingTables in [type(each) for each in arguments]


def was_written(table: Tensor) -> bool:
    """Whether it is known to have been changed in place since the rotary embedding made it."""
    return not (torch.compiler.is_compiling() or table.is_inference()) and table._version > 0


class MarkedTables(FusedForward):
    op = "rope"
    class_suffix = "RotaryEmbedding"

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        cls = type(module)

        def probe() -> bool:
            specimen: Any = blank(cls)
            self.target(architecture).__init__(specimen, architecture.member("Config")())
            tables = cls.forward(specimen, torch.zeros(1, dtype=torch.float32), torch.arange(5)[None])
            halves = [each.chunk(2, -1) for each in tables]
            return len(halves) == 2 and all(torch.allclose(first, second, atol=1e-6) for first, second in halves)

        self.proof = proved(cls, call_of(cls), probe)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        tables = self.unfused(*args, **kwargs)
        return RepeatingTables(*tables) if self.fuses() else tables

    def recognises(self, forward: Function) -> bool:
        """The forward runs as it is, so the proof is all that is needed."""
        return True

    def obstacle(self) -> str | None:
        if has_hooks(self.module):
            return "a hook may change the tables"
        return self.proof.obstacle_in(self.module)
