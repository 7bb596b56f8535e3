"""A model's output, of a subclass of the class that it would have had, whose `logits` are deferred."""

from collections import OrderedDict
from dataclasses import fields
from functools import cache
from itertools import takewhile
from typing import Any, ClassVar

import torch
from transformers.utils.generic import ModelOutput

from .lazy import LazyTensor
from .logits import Recipe


class Deferring(ModelOutput):
    """Asking for the logits by name or position gives an ordinary tensor.

    `items` and `values` give the lazy one, since DDP and accelerate walk every output through them.
    """

    stock: ClassVar[type[ModelOutput]]
    earlier: ClassVar[tuple[str, ...]]
    """The fields before the logits."""

    def __reduce__(self) -> Any:
        return self.stock(**{name: self[name] for name in self}).__reduce__()  # type: ignore[no-untyped-call]

    @property
    def logits(self) -> Any:
        self.follow_recipe()
        if isinstance(self.held_logits, LazyTensor):
            self.held_logits.settle()
        return self.held_logits

    def follow_recipe(self) -> None:
        if isinstance(self.held_logits, Recipe):
            self["logits"] = self.held_logits.tensor()

    # Not a setter: torch.compile would remember the value under the property's name, and skip the getter.
    def __setattr__(self, name: str, value: Any) -> None:
        if name == "logits":
            self[name] = value
        else:
            super().__setattr__(name, value)  # type: ignore[no-untyped-call]

    def __setitem__(self, key: str, value: Any) -> None:
        if key != "logits":
            super().__setitem__(key, value)  # type: ignore[no-untyped-call]
            return
        self.held_logits = value
        # Some releases fill the dictionary only after all fields are set, and the loss must stay first.
        for name, each in (*((name, getattr(self, name)) for name in self.earlier), (key, value)):
            if each is not None:
                OrderedDict.__setitem__(self, name, each)

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice):
            return tuple(self[name] for name in tuple(self.keys())[key])
        name = key if isinstance(key, str) else tuple(self.keys())[key]
        found = OrderedDict.__getitem__(self, name)
        return self.logits if name == "logits" else found

    def get(self, key: Any, default: Any = None) -> Any:
        return self.logits if key == "logits" and key in self else super().get(key, default)

    def items(self) -> Any:
        # Trainer compiles accelerate's walk along with the model, and a tensor would be formed in every step.
        if not torch.compiler.is_compiling():
            self.follow_recipe()
        return super().items()

    def values(self) -> Any:
        self.follow_recipe()
        return super().values()


class Sharded(Deferring):
    """FSDP and DeepSpeed walk an output by name, so here that gives the lazy tensor too."""

    @property
    def logits(self) -> Any:
        self.follow_recipe()
        return self.held_logits


@cache
def deferring_classes(stock: type[ModelOutput]) -> tuple[type[ModelOutput], ...]:
    """For a model that is whole, and for one that is sharded."""
    earlier = tuple(takewhile(lambda name: name != "logits", (each.name for each in fields(stock))))  # type: ignore[arg-type]
    members = {"stock": stock, "earlier": earlier, "__module__": f"{__name__}.{stock.__module__}"}
    return tuple(type(f"{stock.__name__}{kind.__name__}", (kind, stock), members) for kind in (Deferring, Sharded))
