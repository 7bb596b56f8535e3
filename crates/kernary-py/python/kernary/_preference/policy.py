"""The policy gradient losses of the GRPO family, which score each token."""

import math
from typing import Literal, NamedTuple, get_args

import torch
import torch.distributed as dist
from torch import Tensor

from kernary._preference import arguments as check
from kernary._preference.arguments import Tokens, batch_mean

OP = "grpo_loss"
GrpoType = Literal["dapo", "grpo", "bnpo", "dr_grpo", "luspo", "cispo", "sapo", "vespo"]
BySign = tuple[float, float]
"""A value for positive advantages, and one for negative ones."""

CLIPPED = ("dapo", "grpo", "bnpo", "dr_grpo", "luspo")
OVER_ALL_RANKS = ("dapo", "cispo", "vespo")
# VESPO's bounds on the logarithm of a ratio.
LEAST_LOG, GREATEST_LOG = math.log(1e-8), 20.0


class PolicyLoss(NamedTuple):
    loss: Tensor
    kl: Tensor
    """The tokens' mean estimate of the divergence from the reference, for logging."""
    clip_ratio: Tensor
    """The share of tokens whose ratio was clipped, for logging."""


def grpo_loss(
    log_probs: Tensor,
    mask: Tensor,
    ref_log_probs: Tensor | None,
    advantages: Tensor,
    *,
    old_log_probs: Tensor | None = None,
    sampler_ratio: Tensor | None = None,
    beta: float = 0.04,
    loss_type: GrpoType = "dapo",
    importance_sampling_level: Literal["token", "sequence"] = "token",
    use_bias_correction_kl: bool = False,
    epsilon_low: float | None = None,
    epsilon_high: float | None = None,
    delta: float | None = None,
    num_items_in_batch: Tensor | int | None = None,
    max_completion_length: int | None = None,
    sapo_temperature: BySign | None = None,
    vespo_k: BySign | None = None,
    vespo_lambda: BySign | None = None,
) -> PolicyLoss:
    """Group relative policy optimization, as `(loss, kl, clip_ratio)`.

    `advantages` is `[sequences]`, and the rest `[sequences, positions]`. The default type divides by the tokens of all
    ranks, so in a process group every rank must call it, unless `num_items_in_batch` gives their count. That count
    covers all ranks and all accumulated steps.

    A token's loss is `beta * (exp(g) - g - 1) - gain`, where `g = ref_log_probs - log_probs`. Below, `A` is the
    advantage of the token's sequence, `p` is its probability, and `q` is the ratio of `p` to the probability in
    `old_log_probs`, which by default is `p` itself. Each `loss_type` has a gain, and a divisor for the summed losses:

        dapo     min(q * A, clip(q, 1 - epsilon_low, 1 + epsilon_high) * A). Both epsilons are 0.2 by default, and
                 `delta` caps the first q. Divided by the tokens of all ranks over the number of ranks.
        grpo     The same gain, divided by each sequence's length and by the number of sequences.
        bnpo     The same gain, divided by the number of tokens.
        dr_grpo  The same gain, divided by `max_completion_length` and by the number of sequences.
        luspo    The same gain, divided by the number of sequences. As in TRL, padding does not count. In Liger it
                 does, so the two differ where a sequence's tokens have different losses.
        cispo    min(q, epsilon_high) * A * ln p, with no gradient through q. Divided as dapo.
        sapo     4 / t * sigmoid(t * (q - 1)) * A, where t is `sapo_temperature`, (1, 1.05) by default. Divided as grpo.
        vespo    w^k * exp(l * (1 - w)) * A * ln p, where w is the sequence's product of q and has no gradient, k is
                 `vespo_k`, (2, 3) by default, and l is `vespo_lambda`, (3, 2). Divided as dapo.

    Of a pair of values, the first is for positive advantages. An option that `loss_type` does not use is an error.

    For the first five types, `importance_sampling_level="sequence"` replaces `q` by its geometric mean over the
    sequence. `sampler_ratio` corrects for a sampler such as vLLM, for each token or as `[sequences, 1]`. It multiplies
    the gain, or for vespo `w`. With `use_bias_correction_kl`, `q` multiplies the term in `g`.

    >>> log_probs, mask = torch.tensor([[-1.0, -2.0]]), torch.tensor([[True, True]])
    >>> old = torch.tensor([[-1.0, -3.0]])
    >>> grpo_loss(log_probs, mask, None, torch.tensor([1.0]), old_log_probs=old, beta=0)
    PolicyLoss(loss=tensor(-1.1000), kl=tensor(0.), clip_ratio=tensor(0.5000))
    """
    tokens, level = Tokens.of(OP, log_probs, mask), importance_sampling_level
    check.require_constant(OP, "advantages", advantages, log_probs.shape[:1])
    check.require_among(OP, "loss_type", loss_type, get_args(GrpoType))
    check.require_among(OP, "importance_sampling_level", level, ("token", "sequence")[: 1 + (loss_type in CLIPPED)])
    check.require_not_negative(OP, beta=beta)
    if ref_log_probs is None:
        for name, value in (("beta", beta), ("use_bias_correction_kl", use_bias_correction_kl)):
            check.require(OP, not value, name, value, "0 where `ref_log_probs` is None")
    check.require_unset_unless(OP, loss_type, CLIPPED, epsilon_low=epsilon_low, delta=delta)
    check.require_unset_unless(OP, loss_type, (*CLIPPED, "cispo"), epsilon_high=epsilon_high)
    check.require_unset_unless(OP, loss_type, OVER_ALL_RANKS, num_items_in_batch=num_items_in_batch)
    check.require_unset_unless(OP, loss_type, ("dr_grpo",), max_completion_length=max_completion_length)
    check.require_unset_unless(OP, loss_type, ("sapo",), sapo_temperature=sapo_temperature)
    check.require_unset_unless(OP, loss_type, ("vespo",), vespo_k=vespo_k, vespo_lambda=vespo_lambda)
    low, high = (0.2 if epsilon is None else epsilon for epsilon in (epsilon_low, epsilon_high))
    check.require_not_negative(OP, epsilon_low=low, epsilon_high=high)
    if sampler_ratio is not None:
        check.require_constant(OP, "sampler_ratio", sampler_ratio, mask.shape, (len(mask), 1))
        sampler_ratio = torch.where(mask, sampler_ratio, 1) if sampler_ratio.shape == mask.shape else sampler_ratio

    log_probs, advantages = tokens.masked(log_probs), advantages[:, None]
    old = log_probs.detach() if old_log_probs is None else tokens.constant("old_log_probs", old_log_probs)
    log_ratio = log_probs - old
    ratio = (log_ratio if level == "token" else tokens.means(log_ratio)[:, None]).exp()
    clipped = torch.zeros_like(mask)
    match loss_type:
        case "cispo":
            gains = ratio.detach().clamp(max=high) * advantages * log_probs
            clipped = (ratio > high) & (advantages > 0)
        case "sapo":
            temperature = _by_sign(advantages, "sapo_temperature", sapo_temperature or (1.0, 1.05))
            gains = (temperature * (ratio - 1)).sigmoid() * 4 / temperature * advantages
        case "vespo":
            shape = _by_sign(advantages, "vespo_k", vespo_k or (2.0, 3.0))
            rate = _by_sign(advantages, "vespo_lambda", vespo_lambda or (3.0, 2.0))
            gains = _gamma_weights(log_ratio.detach(), sampler_ratio, shape, rate) * advantages * log_probs
        case _:
            check.require(OP, delta is None or delta > 0, "delta", delta, "positive")
            capped = ratio if delta is None else ratio.clamp(max=delta)
            gains = torch.minimum(capped * advantages, ratio.clamp(1 - low, 1 + high) * advantages)
            clipped = torch.where(advantages < 0, ratio < 1 - low, (ratio > 1 + high) & (advantages > 0))
    if sampler_ratio is not None and loss_type != "vespo":
        gains = gains * sampler_ratio

    kl = torch.zeros_like(log_probs)
    if ref_log_probs is not None:
        gap = tokens.constant("ref_log_probs", ref_log_probs) - log_probs
        kl = (gap.expm1() - gap) * (ratio if use_bias_correction_kl else 1)
    loss = _reduced(tokens, beta * kl - gains if beta else -gains, loss_type, num_items_in_batch, max_completion_length)
    return PolicyLoss(loss, tokens.mean(kl.detach()), tokens.mean(clipped))


def _by_sign(advantages: Tensor, name: str, values: BySign) -> Tensor:
    check.require(OP, isinstance(values, tuple) and len(values) == 2 and min(values) > 0, name, values, "two above 0")
    return torch.where(advantages > 0, *values)


def _gamma_weights(log_ratio: Tensor, sampler_ratio: Tensor | None, shape: Tensor, rate: Tensor) -> Tensor:
    """VESPO's weight of each sequence: a gamma density of its ratio, scaled to be 1 where that is 1."""
    total = log_ratio.clamp(-GREATEST_LOG, GREATEST_LOG).sum(-1, keepdim=True)
    if sampler_ratio is not None:
        total = total + sampler_ratio.log().clamp(LEAST_LOG, GREATEST_LOG).sum(-1, keepdim=True)
    total = total.clamp(LEAST_LOG, GREATEST_LOG)
    return (shape * total - rate * total.expm1()).exp()


def _reduced(
    tokens: Tokens, losses: Tensor, loss_type: GrpoType, count: Tensor | int | None, length: int | None
) -> Tensor:
    match loss_type:
        case "grpo" | "sapo":
            return batch_mean(tokens.means(losses))
        case "bnpo":
            return tokens.mean(losses)
        case "luspo":
            return batch_mean(tokens.sums(losses))
        case "dr_grpo":
            if length is None or length <= 0:
                raise ValueError(f"{OP}: `max_completion_length` is {length}, but must be positive for dr_grpo")
            return batch_mean(tokens.sums(losses)) / length
    ranks = dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1
    if count is None:
        count = tokens.kept.sum()
        if ranks > 1:
            dist.all_reduce(count)
    # The ranks' gradients will be averaged.
    return tokens.masked(losses).sum() * ranks / (count.clamp(min=1) if isinstance(count, Tensor) else max(count, 1))
