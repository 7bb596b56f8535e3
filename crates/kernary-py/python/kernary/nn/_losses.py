"""The losses, each holding the options of its function."""

from inspect import signature
from typing import Any, NoReturn, TypedDict, Unpack

import torch
from torch import Tensor

from kernary import functional


class _CrossEntropyOptions(TypedDict, total=False):
    reduction: functional.Reduction
    ignore_index: int
    label_smoothing: float
    z_loss: float
    softcap: float | None
    logit_scale: float


_DEFAULTS = {
    name: signature(functional.cross_entropy).parameters[name].default for name in _CrossEntropyOptions.__annotations__
}


class _CrossEntropy(torch.nn.Module):
    """Each option is an attribute that may be set later, as in torch."""

    class_weight: Tensor | None

    def __init__(self, *, class_weight: Tensor | None = None, **options: Unpack[_CrossEntropyOptions]) -> None:
        super().__init__()
        for name in options.keys() - _DEFAULTS:
            self._refuse(name)
        vars(self).update(_DEFAULTS, **options)
        self.register_buffer("class_weight", class_weight)

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of 0.1.0 has the options that were given in one dictionary.
        given = {} if "reduction" in state else state.pop("options")
        super().__setstate__(_DEFAULTS | given | state)  # type: ignore[no-untyped-call]

    def __setattr__(self, name: str, value: Any) -> None:
        # torch's name for `class_weight`, which would be kept and never read.
        if name == "weight" and type(self) in (CrossEntropyLoss, LinearCrossEntropyLoss):
            self._refuse(name)
        super().__setattr__(name, value)

    def _refuse(self, name: str) -> NoReturn:
        raise TypeError(f"{type(self).__name__} has no option `{name}`, only {['class_weight', *_DEFAULTS]}")

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _DEFAULTS}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value}" for name, value in self._options().items() if value != _DEFAULTS[name])


class CrossEntropyLoss(_CrossEntropy):
    """`functional.cross_entropy`. The classes are the last dimension of the logits.

    >>> CrossEntropyLoss(reduction="sum")(torch.zeros(2, 2), torch.tensor([0, 1]))
    tensor(1.3863)
    """

    def forward(self, logits: Tensor, labels: Tensor, *, divisor: Tensor | float | None = None) -> Tensor:
        return functional.cross_entropy(
            logits, labels, class_weight=self.class_weight, divisor=divisor, **self._options()
        )


class LinearCrossEntropyLoss(_CrossEntropy):
    """`functional.linear_cross_entropy`. The output layer keeps its weight, and passes it in.

    >>> LinearCrossEntropyLoss(logit_scale=1 / 8)(torch.ones(1, 4), torch.ones(2, 4), torch.tensor([1]))
    tensor(0.6931)
    """

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        labels: Tensor,
        bias: Tensor | None = None,
        *,
        divisor: Tensor | float | None = None,
        max_kept_rows: int | None = None,
        scratch_budget: int | None = None,
    ) -> Tensor:
        return functional.linear_cross_entropy(
            x,
            weight,
            labels,
            bias,
            class_weight=self.class_weight,
            divisor=divisor,
            max_kept_rows=max_kept_rows,
            scratch_budget=scratch_budget,
            **self._options(),
        )


class KLDivLoss(torch.nn.Module):
    """`functional.kl_div`. The default is the divergence, `"batchmean"`, where torch's is the mean over elements.

    >>> KLDivLoss()(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[1.0, 0.0]]))
    tensor(0.6931)
    """

    def __init__(self, *, reduction: functional.KlReduction = "batchmean", log_target: bool = False) -> None:
        super().__init__()
        self.reduction, self.log_target = reduction, log_target

    def forward(self, x: Tensor, target: Tensor) -> Tensor:
        return functional.kl_div(x, target, reduction=self.reduction, log_target=self.log_target)


class JSDLoss(torch.nn.Module):
    """`functional.jsd`.

    >>> JSDLoss()(torch.tensor([[0.5, 0.5]]).log(), torch.tensor([[1.0, 0.0]]).log())
    tensor(0.2158)
    """

    def __init__(self, *, beta: float = 0.5, ignore_index: int = -100) -> None:
        super().__init__()
        self.beta, self.ignore_index = beta, ignore_index

    def forward(self, x: Tensor, log_target: Tensor, labels: Tensor | None = None) -> Tensor:
        return functional.jsd(x, log_target, labels, beta=self.beta, ignore_index=self.ignore_index)


class TVDLoss(torch.nn.Module):
    """`functional.tvd`.

    >>> TVDLoss()(torch.tensor([[0.5, 0.5]]), torch.tensor([[1.0, 0.0]]))
    tensor(0.5000)
    """

    def __init__(self, *, reduction: functional.KlReduction = "batchmean", ignore_index: int = -100) -> None:
        super().__init__()
        self.reduction, self.ignore_index = reduction, ignore_index

    def forward(self, x: Tensor, target: Tensor, labels: Tensor | None = None) -> Tensor:
        return functional.tvd(x, target, labels, reduction=self.reduction, ignore_index=self.ignore_index)
