"""Output layers that hold the logits of only some rows at a time."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernary import _dtypes
from kernary._ops import heads
from kernary.functional._arguments import Reduction, divisor_tensor, require_constant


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
    require_constant("linear_cross_entropy", class_weight=class_weight, divisor=divisor)
    loss, _, _, _ = heads.linear_cross_entropy(
        x,
        weight,
        bias,
        labels,
        None if class_weight is None else class_weight.float(),
        divisor_tensor("linear_cross_entropy", divisor, x),
        wanted=_wanted_at_once(reduction != "none", x, weight, bias),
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


class TokenScores(NamedTuple):
    """What `linear_log_probs` gives. Each is shaped like the labels, and is 0 where they are ignored."""

    log_probs: Tensor
    """The label's, in f32, with a gradient."""
    entropy: Tensor
    """In f32, with a gradient."""
    top_token: Tensor
    """The first class with the greatest logit, and -1 where the label is ignored."""
    mean_logit: Tensor
    """After the scale, the cap and the temperature."""
    log_collision: Tensor
    """`log(sum(p ** 2))`."""


def linear_log_probs(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
    max_kept_rows: int | None = None,
    scratch_budget: int | None = None,
) -> TokenScores:
    """Each token's `log_probs`, `entropy`, `top_token`, `mean_logit` and `log_collision`, as a named tuple.

    `linear(x, weight, bias)` is multiplied by `logit_scale`, then capped, then divided by `temperature`. The first two
    results have gradients, for which the logits are made again. The last options are those of `linear_cross_entropy`.

    >>> x, weight = torch.ones(2, 1), torch.tensor([[0.0], [2.0]])
    >>> scores = linear_log_probs(x, weight, torch.tensor([0, -100]), temperature=2.0)
    >>> scores.log_probs, scores.entropy, scores.top_token
    (tensor([-1.3133,  0.0000]), tensor([0.5822, 0.0000]), tensor([ 1, -1]))
    """
    log_probs, entropy, top_token, mean_logit, log_collision = heads.linear_log_probs(
        x,
        weight,
        bias,
        labels,
        autocast=_dtypes.of_autocast(x),
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        max_kept_rows=max_kept_rows,
        scratch_budget=scratch_budget,
    )
    return TokenScores(log_probs, entropy, top_token.long(), mean_logit, log_collision)


def linear_jsd(
    x: Tensor,
    weight: Tensor,
    teacher_x: Tensor,
    teacher_weight: Tensor,
    labels: Tensor | None = None,
    bias: Tensor | None = None,
    teacher_bias: Tensor | None = None,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    teacher_logit_scale: float = 1.0,
    teacher_softcap: float | None = None,
    reduction: Reduction = "mean",
    ignore_index: int = -100,
    max_kept_rows: int | None = None,
    scratch_budget: int | None = None,
    return_entropy: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`jsd` of a student's and a teacher's output layers, each as in `linear_log_probs`, over the rows that are kept.

    The teacher may have another width and dtype, and gets no gradient. With `return_entropy`, the student's entropy in
    each row comes second, with no gradient. A mean or a sum computes gradients at once, as in `linear_cross_entropy`.

    >>> x, student, teacher = torch.ones(1, 1), torch.zeros(2, 1), torch.tensor([[0.0], [-99.0]])
    >>> linear_jsd(x, student, x, teacher)
    tensor(0.2158)
    """
    require_constant("linear_jsd", teacher_x=teacher_x, teacher_weight=teacher_weight, teacher_bias=teacher_bias)
    if reduction not in ("mean", "sum", "none"):
        raise ValueError(f'linear_jsd: `reduction` is {reduction!r}, but must be "mean", "sum" or "none"')
    autocast = _dtypes.of_autocast(x)
    # In f16, the logits' gradient would underflow before the loss scale reached it.
    is_early = reduction != "none" and (autocast or x.dtype) != torch.float16
    loss, _, _, _, entropy = heads.linear_jsd(
        x,
        weight,
        bias,
        teacher_x,
        teacher_weight,
        teacher_bias,
        labels,
        wanted=_wanted_at_once(is_early, x, weight, bias),
        autocast=autocast,
        sums=reduction != "none",
        beta=beta,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_softcap,
        ignore_index=ignore_index,
        logit_scale=logit_scale,
        softcap=softcap,
        temperature=temperature,
        max_kept_rows=max_kept_rows,
        scratch_budget=scratch_budget,
    )
    if reduction == "mean":
        loss = loss / (max(entropy.numel(), 1) if labels is None else (labels != ignore_index).sum().clamp(min=1))
    return (loss, entropy) if return_entropy else loss


def linear_kl_div(*tensors: Any, reverse: bool = False, **options: Any) -> Tensor | tuple[Tensor, Tensor]:
    """`KL(teacher‖student)`, or with `reverse` `KL(student‖teacher)`. It is `linear_jsd` with no `beta`.

    >>> x, student, teacher = torch.ones(1, 1), torch.zeros(2, 1), torch.tensor([[0.0], [-99.0]])
    >>> linear_kl_div(x, student, x, teacher)
    tensor(0.6931)
    """
    return linear_jsd(*tensors, beta=1.0 if reverse else 0.0, **options)


def _wanted_at_once(is_early: bool, *tensors: Tensor | None) -> list[bool]:
    return [is_early and torch.is_grad_enabled() and tensor is not None and tensor.requires_grad for tensor in tensors]
