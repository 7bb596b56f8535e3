"""What the package adds to the scenarios of tests/tests/endurance: torch's allocations, and Python's objects."""

import gc
import itertools
import sys

import kernary.functional as KF
import pytest
import torch
from kernary.optim import FusedAdamW, FusedLamb
from torch.utils._python_dispatch import TorchDispatchMode


class Ration(TorchDispatchMode):
    """Lets so many of torch's ops make a new tensor, and fails the next."""

    def __init__(self, allowed):
        super().__init__()
        self.left = allowed

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if any(result.alias_info is None for result in op._schema.returns):
            self.left -= 1
            if self.left < 0:
                raise torch.OutOfMemoryError(str(op))
        return op(*args, **(kwargs or {}))


def two_groups(kind, device):
    generator = torch.Generator().manual_seed(1)
    dtypes = [torch.float32, torch.float16, torch.float32]
    params = [torch.randn(33, generator=generator).to(device, dtype).requires_grad_() for dtype in dtypes]
    for param in params:
        param.grad = torch.randn(33, generator=generator).to(param)
    return params, kind([{"params": params[:2]}, {"params": params[2:]}], lr=0.1, max_grad_norm=1.0)


def values(params):
    return [param.tolist() for param in params]


@pytest.mark.parametrize("kind", [FusedAdamW, FusedLamb])
def test_a_step_that_runs_out_of_memory_can_be_repeated(kind, device):
    expected, undisturbed = two_groups(kind, device)
    for _ in range(2):
        undisturbed.step()
    for allowed in itertools.count():
        params, optimizer = two_groups(kind, device)
        ration = Ration(allowed)
        for _ in range(2):
            before = values(params)
            try:
                with ration:
                    optimizer.step()
            except torch.OutOfMemoryError:
                assert values(params) == before
                optimizer.step()
        assert values(params) == values(expected)
        torch.testing.assert_close(optimizer.state_dict()["state"], undisturbed.state_dict()["state"], rtol=0, atol=0)
        if ration.left >= 0:
            break
    assert allowed > 10


def test_changing_shapes_leave_no_objects_behind(device):
    def blocks_after(all_rows):
        for rows in all_rows:
            x = torch.ones(rows, 8, device=device, requires_grad=True)
            head, labels = torch.ones(4, 8, device=device), torch.zeros(rows, dtype=torch.int64, device=device)
            KF.linear_cross_entropy(KF.rms_norm(x), head, labels).backward()
            FusedLamb([x]).step()
        gc.collect()
        # The interpreter's cache of attributes holds up to some thousands of names.
        (sys._clear_internal_caches if sys.version_info >= (3, 13) else sys._clear_type_cache)()
        return sys.getallocatedblocks()

    warm = blocks_after(range(1, 100))
    assert blocks_after(range(100, 1100)) - warm < 500
