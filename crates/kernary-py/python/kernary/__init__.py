"""Fused training and inference kernels for PyTorch, on CUDA, ROCm and the CPU.

The public names are those in the `__all__` of this package, `functional`, `nn` and `optim`. Their examples assume
`import torch` and `import kernary`.
"""

from kernary import _transformers, functional, nn, optim
from kernary._backend import synchronize
from kernary._checkpoint import load_checkpoint
from kernary._config import Fp6Config
from kernary._native import FaultError, UnsupportedError, __version__
from kernary._patch import Fusion, PatchReport, patch, unpatch
from kernary._pretrained import from_pretrained
from kernary._quantize import dequantize, quantize
from kernary._query import Support, query
from kernary._trainers import patch_trainer

__all__ = [
    "FaultError",
    "Fp6Config",
    "Fusion",
    "PatchReport",
    "Support",
    "UnsupportedError",
    "__version__",
    "dequantize",
    "from_pretrained",
    "functional",
    "load_checkpoint",
    "nn",
    "optim",
    "patch",
    "patch_trainer",
    "quantize",
    "query",
    "synchronize",
    "unpatch",
]

_transformers.join()
