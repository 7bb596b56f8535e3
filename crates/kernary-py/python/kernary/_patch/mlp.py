"""The gated activation of a block's MLP. Its projections are called as modules, so their adapters and hooks run."""

from collections.abc import Collection
from typing import Any, Literal

from torch import nn
from transformers import activations

from kernary import functional

from .forward import FusedForward
from .guards import are_alike, bypass_obstacle, is_served, library_forwards

GELUS: dict[type[nn.Module], Literal["none", "tanh"]] = {
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
}
ACTIVATIONS = library_forwards(nn.SiLU, activations.SiLUActivation, *GELUS)


class FusedMlp(FusedForward):
    op = "gated_activation"
    class_suffix = "MLP"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.is_active() or self.obstacle() is not None:
            return self.unfused(*args, **kwargs)
        mlp, row = self.module, self.architecture
        activation = getattr(mlp, row.activation)
        gate = getattr(mlp, row.gate)(args[0])
        up = None if row.up is None else getattr(mlp, row.up)(args[0])
        if not is_served(gate) or not (up is None or are_alike(gate, up)):
            gate, up = gate.chunk(2, dim=-1) if up is None else (gate, up)
            gated = activation(gate) * up
        elif type(activation) in GELUS:
            gated = functional.geglu(gate, up, approximate=GELUS[type(activation)])
        else:
            gated = functional.swiglu(gate, up)
        return mlp.down_proj(gated)

    def vocabulary(self) -> Collection[str | None]:
        row = self.architecture
        return (row.gate, row.up or "chunk", row.activation, "down_proj")

    def obstacle(self) -> str | None:
        name = self.architecture.activation
        reason = bypass_obstacle(getattr(self.module, name), ACTIVATIONS)
        return None if reason is None else f"{name} {reason}"
