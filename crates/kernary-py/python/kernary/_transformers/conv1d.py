"""The FP6 layer for GPT-2 and its kin."""

import torch
from transformers.pytorch_utils import Conv1D

from kernary.nn._fp6 import Fp6Layer, Fp6Linear


@Fp6Linear.register
class Fp6Conv1D(Fp6Layer, Conv1D):  # type: ignore[misc]
    """An `Fp6Linear` that is a `Conv1D` and not a `Linear`, since PEFT takes the way round of `weight` from that."""

    _dense_class = Conv1D
    _is_transposed = True

    __repr__ = torch.nn.Module.__repr__
