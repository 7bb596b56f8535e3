"""A mixture of experts."""

from typing import Literal

import torch
from torch import Tensor

from kernary import _dtypes
from kernary._ops.experts import experts as layer
from kernary.functional._arguments import Activation


def experts(
    x: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    gate_up_proj: Tensor,
    down_proj: Tensor,
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    *,
    transposed: bool = False,
    gate: Literal["halves", "interleaved", "none"] = "halves",
    activation: Activation = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    clamp_activation: bool = False,
) -> Tensor:
    """For each token of `x`, `[tokens, H]`, the weighted sum of the MLPs that it chose, as in transformers' experts.

    The choices and their weights are `[tokens, K]`. `gate_up_proj` is `[E, 2I, H]` and `down_proj` `[E, H, I]`, or with
    `transposed` `[E, H, 2I]` and `[E, I, H]`. `gate` says which outputs of the first are the gate; with `"none"` there
    are only `I`. The last options are those of `gated_activation`. A choice of `E` stands for an expert on another
    device, and adds nothing. Any other outside `0..E` raises `FaultError`. Nothing waits for the device.

    >>> up, down = torch.tensor([[[1.0]], [[2.0]]]), torch.ones(2, 1, 1)
    >>> index, weights = torch.tensor([[1, 0], [2, 0]]), torch.full([2, 2], 0.5)
    >>> experts(torch.ones(2, 1), index, weights, up, down, gate="none", activation="squared_relu")
    tensor([[2.5000],
            [0.5000]])
    """
    autocast, parameters = _dtypes.of_autocast(x), (gate_up_proj, down_proj, gate_up_bias, down_bias)
    is_trained = any(tensor is not None and tensor.requires_grad for tensor in (x, top_k_weights, *parameters))
    y, _ = layer(
        x.to(autocast or x.dtype),
        top_k_index,
        top_k_weights.float(),
        *parameters,
        keeps_hidden=is_trained and torch.is_grad_enabled(),
        autocast=autocast,
        transposed=transposed,
        gate=gate,
        activation=activation,
        limit=limit,
        alpha=alpha,
        up_offset=up_offset,
        clamp_activation=clamp_activation,
    )
    return y.to(x.dtype)
