"""The loss of a causal language model. The model's own forward runs, without its labels and often without its head."""

import inspect
from collections.abc import Collection
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.loss import loss_utils

from kernary import functional
from kernary._ops import losses

from .architectures import Architecture
from .checkpointing import as_in_forward_pass
from .forward import FusedForward
from .guards import bypass_obstacle, is_plain, is_served
from .head import Head
from .logits import OutputOfShardedModel, OutputWithDeferredLogits, Recipe, is_sharded, recipe_for
from .partitions import is_partitioned, with_weights
from .proofs import agree, blank, call_of, proved
from .stand_ins import WithoutHead, head_logits

# The bound on kept rows is part of a plan's key, so it moves in steps.
ROW_STEP = 128
# Compacting copies the kept rows and their gradient, which is not worth it for a few ignored ones.
MOST_KEPT = 7 / 8


class FusedLoss(FusedForward):
    op = "linear_cross_entropy"
    class_suffix = "ForCausalLM"
    keeps_decorators = True

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        cls = self.target(architecture)
        self.loss_proof = proved(loss_utils, [(loss_utils, "ForCausalLMLoss")], losses_agree)
        roots = [*call_of(nn.Linear), (cls, "forward")]
        self.head_proof = proved(cls, roots, lambda: heads_agree(cls, architecture))

    def run(self, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        model = self.module
        if len(args) > 1:
            parameters = inspect.signature(MethodType(self.entry, model)).parameters.values()
            names = [each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD]
            if len(args) <= len(names) and kwargs.keys().isdisjoint(names[: len(args)]):
                args, kwargs = (), {**dict(zip(names, args, strict=False)), **kwargs}
        if kwargs.get("labels") is None or not self.fuses():
            return self.unfused(*args, **kwargs)

        return_dict = kwargs.get("return_dict")
        return_dict = model.config.return_dict if return_dict is None else return_dict
        if skip_logits is None:
            # A tuple cannot defer its logits, evaluation usually wants them, and DataParallel gathers them.
            skip_logits = model.training and return_dict and not getattr(model, "_is_replica", False)
        inputs = {**kwargs, "labels": None, "return_dict": True}
        if skip_logits and as_in_forward_pass((self, "lm_head"), self.head_obstacle() is None):
            output = self.without_logits(args, inputs, kwargs["labels"], defer=return_dict)
        else:
            output = self.unfused(*args, **inputs)
            output = type(output)(loss=self.loss_of(output.logits, kwargs["labels"], inputs), **output)
        return output if return_dict else output.to_tuple()

    def without_logits(self, args: tuple[Any, ...], inputs: dict[str, Any], labels: Tensor, defer: bool) -> Any:
        model, forward = self.module, type(self.module).forward
        head, target = model.lm_head, shifted(labels, inputs)
        capturing = is_capturing()
        # Counted before the decoder is queued, so that the wait is short and the device is not left idle after it.
        bound = None if capturing or torch.compiler.is_compiling() else kept_rows_bound(target, ignored(inputs))
        divisor, softcap = logit_options(model.config, self.architecture)

        headless = WithoutHead(model)
        output = forward(headless, *args, **inputs)

        def loss_and_logits(hidden: Tensor) -> tuple[Any, Recipe | None, bool] | None:
            if not can_multiply(hidden, head.weight) or target.numel() != hidden.shape[:-1].numel():
                return None
            loss = functional.linear_cross_entropy(
                hidden,
                head.weight,
                target.to(hidden.device).reshape(hidden.shape[:-1]),
                head.bias,
                max_kept_rows=bound,
                logit_scale=1.0 if divisor is None else 1 / divisor,
                softcap=softcap,
                **loss_options(inputs),
            )
            # A graph's replay runs no Python.
            if not defer or capturing:
                return loss, None, False
            # The caller may write to the hidden states, which it gets in the output or from a hook.
            recipe = recipe_for(head, hidden.clone(), loss, divisor, softcap)
            return recipe if torch.compiler.is_compiling() else recipe.tensor(), recipe, is_sharded(head)

        found = with_weights(head, loss_and_logits, headless.hidden)
        if found is None:
            logits = head_logits(forward, model, headless.hidden)
            return type(output)(**{**output, "loss": self.loss_of(logits, labels, inputs), "logits": logits})
        first, recipe, sharded = found
        if recipe is None:
            return type(output)(**{**output, "loss": first, "logits": None})
        loss, logits = recipe.loss, first
        if isinstance(logits, Tensor) and logits.requires_grad:
            kept_target, options = tree_map_only(Tensor, Tensor.clone, (target, loss_options(inputs)))
            loss = recipe.loss_after(logits, partial(cross_entropy, target=kept_target, **options))
        result = (OutputOfShardedModel if sharded else OutputWithDeferredLogits)(loss=loss, **output)
        result["logits"] = logits
        return result

    def loss_of(self, logits: Tensor, labels: Tensor, inputs: dict[str, Any]) -> Any:
        """The loss of logits that exist, without the copy of them in f32."""
        target = shifted(labels, inputs)
        if is_served(logits) and target.numel() == logits.shape[:-1].numel():
            return cross_entropy(logits, target, **loss_options(inputs))
        options = {name: value for name, value in inputs.items() if name != "labels"}
        return self.module.loss_function(logits, labels, self.module.config.vocab_size, **options)

    def vocabulary(self) -> Collection[str | None]:
        row = self.architecture
        decoder = ("model", "last_hidden_state", "cache", "past_key_values", "hidden_states", "attentions")
        requests = ("output_attentions", "output_hidden_states")
        head = ("isinstance", "int", "slice", "slice_logits_to_keep", "lm_head", "config", row.logit_divisor)
        softcap = () if row.logit_softcap is None else (row.logit_softcap, "torch", "tanh")
        return (*decoder, *requests, *head, *softcap, "loss_function", "vocab_size", "CausalLMOutputWithPast")

    def obstacle(self) -> str | None:
        if self.module.loss_function is not loss_utils.ForCausalLMLoss:
            return "its loss_function is not transformers' own"
        return self.loss_proof.obstacle()

    def call_obstacle(self) -> str | None:
        if (reason := bypass_obstacle(self.module.lm_head, (nn.Linear,))) is not None:
            return f"lm_head {reason}"
        reason = self.head_proof.obstacle()
        return None if reason is None else f"in lm_head, {reason}"

    def head_obstacle(self) -> str | None:
        head, reason = self.module.lm_head, self.call_obstacle()
        # ZeRO would gather the weight for a look at it, and keep it for the whole step.
        if reason is not None or is_partitioned(head) or is_plain(head.weight):
            return reason
        return f"the weight of lm_head is a {type(head.weight).__name__}"

    def outcomes(self) -> dict[str, str | None]:
        outcomes = super().outcomes()
        head = self.module.lm_head
        # Outside a forward, FSDP shows only a shard of the weight.
        reason = self.call_obstacle() if getattr(head, "_is_fsdp_managed_module", False) else self.head_obstacle()
        if outcomes[self.op] is None and reason is not None:
            return {self.op: reason, "cross_entropy": None}
        return outcomes


def cross_entropy(logits: Tensor, target: Tensor, **options: Any) -> Tensor:
    return functional.cross_entropy(logits.flatten(0, -2), target.to(logits.device).reshape(-1), **options)


def logit_options(config: Any, row: Architecture) -> tuple[float | None, float | None]:
    """The divisor and the softcap."""
    divisor = None if row.logit_divisor is None else getattr(config, row.logit_divisor)
    return divisor, None if row.logit_softcap is None else getattr(config, row.logit_softcap)


def heads_agree(cls: type[nn.Module], row: Architecture) -> bool:
    """Whether a `Head` does all that the model does between its decoder and its loss."""
    config = row.member("Config")(**{name: 3.0 for name in (row.logit_divisor, row.logit_softcap) if name})

    def stock(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        layer = blank(nn.Linear, weight=weight, bias=bias)
        return head_logits(cls.forward, blank(cls, config=config, lm_head=layer.forward), hidden)

    return agree(stock, Head(torch.float32, *logit_options(config, row)).logits, (2, 3, 4), (5, 4), (5,))


def losses_agree() -> bool:
    labels = torch.tensor([[0, 4, -100, 2], [1, 1, 3, 0]])
    options = {"label_smoothing": 0.0, "z_loss": 0.0, "softcap": None, "logit_scale": 1.0, "ignore_index": -100}
    return agree(
        lambda logits: loss_utils.ForCausalLMLoss(logits, labels, 5),
        lambda logits: losses.cross_entropy(logits, shifted(labels, {}), None, None, reduction="mean", **options),
        (2, 4, 5),
    )


def is_capturing() -> bool:
    return (
        not torch.compiler.is_compiling() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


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
