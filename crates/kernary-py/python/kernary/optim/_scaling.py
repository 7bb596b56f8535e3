"""When `GradScaler` may leave unscaling and skipping to the kernel."""

import inspect
import sys

from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.optimizer import _global_optimizer_pre_hooks


class TakesScaledGradients:
    """An optimizer's `_step_supports_amp_scaling`.

    If that is true, `GradScaler` puts `grad_scale` and `found_inf` on the object that it was given, and calls its
    `step` on scaled gradients. So it holds only if that object is no wrapper, and no other code sees the gradients
    before the kernel. Otherwise `GradScaler` unscales them itself, and waits to learn whether to skip.
    """

    def __get__(self, optimizer: Optimizer | None, _: object = None) -> bool:
        asker = sys._getframe(1)
        if optimizer is None or asker.f_code is not GradScaler.step.__code__:
            return False
        has_hooks = _global_optimizer_pre_hooks or optimizer._optimizer_step_pre_hooks
        # torch wraps `step` for its hooks and schedulers.
        step = inspect.unwrap(optimizer.step, stop=lambda function: not _is_from("torch.", function))
        return asker.f_locals["optimizer"] is optimizer and not has_hooks and _is_from("kernary.optim.", step)


def _is_from(package: str, function: object) -> bool:
    # Not `__module__`, which `functools.wraps` copies.
    name: str = getattr(function, "__globals__", {}).get("__name__", "")
    return name.startswith(package)
