"""Logits that a fused loss never formed, computed if the caller reads them."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast, CausalLMOutputWithPast

from kernary import _dtypes

from .guards import Function


class WithoutHead:
    """Stands in for `self` in a causal model's forward. It keeps the head's input, and makes logits of no classes."""

    hidden: Tensor

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))


class OnlyHead:
    """Stands in for `self` likewise, with a decoder that has already run."""

    def __init__(self, whole: Any, hidden: Any) -> None:
        self.whole = whole
        self.hidden = hidden

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def model(self, **_: Any) -> BaseModelOutputWithPast:
        return BaseModelOutputWithPast(last_hidden_state=self.hidden)


def head_logits(forward: Function, model: Any, hidden: Tensor) -> Tensor:
    logits: Tensor = forward(OnlyHead(model, hidden), return_dict=True).logits
    return logits


class DeferredLogits:
    """All that is needed to run the head later as it would have run now."""

    def __init__(self, model: Any, forward: Function, hidden: Tensor) -> None:
        self.model = model
        self.forward = forward
        self.hidden = hidden
        self.autocast = _dtypes.of_autocast(hidden)
        self.dtype = self.autocast or hidden.dtype
        self.grad = torch.is_grad_enabled()
        # One weight of each class shows an optimizer's step, which the version counter does not always do.
        self.witness = model.lm_head.weight.detach()[:, 0].clone()
        self.value: Tensor | None = None

    def float(self) -> "DeferredLogits":
        """accelerate calls this on every output that has a 16-bit `dtype`."""
        self.dtype = torch.float32
        return self

    def get(self) -> Tensor:
        if self.value is None:
            if not torch.compiler.is_compiling() and self.is_stale():
                raise RuntimeError(
                    "patch: `logits` was first read after the weight of `lm_head` had changed. Read it before the "
                    "optimizer's step, or call the model with `skip_logits=False`."
                )
            autocast = torch.autocast(self.hidden.device.type, self.autocast, enabled=self.autocast is not None)
            with torch.set_grad_enabled(self.grad), autocast:
                self.value = head_logits(self.forward, self.model, self.hidden).to(self.dtype)
        return self.value

    def is_stale(self) -> bool:
        now, then = self.model.lm_head.weight.detach()[:, 0], self.witness
        if (now.shape, now.dtype, now.device) != (then.shape, then.dtype, then.device):
            return True
        return not torch.allclose(now, then, rtol=0, atol=0, equal_nan=True)


def resolved(value: Any) -> Any:
    return value.get() if isinstance(value, DeferredLogits) else value


@dataclass
class OutputWithDeferredLogits(CausalLMOutputWithPast):
    """Asking for the logits by name or position gives a tensor.

    `items` and `values` give the `DeferredLogits` itself, since DDP and accelerate walk every output through them.
    """

    @property  # type: ignore[misc]
    def logits(self) -> Any:  # type: ignore[override]
        return resolved(self.held_logits)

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
        if isinstance(key, str):
            return resolved(super().__getitem__(key))  # type: ignore[no-untyped-call]
        found = tuple(self.values())[key]
        return tuple(resolved(value) for value in found) if isinstance(key, slice) else resolved(found)

    def get(self, key: Any, default: Any = None) -> Any:
        return resolved(super().get(key, default))
