"""Fused training and inference kernels for PyTorch, on CUDA, ROCm and the CPU."""

from kernary import functional, nn, optim
from kernary._backend import synchronize
from kernary._checkpoint import load_checkpoint
from kernary._native import FaultError, UnsupportedError, __version__
from kernary._patch import PatchReport, patch, unpatch
from kernary._pretrained import from_pretrained
from kernary._quantize import quantize

__all__ = [
    "FaultError",
    "PatchReport",
    "UnsupportedError",
    "__version__",
    "from_pretrained",
    "functional",
    "load_checkpoint",
    "nn",
    "optim",
    "patch",
    "quantize",
    "synchronize",
    "unpatch",
]
