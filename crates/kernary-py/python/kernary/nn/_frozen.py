"""The `weight` of a layer that holds no such tensor."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, Self

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only


def refuse_write() -> NoReturn:
    raise RuntimeError(
        "the weight of an FP6 layer is frozen, since rounding would lose most of a change to it. To write to it, train "
        "it or merge an adapter into it, call `kernary.dequantize(model)` first"
    )


class FrozenWeight(Tensor):
    """A tensor that is computed whenever an op reads it, and refuses writes, as do its views.

    Most readers want only the shape, dtype or device, which cost nothing.
    """

    compute: Callable[[], Tensor]
    on_freeze: Callable[[], None] | None = None
    """Tells the layer that `requires_grad` was cleared."""
    _is_hf_initialized = True
    """Keeps transformers from drawing it anew."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, compute: Callable[[], Tensor], like: Tensor, device: torch.device) -> Self:
        weight: Self = Tensor._make_wrapper_subclass(
            cls, like.shape, like.stride(), like.storage_offset(), dtype=like.dtype, device=device
        )
        weight.compute = compute
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.detach.default:
            return cls(args[0].compute, args[0], args[0].device)
        for position, slot in enumerate(func._schema.arguments):
            given = args[position] if position < len(args) else (kwargs or {}).get(slot.name)
            if slot.is_write and any(isinstance(leaf, cls) for leaf in tree_leaves(given)):
                refuse_write()
        computed = []

        def compute(weight: FrozenWeight) -> Tensor:
            computed.append(weight.compute())
            return computed[-1]

        def freeze_view(result: Tensor) -> Tensor:
            is_view = any(torch._C._is_alias_of(result, tensor) for tensor in computed)  # type: ignore[attr-defined]
            return cls(lambda: result, result, result.device) if is_view else result

        args, kwargs = tree_map_only(cls, compute, (args, kwargs or {}))
        return tree_map_only(Tensor, freeze_view, func(*args, **kwargs))

    # None of the rest reaches the dispatcher.

    def __setattr__(self, name: str, value: object) -> None:
        if name == "data" or (name == "requires_grad" and value):
            refuse_write()
        if name == "requires_grad" and self.on_freeze is not None:
            self.on_freeze()
        super().__setattr__(name, value)

    def requires_grad_(self, mode: bool = True) -> Self:
        self.requires_grad = mode
        return self

    def tolist(self) -> Any:
        return self.compute().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        values = self.compute().numpy(force=force)
        values.flags.writeable = False
        return values

    def __deepcopy__(self, memo: object) -> Tensor:
        return self.clone()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.clone().__reduce_ex__(protocol)

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"FrozenWeight({self.compute()!r})"
