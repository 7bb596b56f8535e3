"""The norms."""

from torch import Tensor

from kernary import _dtypes
from kernary._ops import norms
from kernary.functional._arguments import Activation, Casting


def rms_norm(
    x: Tensor, weight: Tensor | None = None, *, eps: float = 1e-6, offset: float = 0.0, casting: Casting = "llama"
) -> Tensor:
    """`x / sqrt(mean(x²) + eps) * (offset + weight)` over the last dimension, in the dtype of `x`.

    `casting="llama"` rounds to that dtype before the weight is applied, and `"gemma"` only afterwards.

    >>> rms_norm(torch.tensor([2.0, -2.0]), torch.tensor([1.0, 3.0]), eps=0.0)
    tensor([ 1., -3.])
    """
    return norms.rms_norm(x, _dtypes.beside(x, weight), eps=eps, offset=offset, casting=casting)


def add_rms_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    *,
    branch_scale: float = 1.0,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting: Casting = "llama",
) -> tuple[Tensor, Tensor]:
    """`(rms_norm(sum), sum)` for `sum = residual + branch_scale * x`, in the dtype that the addition promotes to.

    >>> add_rms_norm(torch.tensor([2.0, -6.0]), torch.ones(2), branch_scale=0.5, eps=0.0)
    (tensor([ 1., -1.]), tensor([ 2., -2.]))
    """
    x, residual = _dtypes.promoted(x, residual)
    weight = _dtypes.beside(x, weight)
    return norms.add_rms_norm(
        x, residual, weight, None, branch_scale=branch_scale, eps=eps, offset=offset, casting=casting
    )


def gated_rms_norm(
    x: Tensor,
    gate: Tensor,
    weight: Tensor | None = None,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    casting: Casting = "llama",
    activation: Activation = "silu",
    norm_before_gate: bool = False,
    groups: int = 1,
) -> Tensor:
    """`rms_norm(x * act(gate), weight)`, or with `norm_before_gate` `rms_norm(x, weight) * act(gate)`.

    With `groups`, each of so many runs of a row is normalized alone, and the weight is applied to the rounded result.

    >>> gated_rms_norm(torch.tensor([2.0, -2.0]), torch.zeros(2), eps=0.0, activation="sigmoid", norm_before_gate=True)
    tensor([ 0.5000, -0.5000])
    """
    x, gate = _dtypes.promoted(x, gate)
    options = {"eps": eps, "casting": casting, "activation": activation, "norm_before_gate": norm_before_gate}
    if groups == 1:
        return norms.gated_rms_norm(x, gate, _dtypes.beside(x, weight), offset=offset, **options)
    if groups < 1 or x.dim() == 0 or x.shape[-1] % groups:
        raise ValueError(f"gated_rms_norm: `groups` is {groups}, but must divide the rows of `x`, {list(x.shape)}")
    if gate.shape != x.shape or (weight is not None and weight.shape != x.shape[-1:]):
        found = f"`gate` has shape {list(gate.shape)} and `weight` {None if weight is None else list(weight.shape)}"
        raise ValueError(f"gated_rms_norm: {found}, but must be like `x`, {list(x.shape)}, and like its rows")
    x, gate = (rows.unflatten(-1, (groups, rows.shape[-1] // groups)) for rows in (x, gate))
    y = norms.gated_rms_norm(x, gate, None, offset=offset if weight is None else 0.0, **options).flatten(-2)
    return y if weight is None else (y * (weight.float() + offset if offset else weight)).to(y.dtype)


def layer_norm(x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5) -> Tensor:
    """LayerNorm over the last dimension.

    >>> layer_norm(torch.tensor([1.0, 3.0]), bias=torch.full([2], 10.0), eps=0.0)
    tensor([ 9., 11.])
    """
    x = _dtypes.widened_by_autocast(x)
    return norms.layer_norm(x, _dtypes.beside(x, weight), _dtypes.beside(x, bias), eps=eps)


def add_layer_norm(
    x: Tensor,
    residual: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    *,
    branch_scale: float = 1.0,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor]:
    """`(layer_norm(sum), sum)` for `sum = residual + branch_scale * x`, in the dtype that the addition promotes to.

    >>> add_layer_norm(torch.tensor([0.0, 2.0]), torch.ones(2), eps=0.0)
    (tensor([-1.,  1.]), tensor([1., 3.]))
    """
    x, residual = _dtypes.promoted(x, residual)
    weight, bias = _dtypes.beside(x, weight), _dtypes.beside(x, bias)
    return norms.add_layer_norm(x, residual, weight, bias, branch_scale=branch_scale, eps=eps)


def group_norm(
    x: Tensor, groups: int, weight: Tensor | None = None, bias: Tensor | None = None, *, eps: float = 1e-5
) -> Tensor:
    """GroupNorm of `x`, which is `[batch, channels, ...]`.

    >>> group_norm(torch.tensor([[1.0, 3.0, 6.0, 2.0]]), 2, eps=0.0)
    tensor([[-1.,  1.,  1., -1.]])
    """
    x = _dtypes.widened_by_autocast(x)
    return norms.group_norm(x, _dtypes.beside(x, weight), _dtypes.beside(x, bias), groups=groups, eps=eps)


def dyt(x: Tensor, alpha: Tensor, weight: Tensor | None = None, bias: Tensor | None = None) -> Tensor:
    """Dynamic tanh, `weight * tanh(alpha * x) + bias`. `alpha` has one element.

    >>> dyt(torch.tensor([0.0, 100.0]), torch.tensor([0.5]), bias=torch.ones(2))
    tensor([1., 2.])
    """
    return norms.dyt(x, _dtypes.beside(x, alpha), _dtypes.beside(x, weight), _dtypes.beside(x, bias))


def poly_norm(x: Tensor, weight: Tensor, bias: Tensor | None = None, *, eps: float = 1e-6) -> Tensor:
    """`weight[0] * N(x³) + weight[1] * N(x²) + weight[2] * N(x) + bias`, where `N` is `rms_norm` with no weight.

    >>> poly_norm(torch.tensor([2.0, -2.0]), torch.tensor([1.0, 2.0, 4.0]), eps=0.0)
    tensor([ 7., -3.])
    """
    return norms.poly_norm(x, _dtypes.beside(x, weight), _dtypes.beside(x, bias), eps=eps)
