"""A function as a syntax tree, and a changed tree as a function."""

import __future__

import ast
import linecache
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from types import CellType, CodeType, FunctionType
from typing import Any

from .guards import Function

Path = tuple[str | int, ...]
"""A name, then attributes and indices, as in `self.norms[0]`."""


@cache
def definition(code: CodeType) -> ast.FunctionDef | None:
    """Its syntax, unless the source is missing or no longer compiles to this code. Callers share it."""
    try:
        definitions, codes = parsed("".join(linecache.getlines(code.co_filename)))
    except SyntaxError:
        return None
    return definitions.get(code.co_firstlineno) if code in codes else None


@lru_cache(maxsize=8)
def parsed(text: str) -> tuple[dict[int, ast.FunctionDef], list[CodeType]]:
    tree = ast.parse(text)
    functions = (each for block in blocks(tree) for each in block if isinstance(each, ast.FunctionDef))
    by_line = {min([each.lineno, *(one.lineno for one in each.decorator_list)]): each for each in functions}
    return by_line, list(nested(compile(tree, "", "exec", dont_inherit=True)))


def blocks(node: ast.AST) -> Iterator[list[ast.stmt]]:
    """Every list of statements within `node`."""
    for name in ("body", "orelse", "finalbody"):
        if block := getattr(node, name, None):
            yield block
            for statement in block:
                yield from blocks(statement)


def nested(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from nested(constant)


def compiled(tree: ast.FunctionDef, like: Function, names: Mapping[str, object]) -> Function:
    """`tree` with the globals, closure, defaults and line numbers of `like`, and `names` as further free variables."""
    old = like.__code__
    cells = dict(zip(old.co_freevars, like.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in names.items()}
    # Private names are mangled with the name of the class.
    owner = next(filter(str.isidentifier, old.co_qualname.split(".")[-2:-1]), "_")
    outer: Any = ast.parse(f"def outer({', '.join(cells)}):\n class {owner}: pass")
    outer.body[0].body[0].body = [tree]
    flags = old.co_flags & __future__.annotations.compiler_flag
    module = compile(ast.fix_missing_locations(outer), old.co_filename, "exec", flags, dont_inherit=True)
    code = next(each for each in nested(module) if each.co_name == tree.name).replace(co_qualname=old.co_qualname)
    function = FunctionType(
        code, like.__globals__, None, like.__defaults__, tuple(map(cells.__getitem__, code.co_freevars))
    )
    function.__kwdefaults__ = like.__kwdefaults__
    return function


def path_of(node: ast.AST) -> Path | None:
    match node:
        case ast.Name(name):
            return (name,)
        case ast.Attribute(owner, str(step)) | ast.Subscript(owner, ast.Constant(int(step))):
            start = path_of(owner)
            return start and (*start, step)
    return None


def at(value: Any, steps: Path) -> Any:
    """What `steps` lead to from `value`, or None."""
    try:
        for step in steps:
            value = getattr(value, step) if isinstance(step, str) else value[step]
    except (AttributeError, LookupError, TypeError):
        return None
    return value
