"""Modules over `kernary.functional`, and a linear layer with weights in six bits."""

from kernary.nn._fp6 import Fp6Linear
from kernary.nn._losses import CrossEntropyLoss, JSDLoss, KLDivLoss, LinearCrossEntropyLoss
from kernary.nn._norms import GroupNorm, LayerNorm, RMSNorm

__all__ = [
    "CrossEntropyLoss",
    "Fp6Linear",
    "GroupNorm",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "RMSNorm",
]
