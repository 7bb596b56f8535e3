"""InstructLab's training library, whose `Accelerator` holds a run's model, optimizer and scheduler."""

import logging
from functools import partial
from types import MethodType, SimpleNamespace
from typing import Any

import torch
from instructlab.training.batch_loss_manager import BatchLossManager
from instructlab.training.type_definitions import ModelLosses
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR
from transformers.loss.loss_utils import ForCausalLMLoss

from kernary._patch import PatchReport

from .adamw import fused, warn_left
from .agreement import disagreement
from .autocast import patch_within_autocast

LOGGER = logging.getLogger("instructlab.training")


def patch_accelerator(accelerator: Any, optimizer: bool, options: dict[str, Any]) -> dict[str, PatchReport]:
    if optimizer and accelerator.lr_scheduler is None:
        raise ValueError("patch_trainer: the Accelerator has no optimizer yet; call `prepare_with_optimizer` first")
    model = accelerator.model
    report = patch_within_autocast(model.model, accelerator, options)
    vars(model).pop("compute_loss", None)
    if any(fusion.op == "linear_cross_entropy" for fusion in report.replaced):
        if (reason := loss_obstacle(model)) is None:
            model.compute_loss = MethodType(compute_loss, model)
        else:
            LOGGER.warning("kernary leaves `compute_loss` as it is, so the logits are formed: %s", reason)
    if optimizer:
        fuse_optimizer(accelerator)
    return {"model": report}


def patch_next_run() -> None:
    """The loop shows its `Accelerator` to no callback, but hands it to a `BatchLossManager` before its first step."""
    initialize = BatchLossManager.__init__

    def patch_first(self: Any, model: Any, accelerator: Any, *args: Any, **kwargs: Any) -> None:
        BatchLossManager.__init__ = initialize
        LOGGER.info("kernary: %s", patch_accelerator(accelerator, True, {})["model"])
        initialize(self, model, accelerator, *args, **kwargs)

    BatchLossManager.__init__ = patch_first


def compute_loss(self: Any, inputs: dict[str, Tensor], world_size: int, samples_in_batch: int) -> tuple[Tensor, Any]:
    """The library's own sums a cross-entropy of the logits. This takes that sum from the model's fused loss."""
    # With the true count, a model that ignores the argument gives the same mean.
    count = (inputs["labels"][..., 1:] != -100).sum().clamp(min=1)
    total = self(**inputs, use_cache=False, num_items_in_batch=count).loss * count
    return total * world_size / samples_in_batch, ModelLosses(main_loss=total, aux_loss=None)


def loss_obstacle(model: Any) -> str | None:
    if getattr(model.module.config.get_text_config(), "output_router_logits", False):
        return "the model's loss includes that of its routers"
    labels = torch.tensor([[0, 4, -100, 2], [1, 1, 3, 0]], device="cpu")

    class Probe(SimpleNamespace):
        """The library's `Model` around one that gives fixed logits."""

        def __call__(self, **inputs: Any) -> Any:
            return SimpleNamespace(logits=self.logits, loss=ForCausalLMLoss(self.logits, vocab_size=5, **inputs))

        def __getattr__(self, name: str) -> Any:
            return getattr(model, name)

    def losses(method: Any, logits: Tensor) -> tuple[Tensor, Tensor]:
        scaled, parts = method(Probe(logits=logits), {"input_ids": labels, "labels": labels}, 2, 7)
        return scaled, parts.main_loss

    return disagreement(partial(losses, type(model).compute_loss), partial(losses, compute_loss), [(2, 4, 5)])


def fuse_optimizer(accelerator: Any) -> None:
    """Within accelerate's wrappers, which the loop and its checkpoints go through."""
    wrapped, schedule = accelerator.optimizer, accelerator.lr_scheduler
    old = wrapped.optimizer
    if (new := fused(old, accelerator.device)) is old:
        return
    if type(schedule.scheduler) is not LambdaLR:
        warn_left(f"its scheduler is a {type(schedule.scheduler).__name__}")
        return
    scheduler = LambdaLR(new, schedule.scheduler.lr_lambdas)
    scheduler.load_state_dict(schedule.scheduler.state_dict())
    # A new scheduler sets the rates of the first step, and this run may have resumed.
    for group, old_group in zip(new.param_groups, old.param_groups, strict=True):
        group["lr"] = old_group["lr"]
    wrapped.optimizer, schedule.scheduler = new, scheduler
