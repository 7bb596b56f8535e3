"""Fused ops with gradients. docs/ops.md has each one's formula and rounding.

Data is f32, f16 or bf16, and stays where it is. Views are taken as they are, and copied only if no kernel takes their
layout. Losses are f32. Nothing here is differentiable twice, apart from `rope` and `add`.
"""

from typing import Literal

import torch
from torch import Tensor

from kernary import _dtypes
from kernary._ops import activations, losses, norms, rotary

__all__ = [
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "cross_entropy",
    "dyt",
    "geglu",
    "gelu",
    "group_norm",
    "jsd",
    "kl_div",
    "layer_norm",
    "linear_cross_entropy",
    "log_softmax",
    "multiply",
    "poly_norm",
    "rms_norm",
    "rope",
    "softmax",
    "squared_relu",
    "swiglu",
    "tvd",
]

Casting = Literal["llama", "gemma"]
Reduction = Literal["mean", "sum", "none"]
KlReduction = Literal["batchmean", "mean", "sum", "none"]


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


def rope(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *, interleaved: bool = False) -> tuple[Tensor, Tensor]:
    """Rotates `q` and `k`, which are `[batch, heads, seq, dim]`. Each result keeps its input's order in memory.

    `cos` and `sin` are `[batch or 1, seq, rotary_dim]` as transformers makes them, with an angle for each lane. Lanes
    `i` and `i + rotary_dim / 2` share one, or with `interleaved` lanes `2i` and `2i + 1`, and only the first of each
    pair is read. Lanes from `rotary_dim` on pass through.

    >>> q, k = torch.tensor([[[[1.0, 2.0]]]]), torch.tensor([[[[3.0, 4.0]]]])
    >>> rope(q, k, cos=torch.zeros(1, 1, 2), sin=torch.ones(1, 1, 2))
    (tensor([[[[-2.,  1.]]]]), tensor([[[[-4.,  3.]]]]))
    """
    _require_constant("rope", cos=cos, sin=sin)
    if q.dim() != 4 or k.dim() != 4:
        found = f"`q` has shape {list(q.shape)} and `k` {list(k.shape)}"
        raise ValueError(f"rope: {found}, but both must be [batch, heads, seq, dim]")
    if cos.dim() != 3 or cos.shape[2] % 2 or cos.shape != sin.shape:
        found = f"`cos` has shape {list(cos.shape)} and `sin` {list(sin.shape)}"
        raise ValueError(f"rope: {found}, but both must be [batch or 1, seq, rotary_dim] with an even rotary_dim")
    q, k = _dtypes.promoted(q, k)
    pairs = cos.shape[2] // 2
    cos, sin = (cos[..., ::2], sin[..., ::2]) if interleaved else (cos.narrow(2, 0, pairs), sin.narrow(2, 0, pairs))
    return rotary.rope(
        q,
        k,
        _dtypes.beside(q, cos),
        _dtypes.beside(q, sin),
        interleaved=interleaved,
        backward=False,
        q_by_token=rotary.is_by_token(q),
        k_by_token=rotary.is_by_token(k),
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


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    divisor: Tensor | float | None = None,
) -> Tensor:
    """The loss of `logits`, `[..., classes]`, against `labels`, `[...]`.

    The classes come last, and in torch second. So a shape that fits both, such as `[batch, 256, 256]`, is refused.

    Logits are multiplied by `logit_scale` and then capped to `softcap * tanh(logits / softcap)`. `divisor` replaces
    the divisor of a mean, such as by the kept tokens of all accumulated batches. A mean of no tokens is 0.

    >>> cross_entropy(torch.tensor([[0.0, 0.0], [5.0, 1.0]]), torch.tensor([1, -100]))
    tensor(0.6931)
    """
    _require_constant("cross_entropy", class_weight=class_weight, divisor=divisor)
    _require_classes_last(logits, labels)
    return losses.cross_entropy(
        logits,
        labels,
        _dtypes.beside(logits, class_weight),
        _divisor("cross_entropy", divisor, logits),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        logit_scale=logit_scale,
    )


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    class_weight: Tensor | None = None,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    divisor: Tensor | float | None = None,
    max_kept_rows: int | None = None,
    scratch_budget: int | None = None,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), labels)`, holding the logits of only some rows at a time.

    `max_kept_rows` bounds the labels that are not ignored, and only that many rows are multiplied; 0 is a bound
    too, and `None` is none. `scratch_budget` is the most memory to use for logits, in bytes. For a mean or a sum, the
    gradients that will be needed are computed at once, so evaluate under `torch.no_grad()`.

    >>> x, weight = torch.tensor([[2.0], [9.0]]), torch.ones(2, 1, requires_grad=True)
    >>> linear_cross_entropy(x, weight, torch.tensor([1, -100]), max_kept_rows=1).backward()
    >>> weight.grad.flatten().round()
    tensor([ 1., -1.])
    """
    _require_constant("linear_cross_entropy", class_weight=class_weight, divisor=divisor)
    early = reduction != "none" and torch.is_grad_enabled()
    loss, _, _, _ = losses.linear_cross_entropy(
        x,
        weight,
        bias,
        labels,
        None if class_weight is None else class_weight.float(),
        _divisor("linear_cross_entropy", divisor, x),
        wanted=[early and tensor is not None and tensor.requires_grad for tensor in (x, weight, bias)],
        autocast=_dtypes.of_autocast(x),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        logit_scale=logit_scale,
        max_kept_rows=max_kept_rows,
        scratch_budget=scratch_budget,
    )
    return loss


def kl_div(x: Tensor, target: Tensor, *, reduction: KlReduction = "batchmean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - x)` for log-probabilities `x`. `"batchmean"` divides by the number of rows.

    A row is the last dimension, and torch divides by `len(x)`. So `"batchmean"` refuses a shape where they differ.

    >>> kl_div(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[1.0, 0.0]]))
    tensor(0.6931)
    """
    _require_constant("kl_div", target=target)
    if reduction == "batchmean":
        _require_batch_of_rows(x)
    return losses.kl_div(*_dtypes.promoted(x, target), reduction=reduction, log_target=log_target)


def jsd(
    x: Tensor, log_target: Tensor, labels: Tensor | None = None, *, beta: float = 0.5, ignore_index: int = -100
) -> Tensor:
    """The Jensen-Shannon divergence of two log-probabilities, as a mean over the rows whose label is not ignored.

    >>> jsd(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[1.0, 0.0]]).log())
    tensor(0.2158)
    """
    _require_constant("jsd", log_target=log_target)
    return losses.jsd(*_dtypes.promoted(x, log_target), labels, beta=beta, ignore_index=ignore_index)


def tvd(
    x: Tensor,
    target: Tensor,
    labels: Tensor | None = None,
    *,
    reduction: KlReduction = "batchmean",
    ignore_index: int = -100,
) -> Tensor:
    """The total variation distance `|x - target| / 2` of probabilities, over the rows whose label is not ignored.

    >>> tvd(torch.tensor([[0.5, 0.5]]), torch.tensor([[1.0, 0.0]]))
    tensor(0.5000)
    """
    _require_constant("tvd", target=target)
    return losses.tvd(*_dtypes.promoted(x, target), labels, reduction=reduction, ignore_index=ignore_index)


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


def _require_constant(op: str, **arguments: Tensor | float | None) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{op}: `{name}` requires a gradient, but the op gives it none; detach it")


def _require_classes_last(logits: Tensor, labels: Tensor) -> None:
    if not (isinstance(logits, Tensor) and isinstance(labels, Tensor)) or logits.dim() <= 2:
        return
    if labels.shape == (logits.shape[0], *logits.shape[2:]) and logits.shape[1:].numel() > 1:
        raise ValueError(
            f"cross_entropy: `logits` has shape {list(logits.shape)} and `labels` {list(labels.shape)}, in which torch "
            "finds the classes second, but here they must come last. Pass `logits.flatten(0, -2)` and "
            "`labels.flatten()`, after `logits.movedim(1, -1)` if the classes are second."
        )


def _require_batch_of_rows(x: Tensor) -> None:
    if not isinstance(x, Tensor) or x.dim() in (0, 2) or x.shape[:-1].numel() == x.shape[0]:
        return
    raise ValueError(
        f'kl_div: `x` has shape {list(x.shape)}, but "batchmean" needs [batch, classes], since it divides by the rows '
        "and torch by `len(x)`. Reshape `x` and `target` to `[-1, classes]` for a mean over rows, or to `[len(x), -1]` "
        "for torch's result."
    )


def _divisor(op: str, divisor: Tensor | float | None, data: Tensor) -> Tensor | None:
    if divisor is None:
        return None
    if isinstance(divisor, Tensor):
        return divisor.to(data.device, torch.float32)
    if not 0 <= divisor < float("inf"):
        raise ValueError(f"{op}: `divisor` is {divisor}, but must be finite and at least 0")
    # A fill, unlike a copy from the host, neither waits nor breaks a graph capture.
    return torch.full((), divisor, dtype=torch.float32, device=data.device)
