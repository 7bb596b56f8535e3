"""What the things that a forward calls compute."""

import ast
import re
from functools import cache, partial
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .activations import find_activation
from .decorators import unwrapped_from_hub
from .guards import Function, origin
from .norm import known_norm, resemblance
from .probes import SOMETHING_ELSE, Known, Probe, recognized
from .reading import Reading, Unrecognized
from .rope import find_rotations
from .sites import layer_norm
from .source import Path, at, definition, path_of
from .usage import Usage

Call = tuple[Path, Usage | None]


class Role(NamedTuple):
    op: str
    """The fusion that serves the callee alone."""
    known: Known[Any] | None
    reason: str | None = None
    """Why it is not known, though its name suggests that fusion."""


def call_of(node: ast.AST) -> Call | None:
    if isinstance(node, ast.Call) and (path := path_of(node.func)) is not None:
        return path, Usage.of(node)
    return None


@cache
def calls_in(function: Function) -> tuple[Call, ...]:
    """Those of globals, and of the attributes of `self`."""
    tree, local_names = definition(function.__code__), function.__code__.co_varnames
    calls = filter(None, map(call_of, ast.walk(tree))) if tree else ()
    return tuple(dict.fromkeys(call for call in calls if call[0][0] not in local_names[1:]))


def callee_at(path: Path, function: Function, module: nn.Module) -> Any:
    is_self = path[:1] == function.__code__.co_varnames[:1]
    # A property of a model may warn, or gather weights.
    if is_self and isinstance(at(type(module), path[1:2]), property):
        return None
    return at(module if is_self else function.__globals__.get(str(path[0])), path[1:])


def roles_in(function: Function, module: nn.Module) -> tuple[tuple[Call, Role], ...]:
    roles = ((call, role_of(callee_at(call[0], function, module), *call)) for call in calls_in(function))
    return tuple((call, role) for call, role in roles if role is not None)


def role_of(callee: Any, path: Path, usage: Usage | None) -> Role | None:
    if callee is nn.functional.layer_norm:
        return attempt("layer_norm", partial(recognized, find_layer_norm, callee))
    if usage is None or usage.variables() == 0:
        return None
    function = unwrapped_from_hub(callee)
    # Of torch's own functions, which may do anything, only the known are run.
    is_written_out = isinstance(function, FunctionType) and not origin(function).startswith("torch")
    if usage.variables() > 1:
        role = attempt("rope", partial(recognized, find_rotations, callee, usage)) if is_written_out else None
        return role if role and (role.known or re.search("rotary|rope", str(path[-1]))) else None

    is_leaf = isinstance(function, nn.Module) and not function._modules
    if is_written_out or is_leaf or callee in (nn.functional.gelu, nn.functional.silu):
        role = attempt("activation", partial(recognized, find_activation, callee, usage))
        if role.known or is_activation(callee):
            return role
    return norm_role(callee, str(path[-1])) if isinstance(function, nn.Module) and len(usage.arguments) == 1 else None


def norm_role(module: nn.Module, name: str) -> Role | None:
    if module._modules:
        op = next(filter(None, map(resemblance, module.modules())), None) if "norm" in name.lower() else None
        return Role(op, None, f"it is a {type(module).__name__}") if op else None
    role = attempt(resemblance(module) or "", partial(known_norm, module, 1))
    return role._replace(op=role.known.form.op) if role.known else role if role.op else None


def attempt(op: str, recognize: Function) -> Role:
    try:
        return Role(op, recognize())
    except Unrecognized as error:
        return Role(op, None, str(error))


def is_activation(callee: object) -> bool:
    """By its class's name or home, which say what is worth a probe and a line of the report, and prove nothing."""
    classes = type(callee).__mro__ if isinstance(callee, nn.Module) and not callee._modules else ()
    return any(
        re.search(r"\.activations?\.|(gelu|silu)$", f"{cls.__module__}.{cls.__name__}".lower()) for cls in classes
    )


def find_layer_norm(_: Reading, function: Function) -> None:
    probe = Probe(lambda x, *weights: function(x, (24,), *weights), [(2, 4, 24)], [(24,), (24,)])
    if not probe.agrees(lambda x, *weights: layer_norm(x, (24,), *weights)):
        raise Unrecognized(SOMETHING_ELSE)
