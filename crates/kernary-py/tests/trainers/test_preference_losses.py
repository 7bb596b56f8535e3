"""The alignment losses, against their papers' formulas in f64, a sequence at a time and on whole logits."""

import math

import pytest
import torch
from kernary import functional as K

BETA, NOISE, TAU = 0.3, 0.1, 0.4
LENGTHS = [7, 3, 5, 6, 7, 1]


def sigmoid(value):
    return 1 / (1 + torch.exp(-value))


def nls(value):
    return -torch.log(sigmoid(value))


def exo(chosen, rejected):
    policy = torch.stack([BETA * chosen, BETA * rejected]).softmax(0)
    return (policy * (policy / policy.new_tensor([1 - NOISE, NOISE])).log()).sum()


def discopop(chosen, rejected):
    rho = BETA * (chosen - rejected)
    return (1 - sigmoid(rho / TAU)) * nls(rho) + sigmoid(rho / TAU) * torch.exp(-rho)


# Of the log-ratios of a chosen and a rejected sequence.
DPO = {
    "sigmoid": lambda c, r: nls(BETA * (c - r)),
    "hinge": lambda c, r: (1 - BETA * (c - r)).clamp(min=0),
    "ipo": lambda c, r: (c - r - 1 / (2 * BETA)) ** 2,
    "robust": lambda c, r: ((1 - NOISE) * nls(BETA * (c - r)) - NOISE * nls(BETA * (r - c))) / (1 - 2 * NOISE),
    "exo_pair": exo,
    "nca_pair": lambda c, r: nls(BETA * c) + 0.5 * nls(-BETA * c) + 0.5 * nls(-BETA * r),
    "bco_pair": lambda c, r: nls(BETA * c) + nls(-BETA * r),
    "sppo_hard": lambda c, r: (c - 1 / (2 * BETA)) ** 2 + (r + 1 / (2 * BETA)) ** 2,
    "apo_zero": lambda c, r: 1 - sigmoid(BETA * c) + sigmoid(BETA * r),
    "apo_down": lambda c, r: sigmoid(BETA * c) + 1 - sigmoid(BETA * (c - r)),
    "discopop": discopop,
}
DPO_OPTIONS = {"robust": {"label_smoothing": NOISE}, "exo_pair": {"label_smoothing": NOISE}}
DPO_OPTIONS["discopop"] = {"discopop_tau": TAU}


class Batch:
    """`log_probs` comes from the fused head. `rows` has each sequence's kept ones, from logits in f64."""

    def __init__(self, device):
        self.inputs = [torch.randn(shape).to(device).requires_grad_() for shape in ((6, 7, 8), (19, 8))]
        self.mask = (torch.arange(7) < torch.tensor(LENGTHS)[:, None]).to(device)
        labels = torch.randint(19, (6, 7)).to(device)
        self.log_probs = K.linear_log_probs(*self.inputs, labels).log_probs
        logits = self.inputs[0].double() @ self.inputs[1].double().T
        self.whole = logits.log_softmax(-1).gather(-1, labels[..., None])[..., 0]
        self.rows = self.kept(self.whole)
        self.ref, self.old = (self.near(spread) for spread in (0.8, 0.3))

    def near(self, spread):
        values = self.log_probs.detach() + spread * torch.randn(6, 7).to(self.mask.device)
        return values.masked_fill(~self.mask, math.nan)

    def kept(self, values):
        return [row[:length].double() for row, length in zip(values, LENGTHS, strict=True)]

    def ratios(self, reduce):
        return torch.stack([reduce(row - ref) for row, ref in zip(self.rows, self.kept(self.ref), strict=True)])

    def scores(self, reduce):
        return torch.stack([reduce(row) for row in self.rows])

    def nll(self):
        return -torch.cat(self.rows[:3]).mean()

    def assert_same(self, found, expected):
        results = ([each.float(), *torch.autograd.grad(each, self.inputs)] for each in (found, expected))
        torch.testing.assert_close(*results, rtol=1e-4, atol=2e-5)


@pytest.fixture
def batch(device):
    return Batch(device)


def over_pairs(term, scores):
    return sum(map(term, scores[:3], scores[3:])) / 3


@pytest.mark.parametrize("loss_type", DPO)
def test_dpo(loss_type, batch):
    options = DPO_OPTIONS.get(loss_type, {})
    loss, rewards = K.dpo_loss(batch.log_probs, batch.mask, batch.ref, beta=BETA, loss_type=loss_type, **options)
    ratios = batch.ratios(torch.mean if loss_type == "ipo" else torch.sum)
    torch.testing.assert_close(rewards, BETA * ratios.detach().float(), rtol=1e-4, atol=1e-5)
    batch.assert_same(loss, over_pairs(DPO[loss_type], ratios))


def test_dpo_on_means_with_no_reference_and_a_cross_entropy(batch):
    loss = K.dpo_loss(batch.log_probs, batch.mask, None, beta=BETA, average_log_prob=True, nll_weight=0.7).loss
    batch.assert_same(loss, over_pairs(DPO["sigmoid"], batch.scores(torch.mean)) + 0.7 * batch.nll())


def smoothed(margin):
    return (1 - NOISE) * nls(margin) + NOISE * nls(-margin)


def test_cpo(batch):
    loss = K.cpo_loss(batch.log_probs, batch.mask, beta=BETA, label_smoothing=NOISE).loss
    batch.assert_same(loss, over_pairs(lambda c, r: smoothed(BETA * (c - r)), batch.scores(torch.sum)) + batch.nll())


def test_simpo(batch):
    loss = K.simpo_loss(batch.log_probs, batch.mask, beta=2.0, gamma=0.8, label_smoothing=NOISE, nll_weight=0).loss
    batch.assert_same(loss, over_pairs(lambda c, r: smoothed(2 * (c - r) - 0.8), batch.scores(torch.mean)))


@pytest.mark.parametrize("on_every_token", [False, True])
def test_orpo(on_every_token, batch):
    nll_mask = torch.ones_like(batch.mask) if on_every_token else None
    loss = K.orpo_loss(batch.log_probs, batch.mask, beta=BETA, nll_mask=nll_mask).loss
    likelihoods = batch.scores(torch.mean).exp()
    term = over_pairs(lambda c, r: nls(torch.log(c / r)), likelihoods / (1 - likelihoods))
    batch.assert_same(loss, BETA * term + (-batch.whole[:3].mean() if on_every_token else batch.nll()))


def test_kto(batch):
    desirable = [True, False, False, True, True, False]
    flags = torch.tensor(desirable, device=batch.mask.device)
    loss = K.kto_loss(batch.log_probs, batch.mask, batch.ref, flags, beta=BETA, kl=0.6).loss
    pairs = zip(batch.ratios(torch.sum), desirable, strict=True)
    batch.assert_same(loss, sum(1 - sigmoid(BETA * (r - 0.6 if good else 0.6 - r)) for r, good in pairs) / 6)


ADVANTAGES = [1.0, -0.5, 0.7, -1.2, 0.0, 0.4]


def policy_gain(loss_type, options, row, old, advantage, sampler):
    """Each token's term of the objective, its ratio, and whether that was clipped."""
    ratio = (row - old).exp()
    if options.get("importance_sampling_level") == "sequence":
        ratio = (ratio.prod() ** (1 / len(row))).expand_as(row)
    never = torch.zeros_like(row, dtype=torch.bool)
    if loss_type == "vespo":
        (k, rate), weight = ((2, 3) if advantage >= 0 else (3, 2)), (ratio * sampler).prod().detach()
        return weight**k * torch.exp(rate * (1 - weight)) * advantage * row, ratio, never
    if loss_type == "sapo":
        tau = 1.0 if advantage > 0 else 1.05
        return sampler * 4 / tau * sigmoid(tau * (ratio - 1)) * advantage, ratio, never
    if loss_type == "cispo":
        bound = options["epsilon_high"]
        return sampler * ratio.detach().clamp(max=bound) * advantage * row, ratio, (ratio > bound) & (advantage > 0)
    low, high = 1 - options.get("epsilon_low", 0.2), 1 + options.get("epsilon_high", 0.2)
    if advantage >= 0:
        return sampler * ratio.clamp(max=high) * advantage, ratio, (ratio > high) & (advantage > 0)
    return sampler * ratio.clamp(low, options.get("delta", math.inf)) * advantage, ratio, ratio < low


GRPO = [
    ("dapo", {}),
    ("dapo", {"num_items_in_batch": 50, "epsilon_low": 0.1, "epsilon_high": 0.28, "delta": 1.3}),
    ("grpo", {"use_bias_correction_kl": True}),
    ("grpo", {"importance_sampling_level": "sequence", "epsilon_low": 0.01, "epsilon_high": 0.01}),
    ("bnpo", {}),
    ("dr_grpo", {"max_completion_length": 9}),
    ("luspo", {"importance_sampling_level": "sequence"}),
    ("cispo", {"epsilon_high": 1.1}),
    ("sapo", {}),
    ("vespo", {}),
]


@pytest.mark.parametrize(("loss_type", "options"), GRPO)
def test_grpo(loss_type, options, batch):
    advantages, sampler = batch.ref.new_tensor(ADVANTAGES), (batch.near(0.1) - batch.log_probs.detach()).exp()
    common = {"old_log_probs": batch.old, "sampler_ratio": sampler, "beta": BETA, "loss_type": loss_type}
    found = K.grpo_loss(batch.log_probs, batch.mask, batch.ref, advantages, **common, **options)

    losses, kls, clips = [], [], []
    columns = (batch.rows, *map(batch.kept, (batch.old, batch.ref, sampler)), ADVANTAGES)
    for row, old, ref, weight, advantage in zip(*columns, strict=True):
        gain, ratio, clipped = policy_gain(loss_type, options, row, old, advantage, weight)
        kls.append(((ref - row).exp() - (ref - row) - 1) * (ratio if options.get("use_bias_correction_kl") else 1))
        losses.append(BETA * kls[-1] - gain)
        clips.append(clipped)
    if loss_type in ("grpo", "sapo"):
        expected = sum(each.mean() for each in losses) / 6
    else:
        divisor = {"dr_grpo": 6 * 9, "luspo": 6}.get(loss_type, options.get("num_items_in_batch", sum(LENGTHS)))
        expected = torch.cat(losses).sum() / divisor
    assert found.kl.item() == pytest.approx(torch.cat(kls).mean().item(), rel=1e-4)
    assert found.clip_ratio.item() == pytest.approx(torch.cat(clips).float().mean().item())
    batch.assert_same(found.loss, expected)


def test_grpo_on_its_own_samples_is_the_policy_gradient(batch):
    loss = K.grpo_loss(batch.log_probs, batch.mask, None, batch.ref.new_tensor(ADVANTAGES), beta=0).loss
    terms = [advantage * (1 + row - row.detach()) for row, advantage in zip(batch.rows, ADVANTAGES, strict=True)]
    batch.assert_same(loss, -torch.cat(terms).mean())


LOSSES = {
    "dpo": lambda p, mask: K.dpo_loss(p, mask, p.detach() + 1, nll_weight=1.0),
    "discopop": lambda p, mask: K.dpo_loss(p, mask, None, loss_type="discopop"),
    "cpo": K.cpo_loss,
    "simpo": K.simpo_loss,
    "orpo": K.orpo_loss,
    "kto": lambda p, mask: K.kto_loss(p, mask, None, mask[:, 0]),
    "grpo": lambda p, mask: K.grpo_loss(p, mask, p.detach() + 1, p.new_ones(len(p))),
}


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("values", [[], [math.nan, math.nan], [0.0, -1.0], [-2000.0, 0.0]], ids=str)
def test_empty_certain_and_hopeless_sequences_are_finite(name, values, device):
    log_probs = torch.tensor(values, device=device).view(-1, 1).requires_grad_()
    loss = LOSSES[name](log_probs, ~log_probs.isnan()).loss
    assert loss.isfinite() and torch.autograd.grad(loss, log_probs)[0].isfinite().all()


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_compiles_whole(name, batch):
    inputs = batch.log_probs.detach(), batch.mask
    torch.testing.assert_close(
        torch.compile(LOSSES[name], backend="eager", fullgraph=True)(*inputs), LOSSES[name](*inputs)
    )


P, MASK, ONES = -torch.ones(2, 3), torch.ones(2, 3, dtype=torch.bool), torch.ones(2)
REFUSED = {
    r"dpo_loss: `log_probs` has shape \[3\]": lambda: K.dpo_loss(P[0], MASK[0], None),
    "cpo_loss: `log_probs` has 1 sequences": lambda: K.cpo_loss(P[:1], MASK[:1]),
    "`mask` is torch.int64": lambda: K.simpo_loss(P, MASK.long()),
    r"`ref_log_probs` has shape \[2\], but needs \[2, 3\]": lambda: K.dpo_loss(P, MASK, ONES),
    "`ref_log_probs` requires a gradient": lambda: K.dpo_loss(P, MASK, P.clone().requires_grad_()),
    "`loss_type` is 'kto'": lambda: K.dpo_loss(P, MASK, P, loss_type="kto"),
    "`label_smoothing` is set": lambda: K.dpo_loss(P, MASK, P, label_smoothing=0.1),
    "`label_smoothing` is None": lambda: K.dpo_loss(P, MASK, P, loss_type="exo_pair"),
    "`label_smoothing` is 0.5": lambda: K.dpo_loss(P, MASK, P, loss_type="robust", label_smoothing=0.5),
    "orpo_loss: `beta` is nan": lambda: K.orpo_loss(P, MASK, beta=math.nan),
    "`desirable` is torch.float32": lambda: K.kto_loss(P, MASK, P, ONES),
    r"`advantages` has shape \[2, 1\]": lambda: K.grpo_loss(P, MASK, P, ONES[:, None]),
    "`beta` is 0.04, but must be 0": lambda: K.grpo_loss(P, MASK, None, ONES),
    "`max_completion_length` is None": lambda: K.grpo_loss(P, MASK, P, ONES, loss_type="dr_grpo"),
    "`epsilon_low` is set": lambda: K.grpo_loss(P, MASK, P, ONES, loss_type="sapo", epsilon_low=0.2),
    "`importance_sampling_level` is 'sequence'": lambda: K.grpo_loss(
        P, MASK, P, ONES, loss_type="vespo", importance_sampling_level="sequence"
    ),
}


@pytest.mark.parametrize("message", REFUSED)
def test_a_bad_argument_is_named(message):
    with pytest.raises(ValueError, match=message):
        REFUSED[message]()
