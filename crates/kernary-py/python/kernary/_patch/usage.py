"""How one place in a forward passes its arguments."""

import ast
from dataclasses import dataclass
from typing import Any, Self

from .guards import Function


@dataclass(frozen=True)
class Usage:
    """The literals stay here, and a fused op takes the other arguments by position."""

    arguments: tuple[tuple[str | None, tuple[object, ...]], ...]
    """For each, its keyword if it has one, and its value in a tuple that is empty unless it is a literal."""

    @classmethod
    def of(cls, call: ast.Call) -> Self | None:
        if any(isinstance(each, ast.Starred) for each in call.args) or any(each.arg is None for each in call.keywords):
            return None
        named = [*((None, each) for each in call.args), *((each.arg, each.value) for each in call.keywords)]
        return cls(tuple((name, (each.value,) if isinstance(each, ast.Constant) else ()) for name, each in named))

    @classmethod
    def of_one(cls) -> Self:
        return cls(((None, ()),))

    def variables(self) -> int:
        return sum(not literal for _, literal in self.arguments)

    def call(self, callee: Function, *variables: Any) -> Any:
        rest, args, kwargs = list(variables), [], {}
        for name, literal in self.arguments:
            value = literal[0] if literal else rest.pop(0)
            if name is None:
                args.append(value)
            else:
                kwargs[name] = value
        return callee(*args, **kwargs)


def variables_of(call: ast.Call) -> list[ast.expr]:
    return [
        each for each in (*call.args, *(each.value for each in call.keywords)) if not isinstance(each, ast.Constant)
    ]
