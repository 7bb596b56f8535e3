"""Lets Trainer see whether a loss is finite without waiting for its backward pass.

Trainer asks after every step, for `logging_nan_inf_filter`. The card then idles while the host clips, steps and
fetches the next batch, which is a tenth of a step of 100 ms.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only


class EarlyCopy:
    """Of a loss, on its way to the host ahead of whatever is queued next."""

    def __init__(self, loss: Tensor) -> None:
        self.loss, self.version = loss.detach(), loss._version
        self.on_host = self.loss.to("cpu", non_blocking=loss.is_cuda)
        self.arrival = torch.cuda.current_stream(loss.device).record_event() if loss.is_cuda else None

    def is_of(self, tensor: object) -> bool:
        return type(tensor) is Tensor and tensor.is_set_to(self.loss) and tensor._version == self.version

    def read(self) -> Tensor:
        if self.arrival is not None:
            self.arrival.synchronize()
        return self.on_host


class EarlyLoss(Tensor):
    """It answers `isnan` and `isinf` from the host. To everything else it is the plain tensor."""

    early: EarlyCopy

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], _: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if func in (torch.isnan, torch.isinf) and args and (early := args[0].early).is_of(early.loss):
            return func(early.read())
        args, kwargs = tree_map_only(cls, lambda each: each.early.loss, (args, kwargs or {}))
        return func(*args, **kwargs or {})


def copy_losses_early(trainer: Any) -> None:
    """Trainer's step returns the loss that it has given to accelerate's `backward`."""
    step = trainer.training_step

    @wraps(step)
    def training_step(*args: Any, **kwargs: Any) -> Any:
        backward, copies = trainer.accelerator.backward, []

        def copy_first(loss: Tensor, **options: Any) -> Any:
            if type(loss) is Tensor and trainer.args.logging_nan_inf_filter:
                copies.append(EarlyCopy(loss))
            return backward(loss, **options)

        with mock.patch.object(trainer.accelerator, "backward", copy_first):
            loss = step(*args, **kwargs)
        if not (copies and copies[-1].is_of(loss)):
            return loss
        found = loss.as_subclass(EarlyLoss)
        found.early = copies[-1]
        return found

    trainer.training_step = training_step
