"""The output layer as it was in one forward pass, to be run later or never."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

PROBES = 8

Step = tuple[str, Any]
"""What a model does to its logits after the product: a method of a tensor or one of `ROWS`, and its argument."""
ARITHMETIC = ("mul", "div", "tanh")
ROWS = ("index", "flatten")


def replayed(logits: Tensor, steps: Sequence[Step]) -> Tensor:
    for name, argument in steps:
        if name in ROWS:
            logits = logits[argument] if name == "index" else logits.reshape(-1, logits.shape[-1])
        else:
            logits = getattr(logits, name)() if argument is None else getattr(logits, name)(argument)
    return logits


def dtype_after(steps: Sequence[Step], dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if any(name == "float" for name, _ in steps) else dtype


def scale_and_softcap(steps: Sequence[Step]) -> tuple[float, float | None] | None:
    """The options of the fused losses that take these steps, if there are any."""
    before, after = 1.0, None
    for name, argument in steps:
        if name == "tanh":
            if after is not None:
                return None
            after = 1.0
        elif name in ARITHMETIC:
            if not isinstance(argument, int | float) or not 0 < argument < float("inf"):
                return None
            factor = argument if name == "mul" else 1 / argument
            before, after = (before * factor, None) if after is None else (before, after * factor)
    return (before, None) if after is None else (before * after, after)


class Head:
    """Gives the logits of that pass, or refuses.

    A write through `.data` leaves no trace, and a copy of the weight would be as large as the logits. So the weight is
    known by its `fingerprint`, which is None if it is a copy that nobody else can write.
    """

    def __init__(self, dtype: torch.dtype, steps: Sequence[Step], fingerprint: Tensor | None = None) -> None:
        self.product_dtype, self.steps, self.fingerprint = dtype, steps, fingerprint
        self.dtype = dtype_after(steps, dtype)

    def logits(self, hidden: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        if not torch.compiler.is_compiling() and self.has_changed(weight):
            raise RuntimeError(
                "patch: `logits` was first read after the weight of `lm_head` had changed. Read it before the "
                "optimizer's step, or call the model with `skip_logits=False`."
            )
        bias = None if bias is None else bias.to(self.product_dtype)
        with torch.autocast(hidden.device.type, enabled=False):
            logits = nn.functional.linear(hidden.to(self.product_dtype), weight.to(self.product_dtype), bias)
        return replayed(logits, self.steps)

    def has_changed(self, weight: Tensor) -> bool:
        if (then := self.fingerprint) is None:
            return False
        # Offloading frees a weight by shrinking its storage.
        if not weight.untyped_storage().nbytes() or weight.dim() != 2:
            return True
        now = fingerprint_of(weight)
        if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
            return True
        return not torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)


def fingerprint_of(weight: Tensor) -> Tensor:
    """Each class's logits for a few fixed inputs. A change that moves none of them is lost in the logits' rounding."""
    return (opaque_product if torch.compiler.is_compiling() else product)(weight.detach())


def product(weight: Tensor) -> Tensor:
    # A chirp serves as noise, and needs no generator.
    noise = torch.logspace(3, 5, PROBES * weight.shape[1], dtype=torch.float32, device=weight.device).sin_()
    # Autocast leaves a call with `out` alone.
    return torch.mm(weight, noise.to(weight.dtype).view(PROBES, -1).T, out=weight.new_empty(len(weight), PROBES))


# The compiler's own product would round differently from the one that it is compared with.
opaque_product = torch.library.custom_op("kernary::fingerprint", product, mutates_args=())
opaque_product.register_fake(lambda weight: weight.new_empty(weight.shape[0], PROBES))
