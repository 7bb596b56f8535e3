"""Parameters of which each rank holds a part, as FSDP2 and tensor parallelism make them."""

import sys
from collections.abc import Iterable
from itertools import zip_longest
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Sharding(NamedTuple):
    """Which ranks hold the other parts of a `DTensor`."""

    mesh: Any
    dims: tuple[int, ...]
    """Those of the mesh along which the tensor is cut. Along the rest it is repeated."""

    def add_up(self, tensor: Tensor) -> Tensor:
        """The sum over all parts of what each rank found for its own, which replaces that in `tensor`."""
        # With offloading, the parts are on the host and the mesh's backend is not.
        total = tensor.to(self.mesh.device_type) if tensor.is_cpu else tensor
        for dim in self.dims:
            torch.distributed.all_reduce(total, group=self.mesh.get_group(dim))
        return tensor if total is tensor else tensor.copy_(total)


def require_agreement(op: str, meshes: Iterable[Any], facts: list[str]) -> None:
    """Raises on every rank of the meshes if their `facts` differ, as their collectives then would."""
    by_rank = {torch.distributed.get_rank(): facts}
    for mesh in meshes:
        for dim in range(mesh.ndim):
            gathered: list[Any] = [None] * mesh.size(dim)
            torch.distributed.all_gather_object(gathered, by_rank, group=mesh.get_group(dim))
            by_rank = {rank: found for known in gathered for rank, found in known.items()}
    (first, expected), *others = sorted(by_rank.items())
    for rank, found in others:
        for one, other in zip_longest(expected, found, fillvalue="nothing"):
            if one != other:
                raise ValueError(f"{op}: rank {first} has {one} where rank {rank} has {other}, but they must agree")


def is_dtensor(tensor: object) -> bool:
    # The module is slow to import, and whoever has a DTensor has imported it.
    module = sys.modules.get("torch.distributed.tensor")
    return module is not None and isinstance(tensor, module.DTensor)


def of(op: str, param: Any) -> Sharding | None:
    """`None` for a plain tensor."""
    kind = type(param)
    if kind.__torch_dispatch__ is Tensor.__torch_dispatch__:
        return None
    if is_dtensor(param):
        kind = type(param._local_tensor)
    if kind.__torch_dispatch__ is not Tensor.__torch_dispatch__:
        raise TypeError(f"{op}: a parameter is a {kind.__name__}, but must be a plain tensor or a DTensor of one")
    if any(placement.is_partial() for placement in param.placements):
        raise ValueError(f"{op}: a parameter is placed as {param.placements}, but must be sharded or replicated")
    return Sharding(param.device_mesh, tuple(dim for dim, at in enumerate(param.placements) if not at.is_replicate()))


def local(tensor: Any) -> Tensor:
    """This rank's part. FSDP2 gives an empty part another shape than its gradient."""
    part: Tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    return part if part.numel() else part.reshape(0)


def matching_part(op: str, slot: str, tensor: Any, param: Any) -> Tensor:
    """The part of `tensor` that goes with this rank's part of `param`."""
    if not is_dtensor(tensor) or tensor.device_mesh != param.device_mesh or tensor.shape != param.shape:
        found = f"a {type(tensor).__name__} of shape {list(tensor.shape)}"
        needed = f"a DTensor of shape {list(param.shape)} on its parameter's mesh"
        raise ValueError(f"{op}: one of `{slot}` is {found}, but must be {needed}")
    if tensor.placements != param.placements:
        if slot != "grads":
            raise ValueError(f"{op}: one of `{slot}` is placed as {tensor.placements}, but needs {param.placements}")
        # The gradient of a replicated parameter may still be a partial sum.
        tensor = tensor.redistribute(placements=param.placements)
    return local(tensor)


def placed_like(value: Tensor, param: Any) -> Tensor:
    """`value`, which may be whole on every rank or a DTensor, in the form that `param` has."""
    if not is_dtensor(param) or is_dtensor(value):
        return value
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(value, param.device_mesh, param.placements, src_data_rank=None)
