"""Logits that a fused loss never formed, computed if the caller reads them."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from transformers.modeling_outputs import CausalLMOutputWithPast

from kernary import _dtypes

from .gradients import LogitsNode, LossNode
from .guards import Function
from .head import Head, fingerprint_of
from .lazy import LazyTensor, lazy_alias
from .partitions import is_partitioned


def is_sharded(layer: nn.Module) -> bool:
    """Whether its weight is whole only for a while. Gathering it again needs every rank, and only one may ask."""
    return getattr(layer, "_is_fsdp_managed_module", False) or is_partitioned(layer.weight)


def recipe_for(layer: Any, hidden: Tensor, loss: Tensor, divisor: float | None, softcap: float | None) -> "Recipe":
    weight, bias, dtype = layer.weight, layer.bias, _dtypes.of_autocast(hidden) or hidden.dtype
    if is_sharded(layer):
        head, kept = Head(dtype, divisor, softcap), weight.detach().to(dtype, copy=True)
    else:
        head, kept = Head(dtype, divisor, softcap, fingerprint_of(weight)), weight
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


@dataclass
class OutputWithDeferredLogits(CausalLMOutputWithPast):
    """Asking for the logits by name or position gives an ordinary tensor.

    `items` and `values` give the lazy one, since DDP and accelerate walk every output through them.
    """

    @property  # type: ignore[misc]
    def logits(self) -> Any:  # type: ignore[override]
        self.follow_recipe()
        if isinstance(self.held_logits, LazyTensor):
            self.held_logits.settle()
        return self.held_logits

    def follow_recipe(self) -> None:
        if isinstance(self.held_logits, Recipe):
            self["logits"] = self.held_logits.tensor()

    # Not a setter: torch.compile would remember the value under the property's name, and skip the getter.
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "logits":
            self[name] = value
        else:
            super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "logits":
            super().__setitem__(key, value)  # type: ignore[no-untyped-call]
            return
        self.held_logits = value
        # Some releases fill the dictionary only after all fields are set, and the loss must stay first.
        for name, each in (("loss", self.loss), (key, value)):
            if each is not None:
                OrderedDict.__setitem__(self, name, each)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in tuple(self.keys())[key])
        name = key if isinstance(key, str) else tuple(self.keys())[key]
        found = OrderedDict.__getitem__(self, name)
        return self.logits if name == "logits" else found

    def get(self, key: Any, default: Any = None) -> Any:
        return self.logits if key == "logits" and key in self else super().get(key, default)

    def items(self) -> Any:
        # Trainer compiles accelerate's walk along with the model, and a tensor would be formed in every step.
        if not torch.compiler.is_compiling():
            self.follow_recipe()
        return super().items()

    def values(self) -> Any:
        self.follow_recipe()
        return super().values()


@dataclass
class OutputOfShardedModel(OutputWithDeferredLogits):
    """FSDP and DeepSpeed walk an output by name, so here that gives the lazy tensor too."""

    @property  # type: ignore[misc]
    def logits(self) -> Any:  # type: ignore[override]
        self.follow_recipe()
        return self.held_logits
