"""Activations, softmax and elementwise arithmetic."""

from typing import Literal

import torch
from torch import Tensor

from kernary import _dtypes
from kernary._ops import activations
from kernary.functional._arguments import Activation


def add(a: Tensor, b: Tensor) -> Tensor:
    """`a + b`, broadcast and promoted as in torch.

    >>> add(torch.ones(1, 2), torch.tensor([1.0, 2.0]))
    tensor([[2., 3.]])
    """
    return activations.add(*_operands(a, b))


def multiply(a: Tensor, b: Tensor) -> Tensor:
    """`a * b`, broadcast and promoted as in torch.

    >>> multiply(torch.tensor([2.0, 3.0]), torch.tensor([4.0, 5.0]))
    tensor([ 8., 15.])
    """
    return activations.multiply(*_operands(a, b))


def gelu(x: Tensor, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """GELU, as torch's.

    >>> gelu(torch.tensor([1.0]))
    tensor([0.8413])
    """
    return activations.gelu(x, approximate=approximate)


def squared_relu(x: Tensor) -> Tensor:
    """`relu(x) ** 2`.

    >>> squared_relu(torch.tensor([-1.0, 3.0]))
    tensor([0., 9.])
    """
    return activations.squared_relu(x)


def activation(x: Tensor, *, activation: Activation = "silu", alpha: float = 1.0) -> Tensor:
    """`act(alpha * x) / alpha`. With SiLU and an `alpha` of 1.702, that is CLIP's quick GELU.

    >>> activation(torch.tensor([1.0]), alpha=1.702)
    tensor([0.8458])
    """
    return activations.gated_activation(
        x, None, has_up=False, activation=activation, limit=None, alpha=alpha, up_offset=0.0, clamp_activation=False
    )


def swiglu(gate: Tensor, up: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`. With no `up`, each row of `gate` holds both, the gate first.

    >>> swiglu(torch.tensor([1.0]), torch.tensor([2.0])), swiglu(torch.tensor([1.0, 2.0]))
    (tensor([1.4621]), tensor([1.4621]))
    """
    if up is not None:
        gate, up = _dtypes.promoted(gate, up)
    return activations.swiglu(gate, up)


def geglu(gate: Tensor, up: Tensor | None = None, *, approximate: Literal["none", "tanh"] = "none") -> Tensor:
    """`gelu(gate) * up`. With no `up`, each row of `gate` holds both, the gate first.

    >>> geglu(torch.tensor([1.0]), torch.tensor([1.0]), approximate="tanh")
    tensor([0.8412])
    """
    if up is not None:
        gate, up = _dtypes.promoted(gate, up)
    return activations.geglu(gate, up, approximate=approximate)


def gated_activation(
    gate: Tensor,
    up: Tensor | None = None,
    *,
    activation: Activation = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    clamp_activation: bool = False,
) -> Tensor:
    """`act(alpha * min(gate, limit)) / alpha * (clamp(up, -limit, limit) + up_offset)`, as in gpt-oss and DeepSeek V4.

    With `clamp_activation`, `limit` bounds the activation instead of `gate`. With no `up`, each row of `gate` holds
    both, the gate first.

    >>> gated_activation(torch.tensor([9.0]), torch.tensor([-9.0]), activation="squared_relu", limit=2.0, up_offset=1.0)
    tensor([-4.])
    """
    if up is not None:
        gate, up = _dtypes.promoted(gate, up)
    return activations.gated_activation(
        gate,
        up,
        activation=activation,
        limit=limit,
        alpha=alpha,
        up_offset=up_offset,
        clamp_activation=clamp_activation,
    )


def softmax(x: Tensor, *, dim: int = -1) -> Tensor:
    """Softmax over `dim`. Any but the last dimension costs a copy.

    >>> softmax(torch.tensor([3.0, 3.0, -torch.inf]))
    tensor([0.5000, 0.5000, 0.0000])
    """
    return _softmax(x, dim, log=False)


def log_softmax(x: Tensor, *, dim: int = -1) -> Tensor:
    """The logarithm of `softmax`.

    >>> log_softmax(torch.zeros(2))
    tensor([-0.6931, -0.6931])
    """
    return _softmax(x, dim, log=True)


def _operands(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.shape == b.shape:
        return _dtypes.promoted(a, b)
    # A tensor with no dimensions does not widen the other.
    dtype = (a if b.dim() == 0 else b).dtype if 0 in (a.dim(), b.dim()) else torch.promote_types(a.dtype, b.dtype)
    shape = torch.broadcast_shapes(a.shape, b.shape)
    return a.to(dtype).expand(shape), b.to(dtype).expand(shape)


def _softmax(x: Tensor, dim: int, log: bool) -> Tensor:
    x = _dtypes.widened_by_autocast(x)
    if dim == -1:
        return activations.softmax(x, log=log)
    return activations.softmax(x.transpose(dim, -1), log=log).transpose(dim, -1)
