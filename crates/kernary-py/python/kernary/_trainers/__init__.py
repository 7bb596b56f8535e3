"""The trainers of other libraries. Each library is optional, so its module is loaded only once the program uses it."""

import sys
from typing import Any

from kernary._imports import after_import
from kernary._patch import PatchReport


def patch_trainer(trainer: Any, *, optimizer: bool = True, **options: Any) -> dict[str, PatchReport]:
    """Patches a trainer's models, and makes its AdamW a `FusedAdamW`. Call it before training.

    `trainer` is a `Trainer` of transformers or TRL, or InstructLab's `Accelerator`. Reference models and teachers are
    patched too, and `options` are those of `patch`. An optimizer of another kind is left with a warning, and with
    `optimizer=False` any is left. Returns the report of each model, by the trainer's name for it.

    >>> from tempfile import gettempdir
    >>> from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments
    >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1))
    >>> trainer = Trainer(model, TrainingArguments(gettempdir()))
    >>> list(kernary.patch_trainer(trainer))
    ['model']
    >>> type(trainer.create_optimizer()).__name__
    'FusedAdamW'
    """
    if _is_instance(trainer, "transformers.trainer", "Trainer"):
        from . import transformers_trainer

        return transformers_trainer.patch_trainer(trainer, optimizer, options)
    if _is_instance(trainer, "instructlab.training.accelerator", "Accelerator"):
        from . import instructlab_loop

        return instructlab_loop.patch_accelerator(trainer, optimizer, options)
    raise TypeError(
        f"patch_trainer: `trainer` is a {type(trainer).__name__}, but needs to be a Trainer of transformers or TRL, "
        "or InstructLab's Accelerator"
    )


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def _join_trl_scoring() -> None:
    from .trl_heads import LOG_PROBS

    LOG_PROBS.install()


def _join_trl_distillation() -> None:
    from .trl_heads import DIVERGENCE

    DIVERGENCE.install()


after_import("trl.trainer.utils", _join_trl_scoring)
after_import("trl.trainer.distillation_trainer", _join_trl_distillation)
