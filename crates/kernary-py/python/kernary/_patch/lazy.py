"""A tensor whose values are computed when they are first read."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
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
        if op is aten._to_copy.default and kwargs.keys() == {"dtype"}:
            return LazyTensor(Values(lambda: compute().to(kwargs["dtype"])), shape, kwargs["dtype"], device)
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
            return Plain.apply(self)  # type: ignore[no-untyped-call]

    numpy, tolist, data_ptr, untyped_storage = map(of_plain, ("numpy", "tolist", "data_ptr", "untyped_storage"))
    __repr__, __dlpack__ = map(of_plain, ("__repr__", "__dlpack__"))  # type: ignore[assignment]
    __reduce_ex__, __deepcopy__ = map(of_plain, ("__reduce_ex__", "__deepcopy__"))


class Plain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, lazy: LazyTensor) -> Tensor:
        return lazy.memory().detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


class Lazily(torch.autograd.Function):
    """`function(*values)` as a lazy tensor. `values` equal `inputs`, which get the gradients."""

    @staticmethod
    def forward(
        ctx: Any, function: Function, shape: torch.Size, dtype: torch.dtype, values: list[Tensor], *inputs: Tensor
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.function, ctx.values = function, [each.detach() for each in values]
        held = ctx.values
        return LazyTensor(Values(lambda: function(*held)), shape, dtype, inputs[0].device)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return (None,) * len(ctx.needs_input_grad)
        needs = ctx.needs_input_grad[-len(ctx.values) :]
        leaves = [each.detach().requires_grad_(need) for each, need in zip(ctx.values, needs, strict=True)]
        with torch.enable_grad():
            result = ctx.function(*leaves)
        found = iter(torch.autograd.grad(result, [each for each in leaves if each.requires_grad], gradient))
        return tuple(next(found) if need else None for need in ctx.needs_input_grad)
