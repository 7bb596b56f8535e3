"""The trainers of other libraries. Each library is optional, so its module is loaded only once the program uses it."""

import sys
from typing import Any

from kernary._imports import after_import
from kernary._patch import PatchReport


def patch_trainer(trainer: Any, *, optimizer: bool = True, **options: Any) -> dict[str, PatchReport]:
    """Patches a trainer's models, and makes its AdamW a `FusedAdamW`. Call it before training.

    `trainer` is a `Trainer` of transformers or TRL, or InstructLab's `Accelerator`. Reference models and teachers are
    patched too, and `options` are those of `patch`. An optimizer of another kind is left with a warning, and with
    `optimizer=False` any is left. Returns the report of each model, by the trainer's name for it. A model that
    `model_init` makes later is patched too. InstructLab's `Accelerator` must have had `prepare_with_optimizer` called.

    The trainer's `create_optimizer` still picks the algorithm, the groups and the settings. If it makes a
    `torch.optim.AdamW`, a `FusedAdamW` takes over its groups before the scheduler sees them. The optimizer is left if:

    - it is of another class, such as SGD, Adam or an 8-bit AdamW;
    - it was passed as `optimizers=`, or has hooks. Pass a `FusedAdamW` or `FusedLamb` there instead;
    - DeepSpeed's configuration names an optimizer or offloads it, so that DeepSpeed uses its own;
    - a parameter is in f64, or of a tensor subclass other than `DTensor`.

    Each loss is copied to the host before its backward pass, so that `logging_nan_inf_filter` does not wait for that.

    TRL's trainers run a model's decoder and then a tiled output head of their own, so the report lists that head in
    place of the model's loss. On a patched model, SFT, DPO, KTO, GRPO and RLOO call `linear_log_probs` for it, and so
    does a PEFT model as its own reference. Distillation calls `linear_jsd` for both heads if the student is patched.
    This also holds after a plain `patch`, before or after the trainer is made. `disable="linear_cross_entropy"` gives
    TRL its head back.

    TRL has no hook for its head, so kernary replaces its two autograd functions, and nothing else. Masks, scales, loss
    types and metrics stay TRL's code. Before the first use, both versions run on a small input, and their results and
    gradients are compared. TRL's function still runs:

    - if that comparison fails, with a warning, or if a release of TRL has moved the function;
    - for a call with an argument that kernary does not know, such as the support that GRPO passes when vLLM samples
      with top-k or top-p;
    - on a device or dtype that kernary does not support.

    SFT with label smoothing, `compute_loss_func` or `compute_metrics` computes all logits, as it does without kernary.
    Under ZeRO-3, a copy of the gathered head lives from the forward pass to the backward pass, where TRL would gather
    it twice.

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
