"""The report of a model whose own loss a trainer of TRL goes around."""

import inspect
import sys
from dataclasses import replace
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from kernary._backend import refusal
from kernary._patch import Fusion, PatchReport
from kernary._patch.marks import fuses_head
from kernary._patch.report import SWITCHED_OFF

from .trl_heads import DIVERGENCE, LOG_PROBS

OWN_LOSS = ("linear_cross_entropy", "cross_entropy")


def with_trl_head(report: PatchReport, model: nn.Module, trainer: Any) -> PatchReport:
    """`report`, with the head that will run in place of the loss that will not."""
    if isinstance(trainer, getattr(sys.modules.get(DIVERGENCE.module), "DistillationTrainer", ())):
        head, has_head = DIVERGENCE, is_pretrained
    else:
        head, has_head = LOG_PROBS, has_trl_forward
    name, owner = next((each for each in model.named_modules() if has_head(each[1])), ("", None))
    if owner is None:
        return report
    reason = head.obstacle() if fuses_head(owner) else SWITCHED_OFF
    reason = reason or refusal(trainer.args.device, owner.get_output_embeddings().weight.dtype)
    fusions = [each for each in report.replaced + report.left if each.op not in OWN_LOSS]
    fusions.append(Fusion(op=head.op, module=name, reason=reason))
    replaced = tuple(each for each in fusions if each.reason is None)
    return replace(report, replaced=replaced, left=tuple(each for each in fusions if each.reason is not None))


def is_pretrained(module: nn.Module) -> bool:
    return isinstance(module, PreTrainedModel)


def has_trl_forward(module: nn.Module) -> bool:
    def is_trls(forward: Any) -> bool:
        return hasattr(forward, "__code__") and forward.__code__.co_name == LOG_PROBS.caller

    return is_trls(inspect.unwrap(module.forward, stop=is_trls))
