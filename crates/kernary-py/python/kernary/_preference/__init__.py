"""Alignment losses, as functions of each token's log-probability. `kernary.functional` offers them."""

from kernary._preference.policy import grpo_loss
from kernary._preference.sequences import cpo_loss, dpo_loss, kto_loss, orpo_loss, simpo_loss

__all__ = ["cpo_loss", "dpo_loss", "grpo_loss", "kto_loss", "orpo_loss", "simpo_loss"]
