"""What the things that a forward calls compute."""

import ast
import re
from functools import cache
from types import FunctionType
from typing import Any, NamedTuple

from torch import nn

from .activations import find_activation
from .decorators import unwrapped_from_hub
from .guards import Function, origin
from .norm import known_norm, resemblance
from .probes import SOMETHING_ELSE, Known, Probe, recognized
from .reading import Reading, Unrecognized, is_op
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
    reasons = {}
    for op, recognize in attempts(callee, usage):
        try:
            known = recognize()
            return Role(op or known.form.op, known)
        except Unrecognized as error:
            reasons[op] = str(error)
    if isinstance(callee, nn.Module) and (norm := next(filter(None, map(resemblance, callee.modules())), None)):
        is_wrapped = len(callee._modules) > 0 and re.search("norm", str(path[-1]), re.IGNORECASE)
        if not callee._modules or is_wrapped:
            return Role(norm, None, reasons.get(None, f"it is a {type(callee).__name__}"))
    elif is_activation(callee):
        return Role("activation", None, reasons.get("activation", "it has weights"))
    elif "rope" in reasons and re.search("rotary|rope", str(path[-1])):
        return Role("rope", None, reasons["rope"])
    return None


def attempts(callee: Any, usage: Usage | None) -> list[tuple[str | None, Function]]:
    """What to probe it for. Of torch's own functions, which may do anything, only the known are run."""
    if callee is nn.functional.layer_norm and is_op(callee):
        return [("layer_norm", lambda: recognized(find_layer_norm, callee))]
    if usage is None:
        return []
    function = unwrapped_from_hub(callee)
    is_written_out = isinstance(function, FunctionType) and not origin(function).startswith("torch")
    if usage.variables() > 1:
        return [("rope", lambda: recognized(find_rotations, callee, usage))] if is_written_out else []
    found: list[tuple[str | None, Function]] = []
    is_leaf = isinstance(function, nn.Module) and not function._modules
    if usage.variables() == 1:
        if is_written_out or (is_leaf and not callee._parameters) or callee in (nn.functional.gelu, nn.functional.silu):
            found.append(("activation", lambda: recognized(find_activation, callee, usage)))
        if is_leaf and len(usage.arguments) == 1:
            found.append((None, lambda: known_norm(callee, 1)))
    return found


def is_activation(callee: object) -> bool:
    """By where its class comes from. It only decides what the report says of one that is left."""
    return any(each.__module__.endswith((".activations", ".activation")) for each in type(callee).__mro__)


def find_layer_norm(_: Reading, function: Function) -> None:
    probe = Probe(lambda x, *weights: function(x, (24,), *weights), [(2, 4, 24)], [(24,), (24,)])
    if not probe.agrees(lambda x, *weights: layer_norm(x, (24,), *weights)):
        raise Unrecognized(SOMETHING_ELSE)
