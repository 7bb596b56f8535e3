"""Each function of kernary.functional beside the same formula in plain torch."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import kernary.functional as K
import pytest
import torch
import torch.nn.functional as F

ROWS, WIDTH, CLASSES = (2, 5), 24, 37
X, ROW, LOGITS, HEAD = (*ROWS, WIDTH), (WIDTH,), (*ROWS, CLASSES), (CLASSES, WIDTH)
LABELS = [[3, -100, 36, 0, 7], [-100, -100, 12, 12, 30]]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


@dataclass
class Case:
    shapes: list[tuple[int, ...]]
    """Of the tensors that get gradients."""
    fused: Callable
    plain: Callable
    constants: Callable = lambda device, dtype: []

    def inputs(self, device, dtype=torch.float32):
        leaves = [torch.randn(shape).to(device, dtype).requires_grad_() for shape in self.shapes]
        return leaves + self.constants(device, dtype)


def results(function, inputs):
    """The outputs, then the gradients under upstream ones that every dtype holds exactly."""
    outputs = function(*inputs)
    outputs = list(outputs) if isinstance(outputs, tuple) else [outputs]
    upstream = [(torch.arange(y.numel(), device=y.device) % 7 / 4 - 0.75).view(y.shape).to(y.dtype) for y in outputs]
    gradients = torch.autograd.grad(outputs, [x for x in inputs if x.requires_grad], upstream)
    return [y.detach() for y in outputs] + list(gradients)


def in_f64(inputs):
    return [
        x.detach().cpu().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.cpu() for x in inputs
    ]


def assert_near(found, expected, dtype=torch.float32):
    for ours, theirs in zip(found, expected, strict=True):
        atol = TOLERANCE[dtype] * theirs.abs().max().item()
        torch.testing.assert_close(ours.cpu().double(), theirs.cpu().double(), rtol=0, atol=atol)


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), rtol=0, atol=0)


def labels(device, dtype=None):
    return [torch.tensor(LABELS, device=device)]


def labels_and_weights(device, dtype):
    return [*labels(device), (torch.rand(CLASSES) + 0.5).to(device, dtype)]


def log_probabilities(device, dtype):
    return [torch.randn(LOGITS).log_softmax(-1).to(device, dtype)]


def tables(interleaved, batch, rotary):
    def make(device, dtype):
        angles = 3 * torch.randn(batch, 5, rotary // 2)
        angles = angles.repeat_interleave(2, -1) if interleaved else angles.repeat(1, 1, 2)
        return [angles.cos().to(device, dtype), angles.sin().to(device, dtype)]

    return make


def rms_norm(x, weight=1.0, offset=0.0):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * (offset + weight)


def layer_norm(x, *parameters):
    return F.layer_norm(x, ROW, *parameters)


def after_add(norm, scale):
    return lambda x, residual, *parameters: (norm(residual + scale * x, *parameters), residual + scale * x)


def gated(activation):
    def plain(gate, up=None):
        gate, up = gate.chunk(2, -1) if up is None else (gate, up)
        return activation(gate) * up

    return plain


def rope(q, k, cos, sin, interleaved=False):
    def turn(heads):
        x, rest = heads[..., : cos.shape[-1]], heads[..., cos.shape[-1] :]
        a, b = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        partner = torch.stack([-b, a], -1).flatten(-2) if interleaved else torch.cat([-b, a], -1)
        return torch.cat([x * cos[:, None] + partner * sin[:, None], rest], -1)

    return turn(q), turn(k)


def attention(q, k, v, sinks=None, key_ranges=None, causal=False, window=99, scale=8**-0.5, softcap=None):
    k, v = (x.repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores, keys = scale * q @ k.mT, torch.arange(k.shape[2])
    behind = keys[-q.shape[2] :, None] - keys
    seen = (behind.abs() < window) & (behind >= (0 if causal else -99))
    if key_ranges is not None:
        seen = seen & (key_ranges[:, None, :, :1] <= keys) & (keys < key_ranges[:, None, :, 1:])
    scores = (scores if softcap is None else softcap * (scores / softcap).tanh()).masked_fill(~seen, -torch.inf)
    if sinks is not None:
        scores = torch.cat([scores, sinks[:, None, None].expand(*q.shape[:3], 1)], -1)
    return scores.softmax(-1)[..., : len(keys)] @ v


def from_projections(function):
    return lambda q, k, cos, sin: function(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def cross_entropy(logits, labels, class_weight=None, reduction="mean", **options):
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), class_weight, reduction=reduction, **options)
    return loss.view(labels.shape) if reduction == "none" else loss


def capped_loss(logits, labels):
    z = 3 * torch.tanh(logits * 0.5 / 3)
    return (cross_entropy(z, labels, reduction="sum") + 0.01 * (z.logsumexp(-1).square() * (labels >= 0)).sum()) / 11


def linear_loss(x, weight, labels, bias=None, **options):
    return cross_entropy(F.linear(x, weight, bias), labels, **options)


def jsd(x, log_target, labels):
    mixture = (0.3 * log_target.exp() + 0.7 * x.exp()).log()
    rows = (0.3 * log_target.exp() * (log_target - mixture) + 0.7 * x.exp() * (x - mixture)).sum(-1)
    return rows[labels >= 0].mean()


def poly_norm(x, weight, bias=0.0):
    return sum(factor * rms_norm(x**power) for factor, power in zip(weight, (3, 2, 1), strict=True)) + bias


def gated_rms_norm(x, gate, weight, groups=1):
    return rms_norm((x * F.silu(gate)).unflatten(-1, (groups, -1))).flatten(-2) * weight


def clamped(gate, up, limit=1.5):
    """As in gpt-oss."""
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-limit, limit) + 1)


def tempered(x, weight, bias=None, temperature=1.0, logit_scale=1.0, softcap=None):
    z = F.linear(x / 4, weight, bias) * logit_scale
    return (z if softcap is None else softcap * torch.tanh(z / softcap)) / temperature


def token_scores(x, weight, labels, bias=None, **options):
    ln_p = tempered(x, weight, bias, **options).log_softmax(-1)
    scores = ln_p.gather(-1, labels.clamp(min=0)[..., None])[..., 0], -(ln_p.exp() * ln_p).sum(-1)
    return tuple(score * (labels >= 0) for score in scores)


def teacher(device, dtype):
    return [torch.randn(shape).to(device, dtype) for shape in [(*ROWS, 16), (CLASSES, 16)]] + labels(device)


def linear_kl_div(x, weight, teacher_x, teacher_weight, labels):
    ln_q, ln_p = tempered(x, weight).log_softmax(-1), tempered(teacher_x, teacher_weight).log_softmax(-1)
    return (ln_q.exp() * (ln_q - ln_p)).sum(-1) * (labels >= 0)


def choices(device, dtype):
    """Of three experts, of which none chooses the second. 3 stands for one on another device."""
    return [torch.tensor([[0, 2], [2, 0], [3, 2], [3, 3], [0, 0]], device=device)]


def experts(gate, x, weights, first, second, index, first_bias=None, second_bias=None):
    y = 0
    for expert in range(len(first)):
        hidden = F.linear(x / 4, first[expert], None if first_bias is None else first_bias[expert])
        result = F.linear(gate(hidden), second[expert], None if second_bias is None else second_bias[expert])
        y = y + result * (weights * (index == expert)).sum(-1, keepdim=True)
    return y


def _linear(**options):
    return lambda x, weight, labels: K.linear_cross_entropy(x / 4, weight, labels, **options)


CAPPED = {"softcap": 3.0, "logit_scale": 0.5, "z_loss": 0.01, "divisor": 11}
TEMPERED = {"temperature": 0.7, "logit_scale": 0.5, "softcap": 3.0}
GPT_OSS = {"limit": 1.5, "alpha": 1.702, "up_offset": 1.0}
ROUTED = [(5, WIDTH), (5, 2)]
CASES = {
    "rms_norm": Case([X, ROW], K.rms_norm, rms_norm),
    "rms_norm-bare": Case([X], K.rms_norm, rms_norm),
    "rms_norm-gemma": Case([X, ROW], partial(K.rms_norm, offset=1.0, casting="gemma"), partial(rms_norm, offset=1.0)),
    "add_rms_norm": Case([X, X, ROW], partial(K.add_rms_norm, branch_scale=0.22), after_add(rms_norm, 0.22)),
    "add_rms_norm-unscaled": Case([X, X, ROW], K.add_rms_norm, after_add(rms_norm, 1)),
    "add_rms_norm-y": Case([X, X], lambda x, r: K.add_rms_norm(x, r)[0], lambda x, r: rms_norm(x + r)),
    "add_rms_norm-sum": Case([X, X], lambda x, r: K.add_rms_norm(x, r)[1], torch.add),
    "gated_rms_norm": Case([X, X, ROW], K.gated_rms_norm, gated_rms_norm),
    "gated_rms_norm-groups": Case([X, X, ROW], partial(K.gated_rms_norm, groups=3), partial(gated_rms_norm, groups=3)),
    "gated_rms_norm-first": Case(
        [X, X, ROW],
        partial(K.gated_rms_norm, norm_before_gate=True, activation="sigmoid", casting="gemma"),
        lambda x, gate, weight: rms_norm(x, weight) * gate.sigmoid(),
    ),
    "layer_norm": Case([X, ROW, ROW], K.layer_norm, layer_norm),
    "add_layer_norm": Case([X, X, ROW, ROW], partial(K.add_layer_norm, branch_scale=2.0), after_add(layer_norm, 2)),
    "group_norm": Case(
        [(2, 6, 3, 4), (6,), (6,)], lambda x, w, b: K.group_norm(x, 2, w, b), lambda x, w, b: F.group_norm(x, 2, w, b)
    ),
    "dyt": Case([X, (1,), ROW, ROW], K.dyt, lambda x, alpha, w, b: w * torch.tanh(alpha * x) + b),
    "dyt-bare": Case([X, ()], K.dyt, lambda x, alpha: torch.tanh(alpha * x)),
    "poly_norm": Case([X, (3,), ()], K.poly_norm, poly_norm),
    "add": Case([X, X], K.add, torch.add),
    "multiply": Case([X, X], K.multiply, torch.mul),
    "multiply-broadcast": Case([ROW, X], K.multiply, torch.mul),
    "gelu": Case([X], K.gelu, F.gelu),
    "gelu-tanh": Case([X], partial(K.gelu, approximate="tanh"), partial(F.gelu, approximate="tanh")),
    "squared_relu": Case([X], K.squared_relu, lambda x: x.relu().square()),
    "swiglu": Case([X, X], K.swiglu, gated(F.silu)),
    "swiglu-halves": Case([X], K.swiglu, gated(F.silu)),
    "geglu": Case([X, X], K.geglu, gated(F.gelu)),
    "geglu-tanh-halves": Case([X], partial(K.geglu, approximate="tanh"), gated(partial(F.gelu, approximate="tanh"))),
    "activation": Case([X], partial(K.activation, alpha=1.702), lambda x: x * torch.sigmoid(1.702 * x)),
    "gated_activation": Case([X, X], partial(K.gated_activation, **GPT_OSS), clamped),
    "gated_activation-halves": Case([X], partial(K.gated_activation, activation="gelu"), gated(F.gelu)),
    "experts": Case(
        [*ROUTED, (3, 32, WIDTH), (3, WIDTH, 16)],
        lambda x, weights, first, second, index: K.experts(x / 4, index, weights, first, second),
        partial(experts, gated(F.silu)),
        choices,
    ),
    # The bound is out of reach, since rounding would carry some values across it.
    "experts-transposed": Case(
        [*ROUTED, (3, WIDTH, 32), (3, 16, WIDTH), (3, 32), (3, WIDTH)],
        lambda x, w, a, b, c, d, index: K.experts(
            x / 4, index, w, a, b, c, d, transposed=True, gate="interleaved", **{**GPT_OSS, "limit": 50.0}
        ),
        lambda x, w, a, b, c, d, index: experts(
            lambda h: clamped(h[:, ::2], h[:, 1::2], 50), x, w, a.mT, b.mT, index, c, d
        ),
        choices,
    ),
    "experts-ungated": Case(
        [*ROUTED, (3, 16, WIDTH), (3, WIDTH, 16)],
        lambda x, w, a, b, index: K.experts(x / 4, index, w, a, b, gate="none", activation="squared_relu"),
        partial(experts, lambda hidden: hidden.relu().square()),
        choices,
    ),
    "rope-lanes": Case(
        [(2, 4, 5, 8)],
        lambda q, cos, sin: K.rope(q, None, cos, sin, tables="lanes")[0],
        lambda q, cos, sin: rope(q, q, cos, sin)[0],
        lambda device, dtype: [torch.randn(1, 5, 6).to(device, dtype) for _ in range(2)],
    ),
    "rope-pairs": Case(
        [(2, 4, 5, 8), (2, 1, 5, 8)],
        lambda q, k, cos, sin: K.rope(q, k, cos[..., :3], sin[..., :3], tables="pairs"),
        rope,
        tables(False, 2, 6),
    ),
    "rope": Case([(2, 5, 4, 8), (2, 5, 2, 8)], from_projections(K.rope), from_projections(rope), tables(False, 1, 8)),
    "rope-partial-interleaved": Case(
        [(2, 4, 5, 8), (2, 1, 5, 8)],
        partial(K.rope, interleaved=True),
        partial(rope, interleaved=True),
        tables(True, 2, 4),
    ),
    "attention": Case(
        [(2, 5, 4, 8), (2, 7, 2, 8), (2, 7, 2, 8)],
        lambda *heads: K.attention(*(x.transpose(1, 2) for x in heads), causal=True),
        lambda *heads: attention(*(x.transpose(1, 2) for x in heads), causal=True),
    ),
    "attention-options": Case(
        [(2, 4, 5, 8), (2, 1, 5, 8), (2, 1, 5, 8), (4,)],
        lambda q, k, v, sinks, ranges: K.attention(
            q, k, v, sinks=sinks, key_ranges=ranges, window=3, scale=0.7, softcap=2.0
        ),
        partial(attention, window=3, scale=0.7, softcap=2.0),
        lambda device, dtype: [
            torch.tensor([[[0, 2]] * 2 + [[2, 5]] * 3, [[1, 4]] * 4 + [[0, 0]]], device=device).int()
        ],
    ),
    "softmax": Case([X], K.softmax, partial(F.softmax, dim=-1)),
    "log_softmax-dim": Case([X], partial(K.log_softmax, dim=1), partial(F.log_softmax, dim=1)),
    "cross_entropy": Case([LOGITS], K.cross_entropy, cross_entropy, labels),
    "cross_entropy-capped": Case([LOGITS], partial(K.cross_entropy, **CAPPED), capped_loss, labels),
    "cross_entropy-each": Case(
        [LOGITS],
        lambda x, y, w: K.cross_entropy(x, y, class_weight=w, reduction="none", label_smoothing=0.1),
        partial(cross_entropy, reduction="none", label_smoothing=0.1),
        labels_and_weights,
    ),
    "linear_cross_entropy": Case([X, HEAD], _linear(), lambda x, w, y: linear_loss(x / 4, w, y), labels),
    "linear_cross_entropy-capped-kept": Case(
        [X, HEAD], _linear(max_kept_rows=8, **CAPPED), lambda x, w, y: capped_loss(F.linear(x / 4, w), y), labels
    ),
    "linear_cross_entropy-each": Case(
        [X, HEAD], _linear(reduction="none"), lambda x, w, y: linear_loss(x / 4, w, y, reduction="none"), labels
    ),
    "linear_cross_entropy-bias-sum": Case(
        [X, HEAD, (CLASSES,)],
        lambda x, w, b, y, c: K.linear_cross_entropy(x / 4, w, y, b, reduction="sum", class_weight=c),
        lambda x, w, b, y, c: linear_loss(x / 4, w, y, b, reduction="sum", class_weight=c),
        labels_and_weights,
    ),
    "linear_log_probs": Case([X, HEAD], lambda x, w, y: K.linear_log_probs(x / 4, w, y)[:2], token_scores, labels),
    "linear_log_probs-tempered-kept": Case(
        [X, HEAD, (CLASSES,)],
        lambda x, w, b, y: K.linear_log_probs(x / 4, w, y, b, max_kept_rows=8, **TEMPERED).log_probs,
        lambda x, w, b, y: token_scores(x, w, y, b, **TEMPERED)[0],
        labels,
    ),
    "linear_log_probs-entropy": Case(
        [X, HEAD],
        lambda x, w, y: K.linear_log_probs(x / 4, w, y).entropy,
        lambda *inputs: token_scores(*inputs)[1],
        labels,
    ),
    "linear_jsd": Case(
        [X, HEAD],
        lambda x, w, t, u, y: K.linear_jsd(x / 4, w, t / 4, u, y, beta=0.3, teacher_softcap=2.0, **TEMPERED),
        lambda x, w, t, u, y: jsd(
            tempered(x, w, **TEMPERED).log_softmax(-1), tempered(t, u, temperature=0.7, softcap=2.0).log_softmax(-1), y
        ),
        teacher,
    ),
    "linear_kl_div": Case(
        [X, HEAD],
        lambda x, w, t, u, y: K.linear_kl_div(x / 4, w, t / 4, u, y, reverse=True, reduction="none"),
        linear_kl_div,
        teacher,
    ),
    "kl_div": Case(
        [LOGITS],
        lambda x, t: K.kl_div(x.flatten(0, 1), t.flatten(0, 1), log_target=True),
        lambda x, t: F.kl_div(x, t, reduction="sum", log_target=True) / 10,
        log_probabilities,
    ),
    "kl_div-each": Case(
        [LOGITS],
        lambda x, t: K.kl_div(x, t.exp(), reduction="none"),
        lambda x, t: F.kl_div(x, t.exp(), reduction="none"),
        log_probabilities,
    ),
    "tvd": Case(
        [LOGITS],
        K.tvd,
        lambda x, t, y: ((x - t).abs().sum(-1) / 2)[y >= 0].mean(),
        lambda device, dtype: [log_probabilities(device, dtype)[0].exp(), *labels(device)],
    ),
    "jsd": Case(
        [LOGITS],
        lambda x, t, y: K.jsd(x - 4, t, y, beta=0.3),
        lambda x, t, y: jsd(x - 4, t, y),
        lambda device, dtype: log_probabilities(device, dtype) + labels(device),
    ),
}

every_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)
each_function = pytest.mark.parametrize(
    "case", [pytest.param(case, id=name) for name, case in CASES.items() if "-" not in name]
)
