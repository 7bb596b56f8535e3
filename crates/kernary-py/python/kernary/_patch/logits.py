"""Logits that a fused loss never formed, computed if the caller reads them."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor, nn

from kernary import _dtypes

from .gradients import LogitsNode, LossNode
from .guards import Function
from .head import Head, Step, fingerprint_of
from .lazy import lazy_alias
from .partitions import is_managed_by_fsdp, is_offloaded, is_partitioned


def is_sharded(layer: nn.Module) -> bool:
    """Whether its weight is whole only for a while. Gathering it again needs every rank, and only one may ask."""
    return is_managed_by_fsdp(layer) or is_partitioned(layer.weight) or is_offloaded(layer)


def recipe_for(layer: Any, hidden: Tensor, loss: Tensor, steps: Sequence[Step]) -> "Recipe":
    weight, bias, dtype = layer.weight, layer.bias, _dtypes.of_autocast(hidden) or hidden.dtype
    if is_sharded(layer):
        head, kept = Head(dtype, steps), weight.detach().to(dtype, copy=True)
    else:
        head, kept = Head(dtype, steps, fingerprint_of(weight)), weight
    inputs, values = [hidden, weight], [hidden, kept]
    if bias is not None:
        inputs.append(bias)
        values.append(bias.detach().clone())
    return Recipe(head, loss, inputs, values)


class CompiledLogits(Tensor):
    """Those read within compiled code. The loss is in the graph by then, and its gradient does not pass them."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def register_hook(self, hook: object) -> NoReturn:
        self.retain_grad()

    def retain_grad(self) -> NoReturn:
        raise RuntimeError(
            "patch: `logits` that were read within compiled code do not see the gradient of the loss. To hook or "
            "retain their gradient, call the model with `skip_logits=False`."
        )


class Recipe:
    """The logits within compiled code, which cannot make a lazy tensor. Outside it they become one."""

    def __init__(self, head: Head, loss: Tensor, inputs: list[Tensor], values: list[Tensor]) -> None:
        self.head, self.loss, self.inputs, self.values = head, loss, inputs, values
        self.dtype = head.dtype
        self.grad = torch.is_grad_enabled()

    def float(self) -> "Recipe":
        """accelerate calls this on every output that has a 16-bit `dtype`."""
        self.dtype = torch.float32
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    def tensor(self) -> Tensor:
        with torch.set_grad_enabled(self.grad):
            if torch.compiler.is_compiling():
                logits = self.head.logits(*self.inputs).to(self.dtype)
                return logits.as_subclass(CompiledLogits) if logits.requires_grad else logits
            head, values = self.head, [each.detach() for each in self.values]
            apply: Function = LogitsNode.apply
            logits = lazy_alias(apply(head, values, self.loss, *self.inputs), lambda: head.logits(*values))
            return logits if logits.dtype == self.dtype else logits.to(self.dtype)

    def loss_after(self, logits: Tensor, loss_of: Function) -> Any:
        """The fused loss, in the place in the graph that `loss_of(logits)` would have."""
        apply: Function = LossNode.apply
        return apply(logits, self.loss.detach(), self.head, [each.detach() for each in self.values], loss_of)
