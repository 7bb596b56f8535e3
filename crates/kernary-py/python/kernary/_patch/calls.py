"""One call of a language model with labels: its forward runs on a stand-in, whose head and loss function are these."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.loss.loss_utils import ForCausalLMLoss

from kernary import functional

from .guards import RECORD, is_plain, is_served
from .head import Step, replayed, scale_and_softcap
from .logits import Recipe, is_sharded, recipe_for
from .partitions import is_partitioned, with_weights
from .pending import Pending, Product
from .rewriting import RewrittenForward
from .stand_ins import StandIn

# The bound on kept rows is part of a plan's key, so it moves in steps.
ROW_STEP = 128
# Compacting copies the kept rows and their gradient, which is not worth it for a few ignored ones.
MOST_KEPT = 7 / 8


class Caller(StandIn):
    """It can be called, and keeps no `Pending` that the forward stores on it."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._overrides["forward"](self, *args, **kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value.formed() if isinstance(value, Pending) else value)


class Count(NamedTuple):
    """Of the labels that are not ignored, on its way to the host."""

    labels: Tensor
    ignore_index: int
    total: Tensor
    copied: Any

    def kept(self) -> int:
        if self.copied is not None:
            self.copied.synchronize()
        return int(self.total)


class Call:
    def __init__(self, keeps_logits: bool) -> None:
        self.keeps_logits = keeps_logits
        self.may_read = not (torch.compiler.is_compiling() or is_capturing())
        self.count: Count | None = None
        self.is_sharded = False
        self.dropped: list[Pending] = []
        """Those whose loss was fused, if logits are not kept."""

    def toward_head(self, module: Any, path: tuple[str, ...]) -> Caller:
        """Stands in for `module`, within which `path` leads to the head."""
        if not path:
            return Caller(module, {"forward": lambda _, hidden: Pending(self.product(module, hidden))})

        def forward(this: Caller, *args: Any, **kwargs: Any) -> Any:
            fused = module.__dict__.get(RECORD)
            code = fused.current_forward() if isinstance(fused, RewrittenForward) else type(module).forward
            # ZeRO's hooks would find no tensor in the result, and have no weight to gather here.
            if is_partitioned(module):
                return code(this, *args, **kwargs)
            return with_weights(module, partial(code, this), *args, **kwargs)

        return Caller(module, {"forward": forward, path[0]: self.toward_head(getattr(module, path[0]), path[1:])})

    def product(self, head: nn.Module, hidden: Tensor) -> Product:
        return Product(head, hidden, self.fuse)

    def causal_loss(
        self,
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **_: Any,
    ) -> Any:
        """transformers' `ForCausalLMLoss`. Of logits that exist, it makes no copy in f32."""
        source = labels if shift_labels is None else shift_labels
        target = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index) if shift_labels is None else source
        # Trainer gives each of DataParallel's replicas its count with a dimension.
        divisor = num_items_in_batch.reshape(()) if isinstance(num_items_in_batch, Tensor) else num_items_in_batch
        options = {"ignore_index": ignore_index, "divisor": divisor}
        if logits.shape[-1] == vocab_size and isinstance(logits, Pending):
            loss = self.fuse(logits, target, source, options)
            if loss is not None:
                return loss
        logits = logits.formed() if isinstance(logits, Pending) else logits
        if is_served(logits) and logits.shape[-1] == vocab_size and is_target_of(target, logits):
            return cross_entropy(logits, (), target, **options)
        return ForCausalLMLoss(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels)

    def fuse(self, pending: Pending, target: Tensor, source: Tensor, options: dict[str, Any]) -> Any:
        """The loss against `target`, which holds some of the labels in `source`, or None if no kernel serves it."""
        product, whole, head = pending.product, pending.whole(), pending.product.head
        if not product.can_wait() or not is_target_of(target, pending.hidden):
            return None
        bound = self.kept_rows_bound(target, source, options["ignore_index"])
        scale, softcap = scale_and_softcap(pending.steps) or (1.0, None)
        rows = pending.steps[len(whole.steps) :]
        made: list[Any] = []

        def loss_or_logits(hidden: Tensor) -> Any:
            if not can_multiply(hidden, head.weight):
                return None
            x = replayed(hidden, [step for step in rows if step[0] != "float"]) if rows else hidden
            labels = target.to(x.device).reshape(x.shape[:-1])
            loss = functional.linear_cross_entropy(
                x, head.weight, labels, head.bias, max_kept_rows=bound, logit_scale=scale, softcap=softcap, **options
            )
            if not self.keeps_logits:
                return loss
            # The caller may write to the hidden states, which it gets in the output or from a hook.
            made.append(recipe_for(head, hidden.clone(), loss, whole.steps))
            self.is_sharded = is_sharded(head)
            return made[0] if torch.compiler.is_compiling() else made[0].tensor()

        found = with_weights(head, loss_or_logits, product.hidden)
        if found is None:
            return None
        waiting = product.close()
        if not made:
            self.dropped += waiting
            return found
        recipe: Recipe = made[0]
        whole.value = found
        if not (isinstance(found, Tensor) and found.requires_grad):
            return recipe.loss
        kept_target, kept_options = tree_map_only(Tensor, Tensor.clone, (target, options))
        return recipe.loss_after(found, partial(cross_entropy, rows=rows, target=kept_target, **kept_options))

    def count_early(self, labels: Any, ignore_index: int) -> None:
        """Before the decoder is queued, so that the count has long arrived when the head needs it."""
        if self.is_worth_counting(labels):
            count, copied = (labels != ignore_index).sum().to("cpu", non_blocking=labels.is_cuda), None
            if labels.is_cuda:
                copied = torch.cuda.current_stream(labels.device).record_event()
            self.count = Count(labels, ignore_index, count, copied)

    def is_worth_counting(self, labels: Any) -> bool:
        return self.may_read and is_plain(labels) and not labels.is_meta and MOST_KEPT * labels.numel() >= ROW_STEP

    def kept_rows_bound(self, target: Tensor, source: Tensor, ignore_index: int) -> int | None:
        """A bound on the rows that are not ignored, if it saves work."""
        if not self.is_worth_counting(target):
            return None
        if self.count is None or self.count.ignore_index != ignore_index or not are_the_same(self.count.labels, source):
            self.count_early(target, ignore_index)
        kept = max(1, self.count.kept() if self.count else 0)
        bound = kept + -kept % ROW_STEP
        return bound if bound <= MOST_KEPT * target.numel() else None

    def settled(self, value: Any) -> Any:
        """What the caller gets in the place of something that the forward returned."""
        if type(value) in (tuple, list):
            return type(value)(map(self.settled, value))
        if not isinstance(value, Pending):
            return value
        if any(value is each for each in self.dropped):
            return None
        return value.formed() if value.value is None else value.value


def are_the_same(a: Tensor, b: Tensor) -> bool:
    """Whether they hold the same elements, in any shape."""
    is_dense = a.is_contiguous() and b.is_contiguous()
    return a is b or (is_dense and (a.data_ptr(), a.numel(), a.dtype) == (b.data_ptr(), b.numel(), b.dtype))


def is_target_of(target: Tensor, rows: Tensor) -> bool:
    return is_plain(target) and target.dtype == torch.int64 and target.numel() == rows.shape[:-1].numel()


def cross_entropy(logits: Tensor, rows: tuple[Step, ...], target: Tensor, **options: Any) -> Tensor:
    logits = replayed(logits, rows)
    return functional.cross_entropy(logits.flatten(0, -2), target.to(logits.device).reshape(-1), **options)


def is_capturing() -> bool:
    return (
        not torch.compiler.is_compiling() and torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    )


def can_multiply(hidden: Tensor, weight: Tensor) -> bool:
    if not (is_served(hidden) and is_served(weight) and hidden.device == weight.device):
        return False
    return hidden.dtype == weight.dtype or torch.is_autocast_enabled(hidden.device.type)
