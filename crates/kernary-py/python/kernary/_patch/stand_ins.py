"""Stand-ins for `self` in a causal model's forward, which run the part before its head or the part from there on."""

from typing import Any

from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from .guards import Function


class WithoutHead:
    """It keeps the head's input, and makes logits of no classes."""

    hidden: Tensor

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        return hidden.new_empty((*hidden.shape[:-1], 0))


class OnlyHead:
    """Its decoder has already run."""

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
