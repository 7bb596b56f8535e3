"""RoPE, by running the code of transformers' own attention with one of its globals bound anew."""

import builtins
import sys
from functools import cache
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kernary import functional

from .architectures import Architecture
from .decorators import HUB_KERNELS, redecorated, undecorated
from .forward import FusedForward
from .guards import Function, has_class_forward, is_plain, is_served, origin

ROTATE = "apply_rotary_pos_emb"


class Rebound:
    """A function's code with globals of its own, in which ROTATE is fused. The function's module is not touched."""

    def __init__(self, decorated: Function) -> None:
        forward = undecorated(decorated)
        self.source: ModuleType = sys.modules[origin(forward)]
        names = forward.__code__.co_names
        self.used = {name: value for name, value in forward.__globals__.items() if name in names}
        # No `__name__`: given one, torch.compile would look the globals up in the module of that name.
        scope = {**self.used, ROTATE: self.rotate, "__builtins__": builtins}
        # torch.compile caches by code object, so this gets its own.
        body = FunctionType(forward.__code__.replace(), scope, None, forward.__defaults__, forward.__closure__)
        body.__kwdefaults__ = forward.__kwdefaults__
        self.forward = redecorated(decorated, body)

    def is_current(self) -> bool:
        """False once somebody has replaced one of the globals in the module."""
        return all(getattr(self.source, name) is value for name, value in self.used.items())

    def rotate(self, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, *args: Any, **kwargs: Any) -> Any:
        if args or kwargs or not can_rotate(q, k, cos, sin):
            return self.used[ROTATE](q, k, cos, sin, *args, **kwargs)
        return functional.rope(q, k, cos, sin)


def can_rotate(q: Tensor, k: Tensor, cos: Tensor, sin: Tensor) -> bool:
    return (
        is_served(q)
        and is_plain(k)
        and is_plain(cos)
        and k.dtype == q.dtype
        and cos.dtype in (q.dtype, torch.float32)
        and cos.dim() == 3
        and not (cos.requires_grad or sin.requires_grad)
    )


@cache
def rebind(forward: Function, _rotate: object) -> Rebound:
    """One for all layers, so that they can share compiled code."""
    return Rebound(forward)


class FusedAttention(FusedForward):
    op = "rope"
    class_suffix = "Attention"
    keeps_decorators = True

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        self.rebound = None if self.known is None else rebind(self.known, self.rotation())

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.rebound is None or not self.is_active() or self.obstacle() is not None:
            return self.unfused(*args, **kwargs)
        return self.rebound.forward(self.module, *args, **kwargs)

    def rotation(self) -> object:
        return getattr(sys.modules[self.architecture.source], ROTATE, None)

    def recognises(self, forward: Function) -> bool:
        rotate, source = self.rotation(), self.architecture.source
        is_stock = origin(rotate) == source or type(rotate).__module__.startswith(HUB_KERNELS)
        return is_stock and origin(forward) == source and ROTATE in forward.__code__.co_names

    def obstacle(self) -> str | None:
        if self.rebound is not None and not self.rebound.is_current():
            return "a function that its forward calls was replaced"
        for function in getattr(self.module, "_kernel_funcs", {}).values():
            if not has_class_forward(function):
                return "it uses a kernel from the Hub"
        return None
