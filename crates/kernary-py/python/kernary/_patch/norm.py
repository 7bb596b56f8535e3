"""RMSNorm, wherever in the model it stands."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from kernary import functional

from .forward import FusedForward
from .guards import Function, is_plain, is_served, origin


class FusedNorm(FusedForward):
    op = "rms_norm"
    class_suffix = "RMSNorm"

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and self.serves(args[0]):
            return functional.rms_norm(args[0], self.module.weight, **self.options())
        return self.unfused(*args, **kwargs)

    def vocabulary(self) -> Collection[str | None]:
        casts = ("dtype", "to", "torch", "float", "float32", "type_as")
        return (*casts, "pow", "mean", "rsqrt", "_norm", "weight", self.architecture.norm_eps)

    def recognises(self, forward: Function) -> bool:
        # Gemma's forward leaves the work to `_norm`, which a subclass may override.
        helper = getattr(type(self.module), "_norm", forward)
        return super().recognises(forward) and origin(helper) == self.architecture.source

    def serves(self, x: Tensor) -> bool:
        weight = self.module.weight
        if not (self.is_active() and is_served(x) and is_plain(weight)):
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
