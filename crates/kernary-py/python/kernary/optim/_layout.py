"""The ops take contiguous tensors, and parameters come with any strides."""

from collections.abc import Sequence

from torch import Tensor

from kernary.optim._state import Group, in_memory_order, needs_master

Lists = dict[str, Sequence[Tensor]]


class Ties:
    """Finds the parameters of a step that are listed twice or tied through `.data`. torch steps them one by one."""

    def __init__(self, op: str) -> None:
        self._op = op
        self._earlier: dict[int, list[Tensor]] = {}

    def turn(self, param: Tensor, group: Group) -> int:
        """How often this step has already updated the memory of `param`."""
        sharers = self._earlier.setdefault(param.data_ptr() or id(param), [])
        sharers.append(param)
        if len(sharers) > 1:
            has_two_masters = param is not sharers[0] and needs_master(param.dtype, group)
            if has_two_masters or not all(in_memory_order(each, each).is_contiguous() for each in sharers):
                raise ValueError(
                    f"{self._op}: two parameters of shape {list(param.shape)} share their memory, but each is stepped "
                    "through a copy; tie them by `b.weight = a.weight`, and list that parameter once"
                )
        return len(sharers) - 1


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
