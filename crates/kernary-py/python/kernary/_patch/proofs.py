"""Why a fused op may stand in for code of transformers or torch, and for how long."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from .guards import Function, enclosed, origin

# DeepSpeed puts a `linear` of its own into torch when it builds a partitioned model.
LIBRARIES = ("torch.", "transformers.", "kernels.", "deepspeed.runtime.zero.linear.")

Subject = TypeVar("Subject", bound=nn.Module)


class Binding(NamedTuple):
    """A function by the name under which a Python module or a class holds it."""

    owner: Any
    name: str
    value: Any


class Proof:
    """That some code computes what a fused op does.

    A probe runs both on a small input, with gradients. It cannot see a side effect, or a clamp that its input does not
    reach, so every function that the code calls must be a library's own as well. The proof lapses while any of those
    is replaced.
    """

    def __init__(self, roots: Iterable[tuple[Any, str]], probe: Callable[[], bool]) -> None:
        found: dict[tuple[Any, str], Binding] = {}
        for owner, name in roots:
            collect(owner, name, found)
        self.bindings = tuple(found.values())
        self.methods = tuple(name for owner, name in found if isinstance(owner, type) and name not in CALLING)
        foreign = next((each for each in self.bindings if not is_from_a_library(each.value)), None)
        self.flaw = run(probe) if foreign is None else replaced(foreign.owner, foreign.name)

    def obstacle(self) -> str | None:
        for owner, name, value in self.bindings:
            if getattr(owner, name, None) is not value:
                return replaced(owner, name)
        return self.flaw

    def obstacle_in(self, module: nn.Module) -> str | None:
        """For an instance of the class that was proved, which may hide a method behind an attribute."""
        for name in self.methods:
            if name in module.__dict__:
                return replaced(type(module), name)
        return self.obstacle()


CALLING = ("__call__", "forward")
PROOFS: dict[object, Proof] = {}


def proved(key: object, roots: Iterable[tuple[Any, str]], probe: Callable[[], bool]) -> Proof:
    """One proof for all layers, so that they probe once and can share compiled code."""
    if key not in PROOFS or PROOFS[key].obstacle() is not None:
        PROOFS[key] = Proof(roots, probe)
    return PROOFS[key]


def call_of(cls: type[nn.Module]) -> list[tuple[Any, str]]:
    """The roots of what runs when an instance is called."""
    return [(cls, name) for name in CALLING]


def replaced(owner: Any, name: str) -> str:
    return f"{owner.__name__}.{name} was replaced"


def collect(owner: Any, name: str, found: dict[tuple[Any, str], Binding]) -> None:
    """Adds a function, and those that it names: among its globals, in Python modules there, and in its class."""
    value = getattr(owner, name, None)
    if (owner, name) in found or not callable(value) or isinstance(value, type):
        return
    found[owner, name] = Binding(owner, name, value)
    for layer in layers(value):
        # Of torch, only the forwards of its layers are read. The rest is its ops.
        if origin(layer).startswith("transformers.") or name == "forward":
            names = layer.__code__.co_names
            scopes = [*modules_within(sys.modules.get(origin(layer)), names)]
            for scope in (*scopes, owner) if isinstance(owner, type) else scopes:
                for each in names:
                    if each in vars(scope) or (scope is owner and not hasattr(nn.Module, each)):
                        collect(scope, each, found)


def modules_within(module: object, names: Sequence[str]) -> Iterator[ModuleType]:
    """`module`, and those that can be reached from it through each name once, as `nn.functional` is."""
    if isinstance(module, ModuleType):
        yield module
        for name in names:
            yield from modules_within(vars(module).get(name), [each for each in names if each != name])


def layers(value: object, outer: tuple[object, ...] = ()) -> Iterator[FunctionType]:
    """A function and those that it wraps. The package `kernels` wraps one in a module."""
    function = type(value).forward if isinstance(value, nn.Module) else value
    if isinstance(function, FunctionType) and function not in outer:
        yield function
        for inner in enclosed(function):
            yield from layers(inner, (*outer, function))


def is_from_a_library(value: object) -> bool:
    sources = [origin(each) for each in layers(value)]
    if not sources:
        return isinstance(value, BuiltinFunctionType)
    return all(f"{each}.".startswith(LIBRARIES) or each in sys.stdlib_module_names for each in sources)


def is_same_function(a: object, b: object) -> bool:
    if isinstance(a, partial) and isinstance(b, partial):
        return a.func is b.func and a.args == b.args and a.keywords == b.keywords
    return a is b


def run(probe: Callable[[], bool]) -> str | None:
    """What is wrong, if anything. A model may be patched or copied under any of torch's modes."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
        ):
            return None if probe() else "it computes something else on a probe"
    except Exception as error:
        return f"its probe raised {error!r}"


def blank(cls: type[Subject], **attributes: object) -> Subject:
    """An instance for a probe, whatever its constructor takes."""
    module = object.__new__(cls)
    nn.Module.__init__(module)
    vars(module).update(attributes)
    return module


def sample(*shape: int, seed: int = 0) -> Tensor:
    """It leaves the user's random numbers alone."""
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def agree(stock: Function, fused: Function, *shapes: tuple[int, ...]) -> bool:
    """Whether two functions of tensors of these shapes have the same results and gradients."""

    def results(function: Function) -> list[Tensor]:
        inputs = [(2 * sample(*shape, seed=seed)).requires_grad_() for seed, shape in enumerate(shapes)]
        outputs = function(*inputs)
        outputs = outputs if isinstance(outputs, tuple) else (outputs,)
        return [*outputs, *torch.autograd.grad(outputs, inputs, [sample(*each.shape) for each in outputs])]

    pairs = zip(results(stock), results(fused), strict=True)
    return all(a.shape == b.shape and (a - b).abs().max() <= 2e-5 * a.abs().max() for a, b in pairs)
