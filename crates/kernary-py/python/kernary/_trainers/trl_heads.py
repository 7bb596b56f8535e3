"""kernary's heads with the arguments and results of TRL's, and the probes that compare the two."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from kernary import _dtypes, functional
from kernary._patch.partitions import is_partitioned

from .stand_in import Probe, Results, StandIn

STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


def head_for(hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> tuple[Any, Any]:
    """The weight and bias as TRL multiplies by them: their first `classes` rows, in the dtype of `hidden`."""
    # A release without it fails the probe, and not the import.
    from trl.trainer.utils import maybe_gather_lm_head_ctx

    def prepared(tensor: Tensor) -> Tensor:
        dtype = tensor.dtype if _dtypes.of_autocast(hidden) else hidden.dtype
        # ZeRO-3 frees what it has gathered. A copy lasts until the backward pass, where TRL would gather again.
        return (tensor if classes is None else tensor[:classes]).to(dtype, copy=is_partitioned(tensor))

    with maybe_gather_lm_head_ctx(weight, bias):
        return prepared(weight), None if bias is None else prepared(bias)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: Sequence[str],
    vocab_size: int | None,
) -> Results | None:
    """`chunk_size` sizes TRL's tiles, and changes no result."""
    if not {"log_probs", *STATISTICS}.issuperset(outputs):
        return None
    weight, bias = head_for(hidden, weight, bias, vocab_size)
    scores = functional.linear_log_probs(
        hidden, weight, targets, bias, temperature=temperature, logit_scale=logit_scale, softcap=final_logit_softcapping
    )
    values = (scores.entropy, scores.log_collision, scores.mean_logit, scores.top_token == targets)
    wanted = (value if name in outputs else None for name, value in zip(STATISTICS, values, strict=True))
    return scores.log_probs, *wanted, None


def log_probs_probes() -> Iterator[Probe]:
    def plain(head: Any, hidden: Tensor, weight: Tensor) -> Any:
        return head(hidden / 2, weight, None, torch.arange(6) % 5, 1.0, 4, None, 1.0, ("log_probs",))

    def with_every_option(head: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Any:
        labels = torch.arange(6) % 3
        return head(hidden / 2, weight, bias, labels, 0.7, 4, 3.0, 0.5, STATISTICS, None, None, 3)

    yield plain, [(6, 4), (5, 4)]
    yield with_every_option, [(6, 4), (5, 4), (5,)]


def divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    student_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
    vocab_size: int | None,
) -> Any:
    weight, bias = head_for(student_hidden, student_weight, student_bias, vocab_size)
    teacher_weight, teacher_bias = head_for(teacher_hidden, teacher_weight, teacher_bias, vocab_size)
    # TRL does not freeze a teacher, but gives it no gradient.
    return functional.linear_jsd(
        student_hidden,
        weight,
        teacher_hidden.detach(),
        teacher_weight.detach(),
        bias=bias,
        teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
        beta=beta,
        temperature=temperature,
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
        reduction="none",
        return_entropy=True,
    )


def divergence_probes() -> Iterator[Probe]:
    def probe(beta: float, options: Sequence[object], head: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Any:
        teacher = (each.detach().cos() for each in (hidden[:, :3], weight[:, :3], bias))
        return head(hidden / 2, weight, bias, *teacher, beta, *options)

    for beta, options in ((0.0, ()), (1.0, ()), (0.3, (0.7, 0.5, 3.0, 2.0, 4.0, 4))):
        yield partial(probe, beta, options), [(6, 4), (5, 4), (5,)]


LOG_PROBS = StandIn(
    op="linear_log_probs",
    module="trl.trainer.utils",
    name="_ChunkedLogProbFunction",
    caller="_fused_forward",
    variable="self",
    fused=log_probs,
    probes=log_probs_probes,
)
DIVERGENCE = StandIn(
    op="linear_jsd",
    module="trl.trainer.distillation_trainer",
    name="ChunkedDivergenceFunction",
    caller="_compute_loss",
    variable="unwrapped_student",
    fused=divergence,
    probes=divergence_probes,
)
