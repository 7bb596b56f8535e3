"""The casts that torch's own ops would make, by promotion or under autocast."""

from typing import overload

import torch
from torch import Tensor

HALVES = (torch.float16, torch.bfloat16)


def promoted(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    if a.dtype == b.dtype:
        return a, b
    dtype = torch.promote_types(a.dtype, b.dtype)
    return a.to(dtype), b.to(dtype)


@overload
def beside(data: Tensor, parameter: Tensor) -> Tensor: ...
@overload
def beside(data: Tensor, parameter: Tensor | None) -> Tensor | None: ...
def beside(data: Tensor, parameter: Tensor | None) -> Tensor | None:
    """`parameter` as kernels take it: in the dtype of `data`, or in f32."""
    if parameter is not None and parameter.dtype != data.dtype and parameter.dtype in HALVES:
        return parameter.float()
    return parameter


def of_autocast(data: Tensor) -> torch.dtype | None:
    """The dtype in which autocast would multiply `data`, if it is on."""
    kind = "cuda" if data.is_cuda else "cpu"
    if data.dtype == torch.float64 or not torch.is_autocast_enabled(kind):
        return None
    return torch.get_autocast_dtype(kind)


def widened_by_autocast(data: Tensor) -> Tensor:
    """For the ops that autocast runs in f32 on a GPU, and leaves alone on the CPU."""
    if data.is_cuda and torch.is_autocast_enabled("cuda") and data.dtype in HALVES:
        return data.float()
    return data


def multiplied_in(autocast: torch.dtype | None, tensor: Tensor | None) -> Tensor | None:
    return tensor if autocast is None or tensor is None else tensor.to(autocast)
