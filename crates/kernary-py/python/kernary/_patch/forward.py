"""A forward that lives on one module instance, and how it gets there and away again."""

import inspect
from collections.abc import Collection
from functools import cache
from types import MethodType
from typing import Any, ClassVar

import torch
from torch import nn

from .architectures import Architecture
from .checkpointing import as_in_forward_pass
from .decorators import undecorated
from .guards import Function, has_class_forward, is_transformed, origin, refusal

RECORD = "_kernary_forward"
REPLICATE = "_replicate_for_data_parallel"
REDUCE = "__reduce_ex__"


class FusedForward:
    """Answers the calls of one module's forward, and hands any that it cannot serve to the class's forward.

    It keeps nothing of the module's state, so later changes to the module are seen.
    """

    op: ClassVar[str]
    class_suffix: ClassVar[str]
    keeps_decorators: ClassVar[bool] = False
    """Whether `run` goes through transformers' decorators. If not, a decorated forward is an unknown one."""

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        # Unpickling and deepcopy get here before the module has its state, so only its class may be read.
        self.module: Any = module
        self.architecture = architecture
        forward = type(module).forward
        self.body = undecorated(forward) if self.keeps_decorators else forward
        self.known: Function | None = forward if self.recognises(self.body) else None
        self.entry = entry_like(forward)

    def __reduce__(self) -> tuple[Function, tuple[object, ...]]:
        return reinstalled, (type(self), self.module, self.architecture)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    @classmethod
    def target(cls, architecture: Architecture) -> type[nn.Module]:
        """The class of transformers whose instances this serves."""
        found: type[nn.Module] = architecture.member(cls.class_suffix)
        return found

    def vocabulary(self) -> Collection[str | None]:
        """Every attribute and global that the forward uses as far as the fusion knows it."""
        raise NotImplementedError

    def recognises(self, forward: Function) -> bool:
        """A release of transformers that gives a forward a new step or option gives it a new name, and is refused."""
        return origin(forward) == self.architecture.source and set(forward.__code__.co_names) <= set(self.vocabulary())

    def obstacle(self) -> str | None:
        """What stands in the way of this kind of fusion now."""
        return None

    def outcomes(self) -> dict[str, str | None]:
        """For the report: each op that was considered, with the reason if it cannot run."""
        return {self.op: self.module_obstacle() or self.obstacle()}

    def module_obstacle(self) -> str | None:
        module = self.module
        if not (has_class_forward(module) or reaches_entry(module)):
            return "its forward was replaced on the instance, as accelerate's hooks do"
        if self.known is None or type(module).forward is not self.known:
            return f"the forward of {type(module).__name__} is not one that kernary knows"
        for weight in module.parameters():
            # A quantized weight says nothing of the dtype of the data.
            dtype = weight.dtype if weight.is_floating_point() and weight.element_size() > 1 else torch.float32
            if reason := refusal(weight.device, dtype):
                return f"{dtype} on {weight.device} is not served: {reason}"
        return None

    def is_active(self) -> bool:
        return type(self.module).forward is self.known and not is_transformed()

    def can_fuse(self) -> bool:
        return self.is_active() and self.obstacle() is None

    def fuses(self) -> bool:
        """Whether this call takes the fused path."""
        return as_in_forward_pass(self, self.can_fuse())

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def install(self) -> None:
        state = vars(self.module)
        state[RECORD] = self
        state[REPLICATE] = self.replicate
        state[REDUCE] = MethodType(reduce, self.module)
        if "forward" not in state or has_class_forward(self.module) or is_entry(state["forward"]):
            state["forward"] = MethodType(self.entry, self.module)

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, so its replicas would all run the original's weights."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        self.install_on(replica)
        return replica

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def install_on(self, twin: nn.Module) -> "FusedForward":
        return reinstalled(type(self), twin, self.architecture)


def reinstalled(kind: type[FusedForward], module: nn.Module, architecture: Architecture) -> FusedForward:
    fused = kind(module, architecture)
    fused.install()
    return fused


def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
    """A copy or a pickle is patched anew. `copy.copy` would give it the methods that are bound to the original."""
    make, arguments, state, *rest = getattr(type(module), REDUCE)(module, protocol)
    fused = vars(module)[RECORD]
    return remade, (make, arguments, type(fused), fused.architecture), without_patch(state), *rest


def remade(make: Function, arguments: tuple[object, ...], kind: type[FusedForward], architecture: Architecture) -> Any:
    return reinstalled(kind, make(*arguments), architecture).module


def without_patch(state: dict[str, Any]) -> dict[str, Any]:
    """A wrapper that was put around the entry belongs to someone else, and stays."""
    ours = (RECORD, REPLICATE, REDUCE, *(["forward"] if is_entry(state.get("forward")) else []))
    return {name: value for name, value in state.items() if name not in ours}


def uninstall(module: nn.Module) -> None:
    """The calls of a wrapper around the entry now pass through."""
    state = vars(module)
    for name in state.keys() - without_patch(state).keys():
        del state[name]


@cache
def entry_like(stock: Function) -> Function:
    """What `module.forward` is bound to.

    accelerate rebinds it, and torch.compile shares code between layers only if it is a method of a shared function.
    """

    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        fused = getattr(self, RECORD, None)
        if fused is None:
            return type(self).forward(self, *args, **kwargs)
        # accelerate's `compile_regions` copies a module's attributes, and binds their methods to the copy.
        if fused.module is not self:
            fused = fused.install_on(self)
        return fused.run(*args, **kwargs)

    # torch.compile limits the recompilations of a code object, so each class gets its own.
    forward.__code__ = forward.__code__.replace()
    forward.__doc__ = stock.__doc__
    # Trainer and `generate` decide from it what to pass.
    vars(forward)["__signature__"] = inspect.signature(stock)
    return forward


def is_entry(forward: object) -> bool:
    return origin(forward) == __name__


def reaches_entry(module: nn.Module) -> bool:
    return is_entry(inspect.unwrap(module.forward, stop=is_entry))
