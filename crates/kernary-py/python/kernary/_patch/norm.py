"""RMSNorm, wherever in the model it stands."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from kernary import functional
from kernary._ops import norms

from .architectures import Architecture
from .forward import FusedForward
from .guards import is_plain, is_served
from .proofs import agree, blank, call_of, proved


class FusedNorm(FusedForward):
    op = "rms_norm"
    class_suffix = "RMSNorm"

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        cls, row, eps = type(module), architecture, 0.5

        def stock(x: Tensor, weight: Tensor) -> Any:
            return cls.forward(blank(cls, weight=weight, **{row.norm_eps: eps}), x)

        def fused(x: Tensor, weight: Tensor) -> Tensor:
            return norms.rms_norm(x, weight, eps=eps, offset=row.norm_offset, casting=row.norm_casting)

        self.proof = proved(cls, call_of(cls), lambda: agree(stock, fused, (2, 3, 8), (8,)))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self.fuses() and self.serves(args[0]):
            return functional.rms_norm(args[0], self.module.weight, **self.options())
        return self.unfused(*args, **kwargs)

    def vocabulary(self) -> Collection[str | None]:
        casts = ("dtype", "to", "torch", "float", "float32", "type_as")
        return (*casts, "pow", "mean", "rsqrt", "_norm", "weight", self.architecture.norm_eps)

    def obstacle(self) -> str | None:
        return self.proof.obstacle_in(self.module)

    def serves(self, x: Tensor) -> bool:
        weight = self.module.weight
        if not (is_served(x) and is_plain(weight)):
            return False
        if weight.device != x.device or weight.shape != x.shape[-1:]:
            return False
        if weight.dtype == x.dtype:
            return True
        # Llama's norm gives f32 for an f32 weight and the kernel does not. Under autocast the next product rounds it.
        keeps_dtype = self.architecture.norm_casting == "gemma" or torch.is_autocast_enabled(x.device.type)
        return weight.dtype == torch.float32 and keeps_dtype

    def options(self) -> dict[str, Any]:
        row = self.architecture
        return {"eps": getattr(self.module, row.norm_eps), "offset": row.norm_offset, "casting": row.norm_casting}
