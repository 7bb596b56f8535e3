"""The loss of a causal language model. The model's own forward runs, without its labels and often without its head."""

import inspect
from collections.abc import Collection
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss import loss_utils

from kernary import functional

from .forward import FusedForward
from .guards import bypass_obstacle, is_plain, is_served, library_forwards, origin
from .logits import DeferredLogits, OutputWithDeferredLogits, WithoutHead, head_logits

HEADS = library_forwards(nn.Linear)
CAUSAL_LOSS, INNER_LOSS = (
    function if origin(function) == loss_utils.__name__ else None
    for function in (loss_utils.ForCausalLMLoss, loss_utils.fixed_cross_entropy)
)

# The bound on kept rows is part of a plan's key, so it moves in steps.
ROW_STEP = 128
# Compacting copies the kept rows and their gradient, which is not worth it for a few ignored ones.
MOST_KEPT = 7 / 8


class FusedLoss(FusedForward):
    op = "linear_cross_entropy"
    class_suffix = "ForCausalLM"
    keeps_decorators = True

    def run(self, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        model = self.module
        if len(args) > 1:
            parameters = inspect.signature(MethodType(self.entry, model)).parameters.values()
            names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
            if len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
                args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs}
        if kwargs.get("labels") is None or not self.is_active() or self.obstacle() is not None:
            return self.unfused(*args, **kwargs)

        return_dict = kwargs.get("return_dict")
        return_dict = model.config.return_dict if return_dict is None else return_dict
        if skip_logits is None:
            # A tuple cannot defer its logits, and evaluation usually wants them.
            skip_logits = model.training and return_dict
        inputs = {**kwargs, "labels": None, "return_dict": True}
        if skip_logits and self.head_obstacle() is None:
            output = self.without_logits(args, inputs, kwargs["labels"], defer=return_dict)
        else:
            output = self.unfused(*args, **inputs)
            output = type(output)(loss=self.loss_of(output.logits, kwargs["labels"], inputs), **output)
        return output if return_dict else output.to_tuple()

    def without_logits(self, args: tuple[Any, ...], inputs: dict[str, Any], labels: Tensor, defer: bool) -> Any:
        model, forward = self.module, type(self.module).forward
        weight, bias = model.lm_head.weight, model.lm_head.bias
        target = shifted(labels, inputs)
        capturing = weight.is_cuda and not torch.compiler.is_compiling() and torch.cuda.is_current_stream_capturing()
        # Counted before the decoder is queued, so that the wait is short and the device is not left idle after it.
        bound = None if capturing or torch.compiler.is_compiling() else kept_rows_bound(target, ignored(inputs))

        headless = WithoutHead(model)
        output = forward(headless, *args, **inputs)
        hidden = headless.hidden
        if not can_multiply(hidden, weight) or target.numel() != hidden.shape[:-1].numel():
            logits = head_logits(forward, model, hidden)
            return type(output)(**{**output, "loss": self.loss_of(logits, labels, inputs), "logits": logits})

        loss: Any = functional.linear_cross_entropy(
            hidden,
            weight,
            target.to(hidden.device).reshape(hidden.shape[:-1]),
            bias,
            max_kept_rows=bound,
            **self.logit_options(),
            **loss_options(inputs),
        )
        # FSDP has put the head's weight away by the time the caller could ask, and a graph's replay runs no Python.
        if not defer or capturing or getattr(model.lm_head, "_is_fsdp_managed_module", False):
            return type(output)(**{**output, "loss": loss, "logits": None})
        output = OutputWithDeferredLogits(loss=loss, **output)
        output["logits"] = DeferredLogits(model, forward, hidden)
        return output

    def loss_of(self, logits: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Any:
        """The loss of logits that exist, without the copy of them in f32."""
        target = shifted(labels, inputs)
        if is_served(logits) and target.numel() == logits.shape[:-1].numel():
            target = target.to(logits.device).reshape(-1)
            return functional.cross_entropy(logits.flatten(0, -2), target, **loss_options(inputs))
        options = {name: value for name, value in inputs.items() if name != "labels"}
        return self.module.loss_function(logits, labels, self.module.config.vocab_size, **options)

    def logit_options(self) -> dict[str, Any]:
        row, config = self.architecture, self.module.config
        return {
            "logit_scale": 1.0 if row.logit_divisor is None else 1 / getattr(config, row.logit_divisor),
            "softcap": None if row.logit_softcap is None else getattr(config, row.logit_softcap),
        }

    def vocabulary(self) -> Collection[str | None]:
        row = self.architecture
        decoder = ("model", "last_hidden_state", "cache", "past_key_values", "hidden_states", "attentions")
        requests = ("output_attentions", "output_hidden_states")
        head = ("isinstance", "int", "slice", "slice_logits_to_keep", "lm_head", "config", row.logit_divisor)
        softcap = () if row.logit_softcap is None else (row.logit_softcap, "torch", "tanh")
        return (*decoder, *requests, *head, *softcap, "loss_function", "vocab_size", "CausalLMOutputWithPast")

    def obstacle(self) -> str | None:
        if self.module.loss_function is CAUSAL_LOSS and loss_utils.fixed_cross_entropy is INNER_LOSS:
            return None
        return "its loss_function is not transformers' own"

    def head_obstacle(self) -> str | None:
        head = self.module.lm_head
        if (reason := bypass_obstacle(head, HEADS)) is not None:
            return f"lm_head {reason}"
        return None if is_plain(head.weight) else f"the weight of lm_head is a {type(head.weight).__name__}"

    def outcomes(self) -> dict[str, str | None]:
        outcomes = super().outcomes()
        head = self.module.lm_head
        # Outside a forward, FSDP shows only a shard of the weight.
        sharded = getattr(head, "_is_fsdp_managed_module", False) and bypass_obstacle(head, HEADS) is None
        if outcomes[self.op] is None and not sharded and (reason := self.head_obstacle()):
            return {self.op: reason, "cross_entropy": None}
        return outcomes


def ignored(inputs: dict[str, Any]) -> int:
    index: int = inputs.get("ignore_index", -100)
    return index


def shifted(labels: Tensor, inputs: dict[str, Any]) -> Tensor:
    """The label of each position: the caller's `shift_labels`, or else the next token."""
    given: Tensor | None = inputs.get("shift_labels")
    return nn.functional.pad(labels[..., 1:], (0, 1), value=ignored(inputs)) if given is None else given


def loss_options(inputs: dict[str, Any]) -> dict[str, Any]:
    count = inputs.get("num_items_in_batch")
    # Trainer gives each of DataParallel's replicas its count with a dimension.
    return {"ignore_index": ignored(inputs), "divisor": count.reshape(()) if isinstance(count, Tensor) else count}


def kept_rows_bound(target: Tensor, ignore_index: int) -> int | None:
    """A bound on the rows that are not ignored, if it saves work. This is the one read from the device in a step."""
    worthwhile = MOST_KEPT * target.numel()
    if worthwhile < ROW_STEP or not is_plain(target) or target.is_meta:
        return None
    kept = max(1, int((target != ignore_index).sum()))
    bound = kept + -kept % ROW_STEP
    return bound if bound <= worthwhile else None


def can_multiply(hidden: Tensor, weight: Tensor) -> bool:
    if not (is_served(hidden) and is_served(weight) and hidden.device == weight.device):
        return False
    return hidden.dtype == weight.dtype or torch.is_autocast_enabled(hidden.device.type)
