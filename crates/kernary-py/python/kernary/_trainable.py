"""Whether the weight of an FP6 layer would train, had it stayed a parameter.

Code that freezes or unfreezes a model goes through its parameters, and so passes such a weight by. What it did is told
from the parameters that are left, by how many of them were frozen when the layer was made and how many are now.
"""

from typing import NamedTuple

import torch


class Frozen(NamedTuple):
    """How many of a model's float parameters do not train, and how many there are."""

    number: int = 0
    total: int = 0

    @property
    def is_mixed(self) -> bool:
        return 0 < self.number < self.total


ALL_FROZEN = Frozen(1, 1)


def count_frozen(model: torch.nn.Module) -> Frozen:
    trains = [param.requires_grad for param in model.parameters() if param.is_floating_point()]
    return Frozen(trains.count(False), len(trains))


def would_train(trained: bool, then: Frozen, now: Frozen) -> bool | None:
    """For a weight that `trained` or not when it was quantized. `None` if that cannot be told."""
    if now.total == 0 or (now.number == then.number and (now.is_mixed or now.number == 0)):
        return trained
    if now.is_mixed:
        return None
    if not then.is_mixed:
        return trained if bool(now.number) == bool(then.number) else not now.number
    # A part may have been so all along, within a model that was mixed.
    trains = not now.number
    return trains if trains == trained or now.total >= then.total else None
