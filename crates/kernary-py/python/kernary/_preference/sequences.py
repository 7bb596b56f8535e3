"""The losses that score whole sequences. In a batch of pairs, the first half is chosen and the second rejected."""

import math
from typing import Literal, NamedTuple, get_args

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from kernary._preference import arguments as check
from kernary._preference.arguments import Tokens, batch_mean

DpoType = Literal[
    "sigmoid",
    "hinge",
    "ipo",
    "robust",
    "exo_pair",
    "nca_pair",
    "bco_pair",
    "sppo_hard",
    "apo_zero",
    "apo_down",
    "discopop",
]


class PreferenceLoss(NamedTuple):
    loss: Tensor
    rewards: Tensor
    """Each sequence's implicit reward, for logging. It has no gradient."""


def dpo_loss(
    log_probs: Tensor,
    mask: Tensor,
    ref_log_probs: Tensor | None,
    *,
    beta: float = 0.1,
    loss_type: DpoType = "sigmoid",
    label_smoothing: float | None = None,
    discopop_tau: float | None = None,
    average_log_prob: bool = False,
    nll_weight: float = 0.0,
) -> PreferenceLoss:
    """Direct preference optimization, as `(loss, rewards)`.

    The tensors are `[2 * pairs, positions]`, the chosen sequences first, and `mask` is boolean. A sequence's score is
    the sum of its tokens' `log_probs - ref_log_probs`, or with `average_log_prob` their mean. A reference of `None`
    counts as 0. The reward is `beta` times the score.

    Below, `c` and `r` are the rewards of a chosen and a rejected sequence, `d = c - r`, `S` is the sigmoid and `e` is
    `label_smoothing`. The loss is the mean of the pairs' terms, plus `nll_weight` times the mean cross-entropy of the
    chosen tokens. A mean of nothing is 0, and an option that `loss_type` does not use is an error.

        sigmoid    -ln S(d)
        hinge      max(0, 1 - d)
        ipo        ((d - 1/2) / beta)², where the score is always a mean
        robust     (e * ln S(-d) - (1 - e) * ln S(d)) / (1 - 2e), where e is 0 by default
        exo_pair   S(d) * ln(S(d) / (1 - e)) + S(-d) * ln(S(-d) / e), where e must be given
        nca_pair   -ln S(c) - (ln S(-c) + ln S(-r)) / 2
        bco_pair   -ln S(c) - ln S(-r)
        sppo_hard  ((c - 1/2) / beta)² + ((r + 1/2) / beta)²
        apo_zero   S(-c) + S(r)
        apo_down   S(c) + S(-d)
        discopop   S(d / t) * exp(-d) - S(-d / t) * ln S(d), where t is `discopop_tau`, 0.05 by default

    Here and in the other preference losses, defaults, results and gradients are those of Liger 0.8.7's modules. Liger
    has no `ipo`.

    >>> x, head, labels = torch.ones(2, 1, 1), torch.tensor([[3.0], [1.0]]), torch.tensor([[0], [1]])
    >>> log_probs = kernary.functional.linear_log_probs(x, head, labels).log_probs
    >>> dpo_loss(log_probs, labels != -100, torch.zeros(2, 1), beta=0.5).loss
    tensor(0.3133)
    """
    op = "dpo_loss"
    tokens = _pairs(op, log_probs, mask, beta, nll_weight)
    check.require_among(op, "loss_type", loss_type, get_args(DpoType))
    check.require_unset_unless(op, loss_type, ("robust", "exo_pair"), label_smoothing=label_smoothing)
    check.require_unset_unless(op, loss_type, ("discopop",), discopop_tau=discopop_tau)
    scores = _log_ratios(tokens, log_probs, ref_log_probs, average_log_prob or loss_type == "ipo")
    chosen, rejected = (rewards := beta * scores).tensor_split(2)
    margin, noise = chosen - rejected, label_smoothing or 0.0
    match loss_type:
        case "sigmoid":
            losses = -logsigmoid(margin)
        case "hinge":
            losses = (1 - margin).relu()
        case "ipo":
            losses = ((margin - 0.5) / beta).square()
        case "robust":
            check.require(op, 0 <= noise < 0.5, "label_smoothing", label_smoothing, "at least 0 and below 0.5")
            losses = (noise * logsigmoid(-margin) - (1 - noise) * logsigmoid(margin)) / (1 - 2 * noise)
        case "exo_pair":
            check.require(op, 0 < noise < 1, "label_smoothing", label_smoothing, "between 0 and 1 for exo_pair")
            right, wrong = logsigmoid(margin), logsigmoid(-margin)
            losses = right.exp() * (right - math.log1p(-noise)) + wrong.exp() * (wrong - math.log(noise))
        case "nca_pair":
            losses = -logsigmoid(chosen) - (logsigmoid(-chosen) + logsigmoid(-rejected)) / 2
        case "bco_pair":
            losses = -logsigmoid(chosen) - logsigmoid(-rejected)
        case "sppo_hard":
            losses = ((chosen - 0.5) / beta).square() + ((rejected + 0.5) / beta).square()
        case "apo_zero":
            losses = (-chosen).sigmoid() + rejected.sigmoid()
        case "apo_down":
            losses = chosen.sigmoid() + (-margin).sigmoid()
        case "discopop":
            check.require_positive(op, discopop_tau=(tau := 0.05 if discopop_tau is None else discopop_tau))
            # In logarithms, since the exponential overflows where its gate has long since closed.
            losses = (logsigmoid(margin / tau) - margin).exp() - logsigmoid(margin) * (-margin / tau).sigmoid()
    return _with_nll(losses, rewards, tokens, log_probs, nll_weight)


def cpo_loss(
    log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    label_smoothing: float = 0.0,
    average_log_prob: bool = False,
    nll_weight: float = 1.0,
) -> PreferenceLoss:
    """Contrastive preference optimization: `dpo_loss` with no reference, plus the chosen tokens' cross-entropy.

    In the notation of `dpo_loss`, a pair's term is `-(1 - e) * ln S(d) - e * ln S(-d)`.

    >>> cpo_loss(torch.tensor([[-1.0], [-3.0]]), torch.tensor([[True], [True]]), beta=0.5).loss
    tensor(1.3133)
    """
    tokens = _pairs("cpo_loss", log_probs, mask, beta, nll_weight)
    rewards = beta * _log_ratios(tokens, log_probs, None, average_log_prob)
    return _with_nll(_smoothed("cpo_loss", rewards, 0.0, label_smoothing), rewards, tokens, log_probs, nll_weight)


def simpo_loss(
    log_probs: Tensor,
    mask: Tensor,
    *,
    beta: float = 0.1,
    gamma: float = 0.5,
    label_smoothing: float = 0.0,
    nll_weight: float = 1.0,
) -> PreferenceLoss:
    """Simple preference optimization: `cpo_loss` on each sequence's mean, with `d - gamma` in place of `d`.

    The defaults are those of Liger's module. The paper's loss has `nll_weight=0`.

    >>> simpo_loss(torch.tensor([[-1.0], [-4.0]]), torch.tensor([[True], [True]]), beta=0.5, nll_weight=0).loss
    tensor(0.3133)
    """
    tokens = _pairs("simpo_loss", log_probs, mask, beta, nll_weight)
    check.require_not_negative("simpo_loss", gamma=gamma)
    rewards = beta * tokens.means(log_probs)
    return _with_nll(_smoothed("simpo_loss", rewards, gamma, label_smoothing), rewards, tokens, log_probs, nll_weight)


def orpo_loss(
    log_probs: Tensor, mask: Tensor, *, beta: float = 0.1, nll_weight: float = 1.0, nll_mask: Tensor | None = None
) -> PreferenceLoss:
    """Odds ratio preference optimization, on the pairs of `dpo_loss`.

    A pair's term is `-beta * ln sigmoid(o_chosen - o_rejected)`. The log-odds `o` are `s - ln(1 - exp(s))`, where `s`
    is the mean of a sequence's `log_probs`.

    `nll_mask` picks other tokens than `mask` for the cross-entropy, such as the prompt's too.

    >>> orpo_loss(torch.tensor([[0.5], [0.2]]).log(), torch.tensor([[True], [True]]), beta=1.0, nll_weight=0).loss
    tensor(0.2231)
    """
    tokens = _pairs("orpo_loss", log_probs, mask, beta, nll_weight)
    scores = tokens.means(log_probs)
    # A sequence that is certain, or has no tokens, would have infinite odds.
    doubt = (-scores.expm1()).clamp(min=torch.finfo(scores.dtype).tiny)
    chosen, rejected = (scores - doubt.log()).tensor_split(2)
    nll_tokens = tokens if nll_mask is None else Tokens.of("orpo_loss", log_probs, nll_mask, "nll_mask")
    return _with_nll(-beta * logsigmoid(chosen - rejected), beta * scores, nll_tokens, log_probs, nll_weight)


def kto_loss(
    log_probs: Tensor,
    mask: Tensor,
    ref_log_probs: Tensor | None,
    desirable: Tensor,
    *,
    beta: float = 0.1,
    kl: Tensor | float = 0.0,
    average_log_prob: bool = False,
) -> PreferenceLoss:
    """Kahneman-Tversky optimization, as `(loss, rewards)`, on sequences that are each `desirable` or not.

    With the score of `dpo_loss`, a desirable sequence's term is `1 - sigmoid(beta * (score - kl))`, and any other's is
    `1 - sigmoid(beta * (kl - score))`. `kl` is the caller's estimate of the policy's divergence from the reference.

    >>> kto_loss(torch.tensor([[-1.0]]), torch.tensor([[True]]), torch.tensor([[-11.0]]), torch.tensor([True])).loss
    tensor(0.2689)
    """
    op = "kto_loss"
    tokens = Tokens.of(op, log_probs, mask)
    check.require_positive(op, beta=beta)
    check.require_flags(op, "desirable", desirable, log_probs.shape[:1])
    if isinstance(kl, Tensor):
        check.require_constant(op, "kl", kl, (), (1,))
    rewards = beta * _log_ratios(tokens, log_probs, ref_log_probs, average_log_prob)
    gain = rewards - beta * kl
    return PreferenceLoss(batch_mean(torch.where(desirable, -gain, gain).sigmoid()), rewards.detach())


def _pairs(op: str, log_probs: Tensor, mask: Tensor, beta: float, nll_weight: float) -> Tokens:
    tokens = Tokens.of(op, log_probs, mask)
    if len(log_probs) % 2:
        raise ValueError(f"{op}: `log_probs` has {len(log_probs)} sequences, but needs as many rejected as chosen")
    check.require_positive(op, beta=beta)
    check.require_not_negative(op, nll_weight=nll_weight)
    return tokens


def _log_ratios(tokens: Tokens, log_probs: Tensor, ref_log_probs: Tensor | None, average: bool) -> Tensor:
    """Token by token, since the sums of long sequences would cancel."""
    if ref_log_probs is not None:
        log_probs = log_probs - tokens.constant("ref_log_probs", ref_log_probs)
    return tokens.means(log_probs) if average else tokens.sums(log_probs)


def _smoothed(op: str, rewards: Tensor, gamma: float, label_smoothing: float) -> Tensor:
    check.require(op, 0 <= label_smoothing <= 1, "label_smoothing", label_smoothing, "from 0 to 1")
    chosen, rejected = rewards.tensor_split(2)
    margin = chosen - rejected - gamma
    return -(1 - label_smoothing) * logsigmoid(margin) - label_smoothing * logsigmoid(-margin)


def _with_nll(losses: Tensor, rewards: Tensor, tokens: Tokens, log_probs: Tensor, weight: float) -> PreferenceLoss:
    loss, pairs = batch_mean(losses), len(losses)
    if weight:
        loss = loss - weight * Tokens(tokens.op, tokens.kept[:pairs]).mean(log_probs[:pairs])
    return PreferenceLoss(loss, rewards.detach())
