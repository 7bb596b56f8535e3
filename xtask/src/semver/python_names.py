"""Print a package's public names and signatures as the JSON of an `Interface`, without importing it.

Usage: python python_names.py FOLDER PACKAGE

A module's public names are those of its `__all__`.
"""

import ast
import json
import sys
from collections.abc import Iterator
from functools import cache
from importlib.util import resolve_name
from pathlib import Path

FOLDER = Path(sys.argv[1])
OFFERS: dict[str, str] = {}
DEMANDS: list[tuple[str, str]] = []


@cache
def statements(module: str) -> list[ast.stmt] | None:
    """None for a module outside the package."""
    stem = FOLDER.joinpath(*module.split("."))
    for path in (stem / "__init__.py", stem.with_suffix(".py"), stem.with_suffix(".pyi")):
        if path.is_file():
            return ast.parse(path.read_bytes(), path).body
    return None


def names_bound(node: ast.AST) -> list[str]:
    match node:
        case ast.FunctionDef(name=name) | ast.ClassDef(name=name):
            return [name]
        case ast.AnnAssign(target=target):
            return [ast.unparse(target)]
        case ast.Assign(targets=targets):
            parts = (part for t in targets for part in (t.elts if isinstance(t, ast.Tuple) else [t]))
            return [ast.unparse(part) for part in parts]
    return []


def imported_module(module: str, node: ast.ImportFrom) -> str:
    is_package = FOLDER.joinpath(*module.split("."), "__init__.py").is_file()
    return resolve_name("." * node.level + (node.module or ""), module if is_package else module.rpartition(".")[0])


def definition(module: str, name: str) -> tuple[str, ast.stmt] | None:
    """The module and statement that define a name, through any imports within the package."""
    for node in reversed(statements(module) or []):
        if name in names_bound(node):
            return module, node
        if isinstance(node, ast.ImportFrom) and (origin := imported_module(module, node)) != module:
            for alias in node.names:
                if (alias.asname or alias.name) == name:
                    return definition(origin, alias.name)
    return None


def describe_module(module: str) -> None:
    OFFERS[module] = "module"
    match definition(module, "__all__"):
        case (_, ast.Assign(value=listed)):
            names = ast.literal_eval(listed)
        case _:
            sys.exit(f"{module} is public, but has no `__all__`")
    for name in names:
        if found := definition(module, name):
            describe(f"{module}.{name}", *found)
        elif statements(f"{module}.{name}") is not None:
            describe_module(f"{module}.{name}")
        else:
            sys.exit(f"{module} lists {name} in `__all__`, but the package does not define it")


def describe(path: str, module: str, node: ast.AST) -> None:
    match node:
        case ast.ClassDef():
            describe_class(path, module, node)
        case ast.FunctionDef() if not any("property" in ast.unparse(d) for d in node.decorator_list):
            describe_function(path, node.args)
        case _:
            OFFERS[path] = "value"


def lineage(path: str, module: str, node: ast.ClassDef) -> Iterator[ast.ClassDef]:
    """The class after its bases within the package. Users may rely on the other bases."""
    for base in map(ast.unparse, reversed(node.bases)):
        match definition(module, base):
            case (home, ast.ClassDef() as parent):
                yield from lineage(path, home, parent)
            case _:
                OFFERS[f"{path} as a {base.rsplit('.', 1)[-1]}"] = ""
    yield node


def describe_class(path: str, module: str, node: ast.ClassDef) -> None:
    OFFERS[path] = "class"
    members: dict[str, ast.AST] = {}
    for ancestor in lineage(path, module, node):
        for inner in ast.walk(ancestor):
            attributes = (name.removeprefix("self.") for name in names_bound(inner) if name.startswith("self."))
            members |= {name: inner for name in attributes if name.isidentifier()}
        members |= {name: inner for inner in ancestor.body for name in names_bound(inner)}
    for name, member in members.items():
        if not name.startswith("_") or name.endswith("__"):
            describe(f"{path}.{name}", module, member)


def describe_function(path: str, args: ast.arguments) -> None:
    OFFERS[path] = "function"
    positional = args.posonlyargs + args.args
    for position, arg in enumerate(positional):
        OFFERS[f"{path} argument {position}"] = arg.arg
    for arg in args.args + args.kwonlyargs:
        OFFERS[f"{path} keyword {arg.arg}"] = ""
    for stars, rest in (("*args", args.vararg), ("**kwargs", args.kwarg)):
        if rest:
            OFFERS[f"{path} {stars}"] = ""
    defaults = [*[None] * (len(positional) - len(args.defaults)), *args.defaults, *args.kw_defaults]
    for arg, default in zip(positional + args.kwonlyargs, defaults, strict=True):
        if default is None:
            DEMANDS.append((path, f"`{arg.arg}`"))
        else:
            OFFERS[f"{path} keyword {arg.arg} by default"] = ast.unparse(default)


describe_module(sys.argv[2])
print(json.dumps({"offers": OFFERS, "demands": DEMANDS}))
