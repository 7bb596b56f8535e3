"""A tensor whose values are computed when they are first read."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_map_only

from .guards import Function

aten = torch.ops.aten


class Values:
    """What a lazy tensor shares with its aliases."""

    def __init__(self, compute: Callable[[], Tensor]) -> None:
        self.compute = compute
        self.tensor: Tensor | None = None

    def get(self) -> Tensor:
        if self.tensor is None:
            with torch.inference_mode(False):
                self.tensor = self.compute().contiguous()
        return self.tensor


def of_plain(name: str) -> Function:
    """For the methods that go to a tensor's memory without an op."""
    return lambda self, *args, **kwargs: getattr(self.plain(), name)(*args, **kwargs)


class LazyTensor(Tensor):
    """It has its place in autograd's graph from the start, so DDP, FSDP and DeepSpeed hook it like any other output."""

    contents: Values
    source: Tensor | None = None
    """An ordinary tensor with no values yet, just before this one in the graph."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, contents: Values, shape: torch.Size, dtype: torch.dtype, device: torch.device) -> "LazyTensor":
        tensor = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        tensor.contents = contents
        return tensor

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(first := args[0], cls):
            if first.contents.tensor is None and (result := first.still_lazy(op, args[1:], kwargs)) is not None:
                return result
            if torch.Tag.inplace_view in op.tags:
                first.contents.get()
                with no_dispatch():
                    return op(*args, **kwargs)
        args, kwargs = tree_map_only(cls, cls.memory, (args, kwargs))
        return op(*args, **kwargs)

    def still_lazy(self, op: Any, args: Any, kwargs: dict[str, Any]) -> "LazyTensor | None":
        """The result of what a wrapper of a model does to each of its outputs."""
        compute, shape, dtype, device = self.contents.compute, self.shape, self.dtype, self.device
        if op is aten._to_copy.default and kwargs.keys() <= {"dtype", "device", "layout", "non_blocking"}:
            like = kwargs.get("dtype", dtype), kwargs.get("device", device)
            return LazyTensor(Values(lambda: op(compute(), **kwargs)), shape, *like)
        # That is off within an autograd function. Outside one, a user who detaches or clones means to keep the values.
        if torch._C._is_fwd_grad_enabled():
            return None
        if op is aten.clone.default and not kwargs:
            return LazyTensor(Values(compute), shape, dtype, device)
        if op is aten.detach.default or (op is aten.view.default and tuple(args[0]) == shape):
            return LazyTensor(self.contents, shape, dtype, device)
        return None

    def memory(self) -> Tensor:
        return self.contents.get().as_strided(self.shape, self.stride(), self.storage_offset())

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def plain(self) -> Any:
        """An ordinary tensor with the same memory, whose gradient comes here whatever the mode is now."""
        with torch.inference_mode(False), torch.enable_grad():
            return Alias.apply(self, lambda: self.memory().detach())  # type: ignore[no-untyped-call]

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def settle(self) -> None:
        """Computes the values, and becomes an ordinary tensor in place, unless autograd has come to rely on this one.

        A second tensor would not do, since a hook on either would miss the gradients of the other's uses.
        """
        values = self.memory()
        if self.requires_grad and (self._version or self._backward_hooks or self.retains_grad):
            return
        ordinary = self.plain() if self.source is None else self.source
        # It refuses a tensor that an op has saved.
        with suppress(RuntimeError):
            torch.utils.swap_tensors(self, ordinary)
            vars(ordinary).clear()
            self.data = values

    numpy, tolist, data_ptr, untyped_storage = map(of_plain, ("numpy", "tolist", "data_ptr", "untyped_storage"))
    __repr__, __dlpack__ = map(of_plain, ("__repr__", "__dlpack__"))  # type: ignore[assignment]
    __reduce_ex__, __deepcopy__ = map(of_plain, ("__reduce_ex__", "__deepcopy__"))


class Alias(torch.autograd.Function):
    """The tensor from `make`, which has the values of `tensor` and hands its gradient on untouched."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, make: Callable[[], Tensor]) -> Tensor:
        ctx.set_materialize_grads(False)
        return make()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, None]:
        return gradient, None


def lazy_alias(source: Tensor, compute: Callable[[], Tensor]) -> LazyTensor:
    """`source` has the result's place in the graph, and `compute` gives its values."""
    apply: Function = Alias.apply
    lazy: LazyTensor = apply(source, lambda: LazyTensor(Values(compute), source.shape, source.dtype, source.device))
    lazy.source = source if source.requires_grad else None
    return lazy
