"""What the arguments of several functions share."""

from typing import Literal

import torch
from torch import Tensor

Activation = Literal["silu", "gelu", "gelu_tanh", "squared_relu", "sigmoid"]
Casting = Literal["llama", "gemma"]
Reduction = Literal["mean", "sum", "none"]
KlReduction = Literal["batchmean", "mean", "sum", "none"]


def require_constant(op: str, **arguments: Tensor | float | None) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: `{name}` requires a gradient, but the op gives it none; detach it")


def divisor_tensor(op: str, divisor: Tensor | float | None, data: Tensor) -> Tensor | None:
    if divisor is None:
        return None
    if isinstance(divisor, Tensor):
        return divisor.to(data.device, torch.float32)
    if not 0 <= divisor < float("inf"):
        raise ValueError(f"{op}: `divisor` is {divisor}, but must be finite and at least 0")
    # A fill, unlike a copy from the host, neither waits nor breaks a graph capture.
    return torch.full((), divisor, dtype=torch.float32, device=data.device)
