"""The norms, with the parameters of torch's own or else of Liger's, so that state dicts travel both ways."""

import torch
from torch import Tensor

from kernary import functional


def _over_trailing(name: str, shape: tuple[int, ...], x: Tensor) -> Tensor:
    """`x` with its normalized dimensions as one."""
    if x.shape[-len(shape) :] != shape:
        raise ValueError(f"{name}: `x` has shape {list(x.shape)}, but must end in {list(shape)}")
    return x.flatten(-len(shape))


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()


def _shaped_like(x: Tensor, y: Tensor) -> Tensor:
    return y if y.dim() == x.dim() else y.view(x.shape)


class RMSNorm(torch.nn.RMSNorm):
    """`torch.nn.RMSNorm`, with the `offset` and `casting` of `functional.rms_norm`.

    `eps` is torch's, f32's machine epsilon, unless given. The weight starts at `1 - offset`, so a new layer only
    normalizes.

    >>> RMSNorm(2, eps=0.0, offset=1.0)(torch.tensor([2.0, -2.0])).tolist()
    [1.0, -1.0]
    """

    def __init__(
        self,
        normalized_shape: int | list[int] | torch.Size,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        offset: float = 0.0,
        casting: functional.Casting = "llama",
    ) -> None:
        self.offset, self.casting = offset, casting
        super().__init__(normalized_shape, eps, elementwise_affine, device, dtype)

    def reset_parameters(self) -> None:
        if self.elementwise_affine:
            torch.nn.init.constant_(self.weight, 1 - self.offset)

    def forward(self, x: Tensor) -> Tensor:
        rows = _over_trailing("rms_norm", self.normalized_shape, x)
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        y = functional.rms_norm(rows, _flat(self.weight), eps=eps, offset=self.offset, casting=self.casting)
        return _shaped_like(x, y)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, offset={self.offset}, casting={self.casting}"


class LayerNorm(torch.nn.LayerNorm):
    """`torch.nn.LayerNorm`.

    >>> LayerNorm(2, eps=0.0)(torch.tensor([1.0, 3.0])).tolist()
    [-1.0, 1.0]
    """

    def forward(self, input: Tensor) -> Tensor:
        rows = _over_trailing("layer_norm", self.normalized_shape, input)
        return _shaped_like(input, functional.layer_norm(rows, _flat(self.weight), _flat(self.bias), eps=self.eps))


class GroupNorm(torch.nn.GroupNorm):
    """`torch.nn.GroupNorm`.

    >>> GroupNorm(2, 4, eps=0.0)(torch.tensor([[1.0, 3.0, 6.0, 2.0]])).tolist()
    [[-1.0, 1.0, 1.0, -1.0]]
    """

    def forward(self, input: Tensor) -> Tensor:
        return functional.group_norm(input, self.num_groups, self.weight, self.bias, eps=self.eps)


class DyT(torch.nn.Module):
    """`functional.dyt`, whose weight and bias are `gamma` and `beta`.

    >>> DyT(2)(torch.tensor([0.0, 100.0])).tolist()
    [0.0, 1.0]
    """

    def __init__(self, hidden_size: int, beta: bool = True, init_alpha: float = 0.5) -> None:
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.full((1,), float(init_alpha)))
        self.gamma = torch.nn.Parameter(torch.ones(hidden_size))
        self.beta = torch.nn.Parameter(torch.zeros(hidden_size)) if beta else None

    def forward(self, x: Tensor) -> Tensor:
        return functional.dyt(x, self.alpha, self.gamma, self.beta)


class PolyNorm(torch.nn.Module):
    """`functional.poly_norm`. The weights start at a third, and the bias at 1.

    >>> PolyNorm(eps=0.0)(torch.tensor([2.0, -2.0])).detach()
    tensor([2.0000, 0.6667])
    """

    def __init__(self, eps: float = 1e-6) -> None:
        super().__init__()
        self.weight = torch.nn.Parameter(torch.full((3,), 1 / 3))
        self.bias = torch.nn.Parameter(torch.ones(()))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return functional.poly_norm(x, self.weight, self.bias, eps=self.eps)
