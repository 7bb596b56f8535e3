"""transformers' `Trainer`, which TRL's extend, through `create_optimizer`, `model_init` and `training_step`."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from torch import nn

from kernary._patch import PatchReport, patch
from kernary.optim._base import FusedOptimizer

from .adamw import fused, warn_left
from .autocast import patch_within_autocast
from .early_loss import copy_losses_early
from .trl_report import with_trl_head


def patch_trainer(trainer: Any, optimizer: bool, options: dict[str, Any]) -> dict[str, PatchReport]:
    reports = {
        name: with_trl_head(patch_within_autocast(model, trainer.accelerator, options), model, trainer)
        for name, model in models_of(trainer).items()
    }
    copy_losses_early(trainer)
    if trainer.model_init is not None:
        trainer.model_init = patching(trainer.model_init, options)
    if optimizer:
        if (reason := optimizer_obstacle(trainer)) is not None:
            warn_left(reason)
        else:
            fuse_optimizers(trainer)
    return reports


def models_of(trainer: Any) -> dict[str, nn.Module]:
    models = {name: getattr(trainer, name, None) for name in ("model", "ref_model", "teacher_model")}
    for key, teacher in getattr(trainer, "teacher_models", {}).items():
        models["teacher_model" if key is None else f"teacher_models[{key!r}]"] = teacher
    return {name: model for name, model in models.items() if isinstance(model, nn.Module)}


def patching(model_init: Callable[..., nn.Module], options: dict[str, Any]) -> Callable[..., nn.Module]:
    """It makes a new model for each run. Trainer reads from its signature whether to pass the trial."""

    @wraps(model_init)
    def patched_model(*trial: Any) -> nn.Module:
        model = model_init(*trial)
        patch(model, **options)
        return model

    return patched_model


def optimizer_obstacle(trainer: Any) -> str | None:
    if trainer.is_deepspeed_enabled:
        plugin = trainer.accelerator.state.deepspeed_plugin
        if "optimizer" in plugin.deepspeed_config:
            return "DeepSpeed's configuration names one"
        # accelerate picks DeepSpeed's CPU optimizer by the class, and would take any but torch's AdamW for Adam.
        if plugin.get_value("zero_optimization.offload_optimizer.device", "none") != "none":
            return "DeepSpeed offloads it"
    # accelerate wraps that of an earlier run.
    existing = getattr(trainer.optimizer, "optimizer", trainer.optimizer)
    if existing is not None and not isinstance(existing, FusedOptimizer):
        return "it was made before this call, and a scheduler or the program may hold it"
    return None


def fuse_optimizers(trainer: Any) -> None:
    """The trainer still chooses the class, groups and settings, anew for each trial of a search."""
    create = trainer.create_optimizer

    @wraps(create)
    def create_optimizer(*args: Any, **kwargs: Any) -> Any:
        existing = trainer.optimizer
        create(*args, **kwargs)
        if trainer.optimizer is not existing:
            if getattr(trainer.lr_scheduler, "optimizer", None) is trainer.optimizer:
                warn_left("`create_optimizer` has given it to a scheduler")
            else:
                trainer.optimizer = fused(trainer.optimizer, trainer.args.device)
        return trainer.optimizer

    trainer.create_optimizer = create_optimizer
