"""What some code depends on, read from its source.

A probe takes one path through the code and sees no side effect. So a fused op stands in only for code that has no side
effect, and that branches on nothing but its module's settings, dtypes and which arguments are None.
"""

import ast
import sys
from dataclasses import dataclass
from functools import partial
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .decorators import unwrapped_from_hub
from .guards import Function, bypass_obstacle, origin
from .source import at, definition, path_of

OP_MODULES = ("math", "torch", "torch.nn", "torch.nn.functional")
BUILTINS = ("float", "int", "len", "tuple")
CONSTANTS = (type(None), bool, int, float, str, torch.dtype)
CALLING = ("__call__", "forward")
STRAIGHT = (ast.Assign, ast.AnnAssign, ast.AugAssign, ast.Return, ast.Pass)
NESTED = (ast.Lambda, ast.comprehension, ast.Yield, ast.YieldFrom, ast.Await)


class Unrecognized(Exception):
    """Says why, in a phrase for the report."""


@dataclass(frozen=True)
class Reading:
    """Equal readings compute the same, so one probe serves every layer."""

    subject: object
    """The function, or the module's class."""
    bindings: tuple[tuple[Any, str, object], ...]
    """Globals and their attributes, by owner and name."""
    entries: tuple[tuple[ModuleType, str, object, object], ...]
    """Items of global dictionaries, by owner, name and key."""
    methods: tuple[tuple[str, object], ...]
    settings: tuple[tuple[str, object], ...]
    parameters: tuple[str, ...]
    parts: tuple[tuple[str, "Reading"], ...]
    """Submodules without weights, such as an activation, whose code is part of this."""
    projections: tuple[str, ...]
    """The other submodules, which a fusion still calls."""

    def change(self, callee: Any) -> str | None:
        """How `callee` now differs from what was read. It is asked on every call."""
        for owner, name, value in self.bindings:
            if getattr(owner, name, None) is not value:
                return f"{owner.__name__}.{name} was replaced"
        for owner, name, key, value in self.entries:
            if getattr(owner, name).get(key) is not value:
                return f"an entry of {name} was replaced"
        cls = type(callee)
        for name, value in self.methods:
            if getattr(cls, name, None) is not value or (name not in CALLING and name in callee.__dict__):
                return f"{cls.__name__}.{name} was replaced"
        for name, value in self.settings:
            found = comparable(getattr(callee, name, None))
            if found is not value and (type(found) is not type(value) or found != value):
                return f"its {name} has changed"
        for name, part in self.parts:
            if reason := part.obstacle(getattr(callee, name, None)):
                return f"{name}: {reason}"
        return None

    def obstacle(self, callee: Any) -> str | None:
        """Why a fused op may not stand in for a call of `callee` now."""
        if not self.methods:
            return self.change(callee) if callee is self.subject else "it was replaced"
        return self.change(callee) or bypass_obstacle(callee)

    def specimen(self, module: Any, **attributes: object) -> Any:
        """A bare twin of `module` for a probe, with no hook, weight or projection but those given."""
        if not self.methods:
            return module
        twin = object.__new__(type(module))
        nn.Module.__init__(twin)
        vars(twin).update({name: getattr(module, name, None) for name, _ in self.settings})
        # Its forward alone, so that no global hook sees the probe.
        vars(twin).update(
            {name: part.specimen(getattr(module, name)).forward for name, part in self.parts}, **attributes
        )
        return twin


def comparable(value: object) -> object:
    return (value.func, value.args, tuple(value.keywords.items())) if isinstance(value, partial) else value


def read(callee: Any, method: str = "forward") -> Reading:
    """Of a function, or of a module's method. Raises `Unrecognized` if a probe could not speak for it."""
    is_module = isinstance(callee, nn.Module) and unwrapped_from_hub(callee) is callee
    reader = Reader(callee if is_module else None)
    if is_module:
        if not origin(type(callee).__call__).startswith(("torch.", "transformers.")):
            raise Unrecognized(f"{type(callee).__name__}.__call__ was replaced")
        reader.methods["__call__"] = type(callee).__call__
        reader.attribute_of_class(method)
    else:
        reader.value("it", callee)
    return Reading(
        type(callee) if is_module else callee,
        tuple((*place, value) for place, value in reader.bindings.items()),
        tuple(reader.entries),
        tuple(reader.methods.items()),
        tuple(reader.settings.items()),
        tuple(reader.parameters),
        tuple(reader.parts.items()),
        tuple(reader.projections),
    )


def is_op(function: object) -> bool:
    return isinstance(function, BuiltinFunctionType) or origin(function) == "torch.nn.functional"


class Reader:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.bindings: dict[tuple[Any, str], object] = {}
        self.entries: list[tuple[ModuleType, str, object, object]] = []
        self.methods: dict[str, object] = {}
        self.settings: dict[str, object] = {}
        self.parameters: dict[str, None] = {}
        self.parts: dict[str, Reading] = {}
        self.projections: dict[str, None] = {}
        self.seen: set[Function] = set()

    def value(self, name: str, value: Any) -> None:
        value = unwrapped_from_hub(value)
        if isinstance(value, tuple | partial):
            for each in value if isinstance(value, tuple) else (value.func, *value.args, *value.keywords.values()):
                self.value(name, each)
        elif isinstance(value, FunctionType) and not is_op(value):
            self.function(name, value, is_method=False)
        elif not (isinstance(value, CONSTANTS) or is_op(value)):
            raise Unrecognized(f"it depends on {name}, a {type(value).__name__}")

    def function(self, name: str, function: Function, is_method: bool) -> None:
        if function in self.seen:
            return
        self.seen.add(function)
        tree, home = definition(function.__code__), sys.modules.get(origin(function))
        if tree is None or function.__closure__ or home is None or vars(home) is not function.__globals__:
            raise Unrecognized(f"{name} is a wrapper, or has no source to read")
        scope = Scope(self, home, function.__code__.co_varnames, is_method)
        for statement in tree.body:
            scope.visit(statement)

    def attribute(self, name: str) -> None:
        module = self.module
        if name == "training":
            raise Unrecognized("it depends on the training mode")
        if name not in vars(module) and isinstance(getattr(type(module), name, None), FunctionType):
            return self.attribute_of_class(name)
        if isinstance(getattr(type(module), name, None), property):
            raise Unrecognized(f"it reads the property {name}")
        value = getattr(module, name, None)
        if isinstance(value, Tensor):
            self.parameters[name] = None
        elif not isinstance(value, nn.Module):
            self.value(name, value)
            self.settings[name] = comparable(value)
        elif value._modules or value._parameters or value._buffers:
            self.projections[name] = None
        elif name not in self.parts:
            try:
                self.parts[name] = read(value)
            except Unrecognized as error:
                raise Unrecognized(f"{name}: {error}") from None

    def attribute_of_class(self, name: str) -> None:
        cls = type(self.module)
        method = self.methods[name] = getattr(cls, name, None)
        if not isinstance(method, FunctionType):
            raise Unrecognized(f"{cls.__name__}.{name} was replaced")
        is_static = any(isinstance(vars(each).get(name), staticmethod) for each in cls.__mro__)
        self.function(f"{cls.__name__}.{name}", method, is_method=not is_static)


class Scope(ast.NodeVisitor):
    """The body of one function."""

    def __init__(self, reader: Reader, home: ModuleType, local_names: tuple[str, ...], is_method: bool) -> None:
        self.reader, self.home, self.local_names = reader, home, local_names
        self.this = local_names[0] if is_method else None

    def visit(self, node: ast.AST) -> None:
        match node:
            case ast.Expr(ast.Constant()):
                return
            # A check of the input may branch on anything.
            case ast.Assert(test) | ast.If(test, [ast.Raise()], []):
                for each in filter(None, map(path_of, ast.walk(test))):
                    if each[0] == self.this and len(each) == 2:
                        self.reader.attribute(str(each[1]))
                return
            case ast.If(test) | ast.IfExp(test) | (ast.BoolOp() | ast.Compare() as test):
                if not self.is_settled(test):
                    raise Unrecognized(f"it branches on `{ast.unparse(test)}`")
            case ast.Slice() if not all(map(self.is_relative, ast.walk(node))):
                raise Unrecognized(f"it cuts its input at `{ast.unparse(node)}`, which a probe may not reach")
            case ast.Attribute(ctx=ast.Store()) | ast.Subscript(ctx=ast.Store()):
                raise Unrecognized(f"it writes to `{ast.unparse(node)}`")
            case ast.Subscript(ast.Name(name), ast.Attribute(ast.Name(self.this), key)) if name not in self.local_names:
                return self.entry(name, key)
            case ast.Name() | ast.Attribute() if (path := path_of(node)) is not None:
                return self.reference(*map(str, path))
            case _ if isinstance(node, NESTED) or (isinstance(node, ast.stmt) and not isinstance(node, STRAIGHT)):
                raise Unrecognized(f"it runs `{ast.unparse(node).splitlines()[0].strip()}`")
        self.generic_visit(node)

    def is_settled(self, test: ast.expr) -> bool:
        match test:
            case (
                ast.Constant()
                | ast.Attribute(attr="dtype")
                | ast.Compare(_, [ast.Is() | ast.IsNot()], [ast.Constant()])
            ):
                return True
            case ast.Attribute(ast.Name(name)):
                return name == self.this or name not in self.local_names
            case ast.BoolOp() | ast.UnaryOp() | ast.Compare() | ast.Tuple() | ast.List():
                return all(self.is_settled(each) for each in ast.iter_child_nodes(test) if isinstance(each, ast.expr))
        return False

    def is_relative(self, bound: ast.AST) -> bool:
        """Whether a part of a slice says no more than where in a tensor, as `x.shape[-1] // 2` does."""
        if isinstance(bound, ast.Name):
            return bound.id in self.local_names and bound.id != self.this
        return not isinstance(bound, ast.Constant) or bound.value in (None, 0, 1, 2)

    def reference(self, name: str, *steps: str) -> None:
        if name == self.this:
            if not steps:
                raise Unrecognized("it hands its module to other code")
            return self.reader.attribute(steps[0])
        if name in self.local_names or (name in BUILTINS and name not in vars(self.home)):
            return
        if name not in vars(self.home):
            raise Unrecognized(f"it calls {name}")
        value: Any = self.home
        for step in (name, *steps):
            owner, value = value, getattr(value, step, None)
            self.reader.bindings[owner, step] = value
            if not (isinstance(value, ModuleType) and value.__name__ in OP_MODULES):
                break
        if owner is not self.home and isinstance(value, FunctionType) and not is_op(value):
            raise Unrecognized(f"{owner.__name__}.{step} is not an op of torch's own")
        self.reader.value(step, value)

    def entry(self, name: str, setting: str) -> None:
        """As in `ACT2FN[self.activation]`."""
        self.reader.attribute(setting)
        table, key = vars(self.home).get(name), at(self.reader.module, (setting,))
        if not isinstance(table, dict) or key not in table:
            raise Unrecognized(f"it depends on {name}")
        part = read(table[key])
        self.reader.entries.append((self.home, name, key, table.get(key)))
        self.reader.bindings |= {(owner, each): value for owner, each, value in part.bindings}
        self.reader.bindings |= {(part.subject, each): value for each, value in part.methods}
