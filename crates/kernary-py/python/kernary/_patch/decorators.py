"""The decorators that transformers puts on a forward: for checkpointing, experts, renamed keywords and tuples."""

import inspect
from types import CellType, FunctionType
from typing import Any

from torch import nn

from .guards import Function, enclosed, origin

# When it is installed, this package wraps attention and its RoPE so that it can swap in a kernel on request.
HUB_KERNELS = "kernels."
SOURCES = ("transformers.", "torch.utils._contextlib", HUB_KERNELS)


def is_decorator(function: Function) -> bool:
    inner = getattr(function, "__wrapped__", None)
    if inner is None or not origin(function).startswith(SOURCES):
        return False
    return any(cell.cell_contents is inner for cell in function.__closure__ or ())


def undecorated(forward: Function) -> Function:
    body: Function = inspect.unwrap(forward, stop=lambda each: not is_decorator(each))
    return body


def redecorated(forward: Function, body: Function) -> Function:
    """`body` inside copies of the decorators of `forward`, so that a fusion bypasses none of them."""
    if not is_decorator(forward):
        return body
    inner = vars(forward)["__wrapped__"]
    replacement = CellType(redecorated(inner, body))
    cells = tuple(replacement if cell.cell_contents is inner else cell for cell in forward.__closure__ or ())
    copy = FunctionType(forward.__code__, forward.__globals__, None, forward.__defaults__, cells)
    copy.__kwdefaults__ = forward.__kwdefaults__
    return copy


def unwrapped_from_hub(callee: Any) -> Any:
    """The function that `HUB_KERNELS` has wrapped in a module, or else `callee`."""
    forward = getattr(type(callee), "forward", None)
    if isinstance(callee, nn.Module) and origin(forward).startswith(HUB_KERNELS):
        return next((each for each in enclosed(forward) if isinstance(each, FunctionType)), callee)
    return callee
