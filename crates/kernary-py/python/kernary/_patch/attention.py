"""RoPE, by running the code of transformers' own attention with one of its globals bound anew."""

import builtins
import sys
from types import FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from kernary import functional
from kernary._ops import rotary

from .architectures import Architecture
from .decorators import redecorated, undecorated
from .forward import FusedForward
from .guards import Function, has_class_forward, is_plain, is_served, origin
from .proofs import agree, proved, sample
from .tables import has_repeating_tables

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


REBOUND: dict[Function, Rebound] = {}


def rebind(forward: Function) -> Rebound:
    """One for all layers, so that they can share compiled code."""
    if forward not in REBOUND or not REBOUND[forward].is_current():
        REBOUND[forward] = Rebound(forward)
    return REBOUND[forward]


def rotates_alike(stock: Function) -> bool:
    angles = sample(2, 3, 4)
    cos, sin = angles.cos(), angles.sin()
    options = dict.fromkeys(("interleaved", "backward", "q_by_token", "k_by_token"), False)
    return agree(
        lambda q, k: stock(q, k, cos.repeat(1, 1, 2), sin.repeat(1, 1, 2)),
        lambda q, k: rotary.rope(q, k, cos, sin, **options),
        (2, 4, 3, 8),
        (2, 2, 3, 8),
    )


class FusedAttention(FusedForward):
    op = "rope"
    class_suffix = "Attention"
    keeps_decorators = True

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        self.rebound = None if self.known is None else rebind(self.known)
        source = sys.modules[architecture.source]
        self.proof = proved((source, ROTATE), [(source, ROTATE)], lambda: rotates_alike(getattr(source, ROTATE)))

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if self.rebound is None or not has_repeating_tables(*args, *kwargs.values()) or not self.fuses():
            return self.unfused(*args, **kwargs)
        return self.rebound.forward(self.module, *args, **kwargs)

    def recognises(self, forward: Function) -> bool:
        return origin(forward) == self.architecture.source and ROTATE in forward.__code__.co_names

    def obstacle(self) -> str | None:
        if self.rebound is not None and not self.rebound.is_current():
            return "a function that its forward calls was replaced"
        for function in getattr(self.module, "_kernel_funcs", {}).values():
            if not has_class_forward(function):
                return "it uses a kernel from the Hub"
        return self.proof.obstacle()
