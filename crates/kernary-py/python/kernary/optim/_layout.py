"""The ops take contiguous tensors, and parameters come with any strides."""

from collections.abc import Sequence

from torch import Tensor

Lists = dict[str, Sequence[Tensor]]


def in_memory_order(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` with its dimensions in the order that makes `param` contiguous, as for one in channels-last."""
    if tensor.dim() != param.dim():
        return tensor
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True))


def contiguous(op: str, lists: Lists) -> tuple[Lists, list[tuple[Tensor, Tensor]]]:
    """The lists as an op takes them, and each written tensor that had to be copied, with its copy."""
    written = [slot for slot in lists if slot != "grads"]
    if all(all(map(Tensor.is_contiguous, lists[slot])) for slot in written):
        return lists, []
    staged = []

    def dense(tensor: Tensor) -> Tensor:
        if tensor.is_contiguous():
            return tensor
        if any(stride == 0 and size > 1 for size, stride in zip(tensor.shape, tensor.stride(), strict=True)):
            raise ValueError(f"{op}: a tensor to update has strides {tensor.stride()}, but must not overlap itself")
        staged.append((tensor, tensor.contiguous()))
        return staged[-1][1]

    ordered: Lists = {slot: list(map(in_memory_order, tensors, lists["params"])) for slot, tensors in lists.items()}
    return ordered | {slot: list(map(dense, ordered[slot])) for slot in written}, staged
