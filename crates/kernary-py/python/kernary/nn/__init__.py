"""Modules over `kernary.functional`, and a linear layer with weights in six bits."""

from kernary.nn._fp6 import Fp6Linear
from kernary.nn._losses import CrossEntropyLoss, JSDLoss, KLDivLoss, LinearCrossEntropyLoss, TVDLoss
from kernary.nn._norms import DyT, GroupNorm, LayerNorm, PolyNorm, RMSNorm

__all__ = [
    "CrossEntropyLoss",
    "DyT",
    "Fp6Linear",
    "GroupNorm",
    "JSDLoss",
    "KLDivLoss",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "PolyNorm",
    "RMSNorm",
    "TVDLoss",
]
