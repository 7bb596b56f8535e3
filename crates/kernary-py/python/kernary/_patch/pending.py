"""Logits that a model's forward handles as usual, but that are not formed as long as it only leads them to a loss.

The forward gets a `Pending` from its head. That notes a scale, a softcap, a cast or a choice of rows. At any other use
the logits are formed after all, so what the forward computes never rests on what `patch` expected of it.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from kernary import _dtypes

from .guards import Function
from .head import ARITHMETIC, ROWS, Step, dtype_after, replayed, scale_and_softcap
from .partitions import is_partitioned

TANH, CROSS_ENTROPY = torch._C._VariableFunctions.tanh, nn.functional.cross_entropy


class Product:
    """One call of a head. `fuse(pending, target, ...)` gives a loss, or None if no kernel serves it."""

    def __init__(self, head: Any, hidden: Tensor, fuse: Function) -> None:
        self.head, self.hidden, self.fuse = head, hidden, fuse
        self.grad, self.autocast = self.mode()
        self.waiting: list[Pending] = []
        self.is_open = True

    def mode(self) -> tuple[bool, torch.dtype | None]:
        return torch.is_grad_enabled(), _dtypes.of_autocast(self.hidden)

    def can_wait(self) -> bool:
        return self.is_open and self.mode() == (self.grad, self.autocast)

    def classes(self) -> int:
        # ZeRO would gather the weight for a look at it, and keep it for the whole step.
        count: int = self.head.out_features if is_partitioned(self.head) else self.head.weight.shape[0]
        return count

    def allow_forming(self) -> None:
        """An autograd function, within which this mode is off, has not linked its result to what was no tensor."""
        if self.grad and not torch.compiler.is_compiling() and not torch._C._is_fwd_grad_enabled():
            raise RuntimeError("patch: an autograd function was given the logits; call with `skip_logits=False`")

    def run(self) -> Tensor:
        kind, is_same = "cuda" if self.hidden.is_cuda else "cpu", self.mode()[1] == self.autocast
        with nullcontext() if is_same else torch.autocast(kind, self.autocast, enabled=self.autocast is not None):
            logits: Tensor = self.head(self.hidden)
        return logits

    def close(self) -> list["Pending"]:
        waiting, self.waiting, self.is_open = self.waiting, [], False
        return waiting


class Pending:
    def __init__(self, product: Product, parent: "Pending | None" = None, step: Step | None = None) -> None:
        self.product, self.parent = product, parent
        self.steps: tuple[Step, ...] = () if parent is None or step is None else (*parent.steps, step)
        self.hidden: Tensor = product.hidden if parent is None else parent.hidden
        if step is not None and step[0] in ROWS:
            self.hidden = replayed(self.hidden, [step])
        self.value: Any = None
        """The logits, once they have a tensor or a `Recipe`."""
        product.waiting.append(self)

    def then(self, name: str, argument: Any = None) -> Any:
        steps = (*self.steps, (name, argument))
        is_late = name in ARITHMETIC and any(each in ROWS for each, _ in self.steps)
        if self.product.can_wait() and not is_late and scale_and_softcap(steps) is not None:
            return Pending(self.product, self, (name, argument))
        return replayed(self.formed(), steps[-1:])

    def result(self) -> Any:
        if self.value is None:
            with torch.set_grad_enabled(self.product.grad):
                self.value = (
                    self.product.run() if self.parent is None else replayed(self.parent.formed(), self.steps[-1:])
                )
        return self.value

    def formed(self) -> Tensor:
        self.product.allow_forming()
        # What comes next may write to them, so all that was derived from them is computed first.
        for each in self.product.close():
            each.result()
        value = self.result()
        return value if isinstance(value, Tensor) else value.tensor()

    def whole(self) -> "Pending":
        """These logits before any rows were chosen, or cast for the choice."""
        whole, has_rows = self, any(name in ROWS for name, _ in self.steps)
        while has_rows and whole.parent is not None and whole.steps[-1][0] not in ARITHMETIC:
            whole = whole.parent
        return whole

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.product.classes()))

    @property
    def device(self) -> torch.device:
        return self.hidden.device

    @property
    def dtype(self) -> torch.dtype:
        return dtype_after(self.steps, self.product.autocast or self.hidden.dtype)

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def float(self) -> Any:
        return self.then("float")

    def contiguous(self) -> Any:
        return self.then("contiguous")

    def tanh(self) -> Any:
        return self.then("tanh")

    def __mul__(self, factor: Any) -> Any:
        return self.then("mul", factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self.then("div", divisor)

    def view(self, *shape: Any) -> Any:
        return self.then("flatten") if shape == (-1, self.product.classes()) else self.formed().view(*shape)

    def reshape(self, *shape: Any) -> Any:
        return self.then("flatten") if shape == (-1, self.product.classes()) else self.formed().reshape(*shape)

    def __getitem__(self, index: Any) -> Any:
        return self.then("index", index) if keeps_classes(index, self.hidden.dim()) else self.formed()[index]

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.formed(), name)

    @classmethod
    def __torch_function__(cls, function: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if function is TANH and not kwargs:
            return args[0].tanh()
        if function is CROSS_ENTROPY and (loss := cross_entropy(*args, **kwargs)) is not None:
            return loss
        args, kwargs = tree_map_only(cls, cls.formed, (args, kwargs))
        return function(*args, **kwargs)


def formed_for(name: str) -> Function:
    return lambda self, *args: getattr(self.formed(), name)(*tree_map_only(Pending, Pending.formed, args))


OPERATORS = "add radd iadd sub rsub isub imul rtruediv itruediv pow matmul neg abs eq ne lt le gt ge len iter setitem"
for _name in OPERATORS.split():
    setattr(Pending, f"__{_name}__", formed_for(f"__{_name}__"))


def keeps_classes(index: Any, dimensions: int) -> bool:
    if isinstance(index, Tensor):
        return index.dtype == torch.bool and index.dim() < dimensions
    parts: Sequence[Any] = index if isinstance(index, tuple) else (index,)
    if not parts or not all(each is ... or isinstance(each, slice) for each in parts):
        return False
    return parts[-1] == slice(None) or (... not in parts and len(parts) < dimensions)


def cross_entropy(
    input: Any,
    target: Any,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    **rest: Any,
) -> Any:
    """With the keywords that torch's own function passes on."""
    if not isinstance(input, Pending) or input.hidden.dim() != 2 or reduction not in ("mean", "sum"):
        return None
    if not isinstance(target, Tensor) or target.dim() != 1 or any(each is not None for each in rest.values()):
        return None
    options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
    return input.product.fuse(input, target, target, options)
