"""Fused ops with gradients. docs/ops.md has each one's formula and rounding.

Data is f32, f16 or bf16, and stays where it is. Views are taken as they are, and copied only if no kernel takes their
layout. Losses are f32. Nothing here is differentiable twice, apart from `rope` and `add`.
"""

from kernary._preference import cpo_loss, dpo_loss, grpo_loss, kto_loss, orpo_loss, simpo_loss
from kernary.functional._activations import (
    activation,
    add,
    gated_activation,
    geglu,
    gelu,
    log_softmax,
    multiply,
    softmax,
    squared_relu,
    swiglu,
)
from kernary.functional._arguments import Activation as Activation
from kernary.functional._arguments import Casting as Casting
from kernary.functional._arguments import KlReduction as KlReduction
from kernary.functional._arguments import Reduction as Reduction
from kernary.functional._attention import attention
from kernary.functional._experts import experts
from kernary.functional._heads import TokenScores as TokenScores
from kernary.functional._heads import linear_cross_entropy, linear_jsd, linear_kl_div, linear_log_probs
from kernary.functional._losses import cross_entropy, jsd, kl_div, tvd
from kernary.functional._norms import (
    add_layer_norm,
    add_rms_norm,
    dyt,
    gated_rms_norm,
    group_norm,
    layer_norm,
    poly_norm,
    rms_norm,
)
from kernary.functional._rotary import rope

__all__ = [
    "activation",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "cpo_loss",
    "cross_entropy",
    "dpo_loss",
    "dyt",
    "experts",
    "gated_activation",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "group_norm",
    "grpo_loss",
    "jsd",
    "kl_div",
    "kto_loss",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "linear_log_probs",
    "log_softmax",
    "multiply",
    "orpo_loss",
    "poly_norm",
    "rms_norm",
    "rope",
    "simpo_loss",
    "softmax",
    "squared_relu",
    "swiglu",
    "tvd",
]
