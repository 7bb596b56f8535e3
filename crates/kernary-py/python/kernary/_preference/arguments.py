"""What the losses ask of their arguments. Nothing here reads a value from the device."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Tokens(NamedTuple):
    """The tokens that count in a batch of `[sequences, positions]`. The rest may hold anything, even NaN."""

    op: str
    kept: Tensor

    @classmethod
    def of(cls, op: str, log_probs: Tensor, mask: Tensor, name: str = "mask") -> "Tokens":
        if not isinstance(log_probs, Tensor):
            raise TypeError(f"{op}: `log_probs` is a {type(log_probs).__name__}, but must be a tensor")
        if log_probs.dim() != 2:
            raise ValueError(f"{op}: `log_probs` has shape {list(log_probs.shape)}, but needs [sequences, positions]")
        require_flags(op, name, mask, log_probs.shape)
        return cls(op, mask)

    def masked(self, values: Tensor) -> Tensor:
        return torch.where(self.kept, values.to(torch.promote_types(values.dtype, torch.float32)), 0)

    def constant(self, name: str, values: Tensor) -> Tensor:
        """An argument that has a value for each token, masked."""
        require_constant(self.op, name, values, self.kept.shape)
        return self.masked(values)

    def sums(self, values: Tensor) -> Tensor:
        return self.masked(values).sum(-1)

    def means(self, values: Tensor) -> Tensor:
        return self.sums(values) / self.kept.sum(-1).clamp(min=1)

    def mean(self, values: Tensor) -> Tensor:
        return self.masked(values).sum() / self.kept.sum().clamp(min=1)


def batch_mean(values: Tensor) -> Tensor:
    """As for the other losses, a mean of nothing is 0."""
    return values.sum() / max(len(values), 1)


def require_constant(op: str, name: str, tensor: Tensor, *shapes: Sequence[int]) -> None:
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{op}: `{name}` is a {type(tensor).__name__}, but must be a tensor")
    if tensor.shape not in shapes:
        needed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{op}: `{name}` has shape {list(tensor.shape)}, but needs {needed}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{op}: `{name}` requires a gradient, but must be a constant; detach it")


def require_flags(op: str, name: str, tensor: Tensor, shape: Sequence[int]) -> None:
    """Labels and log-probabilities have a mask's shape, and must not pass for one."""
    require_constant(op, name, tensor, shape)
    if tensor.dtype != torch.bool:
        raise ValueError(f"{op}: `{name}` is {tensor.dtype}, but must be torch.bool")


def require(op: str, holds: bool, name: str, value: object, need: str) -> None:
    if not holds:
        raise ValueError(f"{op}: `{name}` is {value!r}, but must be {need}")


def require_positive(op: str, **options: float) -> None:
    for name, value in options.items():
        require(op, 0 < value < math.inf, name, value, "positive and finite")


def require_not_negative(op: str, **options: float) -> None:
    for name, value in options.items():
        require(op, 0 <= value < math.inf, name, value, "finite and at least 0")


def require_among(op: str, name: str, value: str, choices: Collection[str]) -> None:
    require(op, value in choices, name, value, "one of " + ", ".join(choices))


def require_unset_unless(op: str, loss_type: str, users: Collection[str], **options: object) -> None:
    """For the options that only some loss types use."""
    for name, value in options.items():
        if value is not None and loss_type not in users:
            raise ValueError(f"{op}: `{name}` is set, but the loss type is {loss_type}; it is for {', '.join(users)}")
