"""Optimizers that step all of a group's tensors in a few launches, and never wait for the device."""

from kernary.optim._adamw import FusedAdamW
from kernary.optim._lamb import FusedLamb

__all__ = ["FusedAdamW", "FusedLamb"]
