"""Wrappers that hand an optimizer a part of the model, which looks like all of it.

A trust ratio needs a whole tensor, and clipping needs every gradient.
"""

import inspect
import weakref
from collections.abc import Callable

from torch import Size, Tensor
from torch.optim import Optimizer

from kernary.optim._state import Group


def enclosing_optimizer() -> Callable[[], Optimizer | None]:
    """The `ZeroRedundancyOptimizer` that is making the caller. It says so in no other way than by the call."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_name == "_init_local_optimizer" and isinstance(frame.f_locals.get("self"), Optimizer):
            return weakref.ref(frame.f_locals["self"])
        frame = frame.f_back
    return lambda: None


class GivenParameters:
    """What the groups were made with. DeepSpeed later swaps a group's parameters for flat partitions of them all."""

    def __init__(self) -> None:
        # No references, since a wrapper may swap parameters to free them.
        self._identities: set[int] = set()
        self._shapes: set[tuple[Size, ...]] = set()

    def add(self, group: Group) -> None:
        params = group["params"]
        self._identities.update(map(id, params))
        # Wrappers that make an f32 twin of each parameter may leave the frozen ones out.
        self._shapes.add(tuple(param.shape for param in params))
        self._shapes.add(tuple(param.shape for param in params if param.requires_grad))

    def require_whole(self, op: str, group: Group) -> None:
        params: list[Tensor] = group["params"]
        if any(getattr(param, "_fsdp_flattened", False) for param in params):
            raise ValueError(f"{op}: a parameter is FSDP1's shard, whose whole norm is unknown; use fully_shard")
        is_swapped = all(param.dim() == 1 and id(param) not in self._identities for param in params)
        if params and is_swapped and tuple(param.shape for param in params) not in self._shapes:
            need, way_out = ("`max_grad_norm` needs every gradient", "clip with DeepSpeed's `gradient_clipping`")
            if op == "lamb":
                need, way_out = "trust ratios need whole tensors", "shard with fully_shard, or use FusedAdamW"
            raise ValueError(
                f"{op}: a group's parameters were swapped for a flat partition of {params[0].numel()} elements, as "
                f"DeepSpeed's ZeRO and its 16-bit modes do, but {need}; {way_out}"
            )
