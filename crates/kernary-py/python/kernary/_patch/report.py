"""What `patch` returns."""

from dataclasses import dataclass

FUSIONS = (
    "block",
    "attention",
    "rms_norm",
    "layer_norm",
    "gated_rms_norm",
    "add_rms_norm",
    "add_layer_norm",
    "gated_activation",
    "activation",
    "rope",
    "experts",
    "linear_cross_entropy",
    "cross_entropy",
    "decode",
)
SWITCHED_OFF = "it was switched off"

Outcomes = dict[str, str | None]
"""Each fusion that was considered in a module, with the reason if it cannot run."""


@dataclass(frozen=True, kw_only=True)
class Fusion:
    """One place in a model where a fused op can stand, in the report of `patch`."""

    op: str
    """The fusion's name, as `disable` takes it."""
    module: str
    """The module's name, as `named_modules` gives it."""
    reason: str | None = None
    """Why the fusion was left out, or None if it was made."""


@dataclass(frozen=True, kw_only=True, repr=False)
class PatchReport:
    """The fusions that `patch` made, and those that it left out. Print it for a summary. See `patch`."""

    architecture: str
    """The name of the model's architecture."""
    replaced: tuple[Fusion, ...]
    """The fusions that were made."""
    left: tuple[Fusion, ...]
    """Those that were not, each with its reason."""

    def __repr__(self) -> str:
        groups: dict[tuple[str, str | None], list[str]] = {}
        for fusion in self.replaced + self.left:
            groups.setdefault((fusion.op, fusion.reason), []).append(fusion.module or "the model")
        lines = [f"{self.architecture}: {len(self.replaced)} replaced, {len(self.left)} left"]
        for (op, reason), (first, *others) in groups.items():
            where = f"{first} and {len(others)} more" if others else first
            lines.append(f"  replaced {op} in {where}" if reason is None else f"  left {op} in {where}: {reason}")
        return "\n".join(lines)
