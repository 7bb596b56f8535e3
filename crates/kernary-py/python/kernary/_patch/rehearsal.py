"""Runs a language model's forward with no layer at work, to see what it does between its head and its loss."""

from contextlib import suppress
from functools import cache, partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

from kernary import functional

from .calls import Call, Caller
from .forward import positional_names
from .head import ROWS, Head, Step, scale_and_softcap
from .pending import Pending, Product
from .probes import Probe, probing
from .reading import Unrecognized

BATCH, LENGTH, WIDTH = 2, 3, 4


class States:
    """What a backbone returns."""

    def __init__(self) -> None:
        self.last_hidden_state = torch.zeros(BATCH, LENGTH, WIDTH, dtype=torch.float32)

    def __getitem__(self, index: Any) -> Any:
        return (self.last_hidden_state, self.last_hidden_state[:, 0])[index]

    def __getattr__(self, name: str) -> None:
        return None


class Idle:
    """Stands in for a module. A call gives back its input if that holds activations, and otherwise `States`."""

    def __init__(self, whole: Any, **overrides: Any) -> None:
        vars(self).update(overrides, _whole=whole)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return args[0] if args and isinstance(args[0], Tensor) and args[0].is_floating_point() else States()

    def __getitem__(self, index: Any) -> "Idle":
        return Idle(self._whole[index])

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._whole, name)
        if isinstance(value, MethodType) and value.__self__ is self._whole:
            return MethodType(value.__func__, self)
        return Idle(value) if isinstance(value, nn.Module) and not isinstance(value, nn.CrossEntropyLoss) else value


class Unformed(Product):
    def allow_forming(self) -> None:
        raise Unrecognized("the forward does more with the logits than scale them, cap them and take a cross-entropy")


class Rehearsal(Call):
    def __init__(self) -> None:
        super().__init__(keeps_logits=False)
        self.steps: list[tuple[Step, ...]] = []

    def toward_head(self, module: Any, path: tuple[str, ...]) -> Caller:
        if not path:
            return super().toward_head(module, path)
        inner = self.toward_head(getattr(module, path[0]), path[1:])
        return Caller(Idle(module), {"forward": type(module).forward, path[0]: inner})

    def product(self, head: nn.Module, hidden: Tensor) -> Product:
        return Unformed(head, hidden, self.fuse)

    def fuse(self, pending: Pending, target: Tensor, source: Tensor, options: dict[str, Any]) -> Any:
        if not pending.product.can_wait():
            return None
        pending.product.close()
        self.steps.append(tuple(step for step in pending.steps if step[0] not in ROWS))
        return torch.zeros((), dtype=torch.float32)


def rehearse(model: nn.Module, path: tuple[str, ...]) -> str | None:
    """Why the head at `path` cannot be fused with the loss, if it cannot."""
    names, rehearsal = positional_names(type(model).forward), Rehearsal()
    try:
        with probing(), torch.random.fork_rng(devices=[]):
            tokens = torch.zeros(BATCH, LENGTH, dtype=torch.int64)
            inputs = {name: tokens for name in ("input_ids", "labels") if name in names}
            # A loss in several parts may wait for all its labels, as in BERT's pretraining.
            for more in ({}, {name: tokens[:, 0] for name in names if name.endswith("_label")}):
                if not rehearsal.steps:
                    run(rehearsal, model, path, inputs | more)
            if not rehearsal.steps:
                return "its forward takes no cross-entropy of the head's logits"
            return None if all(map(heads_agree, rehearsal.steps)) else "it computes something else on a probe"
    except Unrecognized as error:
        return str(error)


def run(rehearsal: Rehearsal, model: nn.Module, path: tuple[str, ...], inputs: dict[str, Tensor]) -> None:
    try:
        rehearsal.toward_head(model, path)(**inputs)
    except Exception as error:
        # What follows the loss may need the outputs of real layers.
        if isinstance(error, Unrecognized) or not rehearsal.steps:
            raise


def labels_for_probe() -> Tensor:
    return torch.tensor([[0, 4, -100, 2], [1, 1, 3, 0]])


@cache
def heads_agree(steps: tuple[Step, ...]) -> bool:
    labels, (scale, softcap) = labels_for_probe(), scale_and_softcap(steps) or (1.0, None)

    def stock(*tensors: Tensor) -> Tensor:
        return nn.functional.cross_entropy(Head(torch.float32, steps).logits(*tensors).flatten(0, 1), labels.flatten())

    def fused(hidden: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        return functional.linear_cross_entropy(hidden, weight, labels, bias, logit_scale=scale, softcap=softcap)

    return Probe(stock, (), [(2, 4, WIDTH), (5, WIDTH), (5,)], is_traced=False).agrees(fused, floor=1.0)


@cache
def losses_agree() -> bool:
    """To be asked only while the functions of the loss are transformers' own."""
    with suppress(Unrecognized), probing():
        options: dict[str, Any] = {"labels": labels_for_probe(), "vocab_size": 5}
        probe = Probe(partial(ForCausalLMLoss, **options), (), [(2, 4, 5)], is_traced=False)
        return probe.agrees(partial(Call(keeps_logits=False).causal_loss, **options), floor=1.0)
    return False
