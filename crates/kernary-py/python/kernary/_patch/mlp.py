"""The gated activation of a block's MLP. Its projections are called as modules, so their adapters and hooks run."""

from collections.abc import Collection
from typing import Any, Literal

from torch import Tensor, nn
from transformers import activations

from kernary import functional
from kernary._ops.activations import geglu, swiglu

from .architectures import Architecture
from .forward import FusedForward
from .guards import are_alike, bypass_obstacle, is_served
from .proofs import Proof, agree, call_of, is_same_function, proved

GELUS: dict[type[nn.Module], Literal["none", "tanh"]] = {
    activations.GELUActivation: "none",
    activations.GELUTanh: "tanh",
}
ACTIVATIONS = (nn.SiLU, activations.SiLUActivation, *GELUS)


class Activation:
    """What is known of one class of them."""

    def __init__(self, cls: type[nn.Module]) -> None:
        specimen = cls()
        # A GELU keeps its function in the instance.
        self.function = vars(specimen).get("act")

        def fused(gate: Tensor, up: Tensor) -> Tensor:
            return geglu(gate, up, approximate=GELUS[cls]) if cls in GELUS else swiglu(gate, up)

        def probe() -> bool:
            return agree(lambda gate, up: specimen.forward(gate) * up, fused, (4, 16), (4, 16))

        self.proof: Proof = proved(cls, [*call_of(cls), *([(nn.functional, "gelu")] if cls in GELUS else [])], probe)

    def obstacle_in(self, module: nn.Module) -> str | None:
        if self.function is not None and not is_same_function(module.act, self.function):
            return "its function was replaced"
        return self.proof.obstacle_in(module)


class FusedMlp(FusedForward):
    op = "gated_activation"
    class_suffix = "MLP"

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        self.activations = {cls: Activation(cls) for cls in ACTIVATIONS}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or kwargs or not self.fuses():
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
        activation = getattr(self.module, name)
        if reason := bypass_obstacle(activation, self.activations):
            return f"{name} {reason}"
        reason = self.activations[type(activation)].obstacle_in(activation)
        return None if reason is None else f"in {name}, {reason}"
