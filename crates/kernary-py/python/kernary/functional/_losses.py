"""The losses of logits and of distributions."""

from torch import Tensor

from kernary import _dtypes
from kernary._ops import losses
from kernary.functional._arguments import KlReduction, Reduction, divisor_tensor, require_constant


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
    require_constant("cross_entropy", class_weight=class_weight, divisor=divisor)
    _require_classes_last(logits, labels)
    return losses.cross_entropy(
        logits,
        labels,
        _dtypes.beside(logits, class_weight),
        divisor_tensor("cross_entropy", divisor, logits),
        reduction=reduction,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        z_loss=z_loss,
        softcap=softcap,
        logit_scale=logit_scale,
    )


def kl_div(x: Tensor, target: Tensor, *, reduction: KlReduction = "batchmean", log_target: bool = False) -> Tensor:
    """`target * (log(target) - x)` for log-probabilities `x`. `"batchmean"` divides by the number of rows.

    A row is the last dimension, and torch divides by `len(x)`. So `"batchmean"` refuses a shape where they differ.

    >>> kl_div(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[1.0, 0.0]]))
    tensor(0.6931)
    """
    require_constant("kl_div", target=target)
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
    require_constant("jsd", log_target=log_target)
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
    require_constant("tvd", target=target)
    return losses.tvd(*_dtypes.promoted(x, target), labels, reduction=reduction, ignore_index=ignore_index)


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
