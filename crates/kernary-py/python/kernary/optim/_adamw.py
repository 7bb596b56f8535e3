"""AdamW."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernary.optim._base import FusedOptimizer, with_gradients
from kernary.optim._state import Group
from kernary.optim._step import Slots


class FusedAdamW(FusedOptimizer):
    """`torch.optim.AdamW`, with its arguments and results.

    `max_grad_norm` clips as `clip_grad_norm_` over all groups would, but leaves the gradients as they are.
    `master_weights` steps bf16 parameters through a copy in f32, as f16 ones always are. `stochastic_rounding`, which
    is `True` or a seed, instead rounds them and their moments up or down without bias. `foreach`, `fused` and
    `capturable` pick among torch's implementations. The one here is always fused and capturable, so any value will do.
    `differentiable=True` is an error. `kernary.optim` describes steps, state dicts and sharding.

    >>> param = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> optimizer = FusedAdamW([param], lr=0.1)
    >>> param.grad = torch.tensor([0.6, 0.8])
    >>> optimizer.step()
    >>> param.data
    tensor([2.8970, 3.8960])
    """

    _op = "adamw"

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        max_grad_norm: float | None = None,
        master_weights: bool = False,
        stochastic_rounding: bool | int = False,
    ) -> None:
        if differentiable:
            raise ValueError("adamw: `differentiable` is set, but a fused step has no gradient; use torch.optim.AdamW")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay, "amsgrad": amsgrad}
        more = {"maximize": maximize, "max_grad_norm": max_grad_norm, "master_weights": master_weights}
        super().__init__(params, defaults | more | {"stochastic_rounding": stochastic_rounding})

    def _options(self, group: Group) -> Slots:
        return {"maximize": group["maximize"]}

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Steps each parameter that has a gradient, and returns what `closure` does."""
        with torch.enable_grad():
            loss = closure and closure()
        self._run([with_gradients(group) for group in self.param_groups])
        return loss
