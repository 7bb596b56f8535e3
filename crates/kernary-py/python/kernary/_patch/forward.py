"""A forward that lives on one module instance, and how it gets there and away again."""

import copy
import inspect
from functools import cache, partial
from types import MethodType
from typing import Any, Self

import torch
from torch import nn

from .checkpointing import as_in_forward_pass
from .guards import RECORD, Function, is_own_forward, is_transformed, origin
from .partitions import BENEATH_PLACER, PLACER
from .report import SWITCHED_OFF, Outcomes

REPLICATE = "_replicate_for_data_parallel"
REDUCE = "__reduce_ex__"
RESTORE = "__setstate__"
DECODE_METHODS = "_valid_auto_compile_criteria", "get_compiled_call"
"""By which `generate` asks what to call for each token."""


class FusedForward:
    """Answers the calls of one module's forward, and hands any that it cannot serve to the class's forward.

    It keeps nothing of the module's state, so later changes to the module are seen.
    """

    def __init__(self, module: nn.Module, disabled: frozenset[str]) -> None:
        self.module: Any = module
        self.disabled = disabled
        self.stock: Function = type(module).forward
        self.entry = entry_like(self.stock)
        self.names = positional_names(self.stock)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def defer(self, stretch: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """The module's result as a part of a block's `Stretch`, or NotImplemented if it must be called."""
        return NotImplemented

    def outcomes(self) -> Outcomes:
        raise NotImplementedError

    def has_work(self) -> bool:
        return any(op not in self.disabled for op in self.outcomes())

    def obstacle(self) -> str | None:
        """What stands in the way of this kind of fusion now."""
        return None

    def outcome(self, op: str, reason: str | None) -> Outcomes:
        return {op: SWITCHED_OFF if op in self.disabled else reason}

    def fuses(self) -> bool:
        """Whether this call takes the fused path."""
        is_active = type(self.module).forward is self.stock and not is_transformed()
        return as_in_forward_pass(self.module, is_active and self.obstacle() is None)

    def unfused(self, *args: Any, **kwargs: Any) -> Any:
        return type(self.module).forward(self.module, *args, **kwargs)

    def in_order(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """All arguments by position, or none if they leave a gap."""
        names = self.names[len(args) : len(args) + len(kwargs)]
        return (*args, *(kwargs[name] for name in names)) if kwargs.keys() == set(names) else ()

    def install(self) -> None:
        state, slot = vars(self.module), forward_slot(self.module)
        if slot not in state or is_own_forward(self.module, state[slot]) or is_entry(state[slot]):
            state[slot] = MethodType(self.entry, self.module)
        state[RECORD] = self
        state[REPLICATE] = self.replicate
        state[REDUCE] = MethodType(reduce, self.module)

    def moved_to(self, twin: nn.Module) -> Self:
        moved = copy.copy(self)
        moved.module = twin
        return moved

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        """A module with a parametrization copies its attributes itself."""
        return self.moved_to(copy.deepcopy(self.module, memo))

    def replicate(self) -> nn.Module:
        """DataParallel copies a module's attributes, so its replicas would all run the original's weights."""
        replica: nn.Module = getattr(type(self.module), REPLICATE)(self.module)
        self.install_on(replica)
        return replica

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def install_on(self, twin: nn.Module) -> "FusedForward":
        fused = self.moved_to(twin)
        fused.install()
        return fused


def forward_slot(module: nn.Module) -> str:
    """The attribute that holds the module's forward. accelerate's hook stays around a fused one."""
    return BENEATH_PLACER if vars(module).keys() >= {PLACER, BENEATH_PLACER} else "forward"


def takes_entry(module: nn.Module) -> bool:
    """Whether calls would reach a fused forward, as they do through a wrapper that was put around an earlier one."""
    forward = vars(module).get(forward_slot(module))
    return forward is None or is_own_forward(module, forward) or is_entry(inspect.unwrap(forward, stop=is_entry))


def reduce(module: nn.Module, protocol: int) -> tuple[object, ...]:
    """A copy or a pickle is patched anew. `copy.copy` would give it the methods that are bound to the original."""
    make, arguments, state, *rest = getattr(type(module), REDUCE)(module, protocol)
    return remade, (make, arguments, vars(module)[RECORD].disabled), without_patch(state), *rest


def remade(make: Function, arguments: tuple[object, ...], disabled: frozenset[str]) -> Any:
    """Pickles name this function. Recognition has to wait until the module has its state."""
    module: nn.Module = make(*arguments)
    vars(module)[RESTORE] = partial(restore, module, disabled)
    return module


def restore(module: nn.Module, disabled: frozenset[str], state: dict[str, Any]) -> None:
    from .model import patch_module

    del vars(module)[RESTORE]
    getattr(module, RESTORE)(state)
    patch_module(module, disabled)


def without_patch(state: dict[str, Any]) -> dict[str, Any]:
    """A wrapper that was put around the entry belongs to someone else, and stays."""
    ours = (RECORD, REPLICATE, REDUCE, *DECODE_METHODS, *(["forward"] if is_entry(state.get("forward")) else []))
    return {name: value for name, value in state.items() if name not in ours}


def uninstall(module: nn.Module) -> None:
    """The calls of a wrapper around the entry now pass through."""
    state = vars(module)
    for name in state.keys() - without_patch(state).keys():
        del state[name]


@cache
def positional_names(forward: Function) -> tuple[str, ...]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    return tuple(each.name for each in parameters if each.kind == each.POSITIONAL_OR_KEYWORD)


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
