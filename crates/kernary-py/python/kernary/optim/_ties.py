"""Parameters that are listed twice, or tied through `.data`. torch steps them one after the other."""

from collections import defaultdict

from torch import Tensor

from kernary.optim._state import Group, needs_master


def turns(op: str, groups: list[Group], params: list[list[Tensor]]) -> list[list[int]]:
    """For each group's `params`, how often the step has already updated their memory."""
    addresses = [[param.data_ptr() or id(param) for param in its_params] for its_params in params]
    found = [[0] * len(its_params) for its_params in params]
    if len(set().union(*addresses)) == sum(map(len, addresses)):
        return found
    sharers: dict[int, list[Tensor]] = defaultdict(list)
    for group, its_params, its_addresses, its_turns in zip(groups, params, addresses, found, strict=True):
        for index, (param, address) in enumerate(zip(its_params, its_addresses, strict=True)):
            if earlier := sharers[address]:
                has_two_masters = param is not earlier[0] and needs_master(param.dtype, group)
                if has_two_masters or _has_gaps(param) or _has_gaps(earlier[0]):
                    raise ValueError(
                        f"{op}: two parameters of shape {list(param.shape)} share their memory, but each is stepped "
                        "through a copy; tie them by `b.weight = a.weight`, and list that parameter once"
                    )
            its_turns[index] = len(earlier)
            earlier.append(param)
    return found


def _has_gaps(tensor: Tensor) -> bool:
    return not tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()
