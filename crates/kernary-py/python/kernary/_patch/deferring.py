"""Prepares a block's code to pass `Deferred` results around, and to let none of them out.

h = self.norm(h)                      h = stretch.call(self.norm, h)
q = self.q_proj(h).view(shape)        q = stretch.call(self.q_proj, h).view(stretch.tensors(shape))
y = interface(self, q, k, v, mask)    y = attend(stretch, interface, self, q, k, v, mask)
y = function(y)                       y = function(stretch.tensors(y))
return residual + y                   return stretch.add(residual, y)

A name, a tuple, a result and an argument of another module may hold one. Everywhere else it becomes a tensor first.
"""

import ast
import inspect
from collections.abc import Mapping
from functools import wraps
from types import MethodType
from typing import Any, NamedTuple

from .attention import attend
from .guards import Function
from .sites import LayerNormSite, Site, add_branch
from .source import compiled, path_of
from .stretch import Deferred, Stretch

STRETCH, ATTEND = "_kernary_stretch", "_kernary_attend"
# A mode may change within these, or code may run after the call has ended.
UNSUITED = (
    *(ast.With, ast.Try, ast.For, ast.While, ast.Match, ast.Global, ast.Nonlocal, ast.NamedExpr, ast.Delete),
    *(ast.Lambda, ast.FunctionDef, ast.ClassDef, ast.GeneratorExp, ast.Yield, ast.YieldFrom, ast.Await),
)
READS_ITS_FRAME = {"super", "locals", "vars", "eval", "exec"}
FACTS = ("shape", "dtype", "device")
METHODS = ("view", "reshape", "transpose", "contiguous", "size")
OPERATORS = {ast.Add: "add", ast.Mult: "multiply"}


class Method(NamedTuple):
    """Another method of the block's class, and the code that stands for it."""

    name: str
    stock: Function
    code: Function

    def of(self, module: Any) -> Any:
        found = getattr(module, self.name)
        return MethodType(self.code, module) if getattr(found, "__func__", None) is self.stock else found


def is_suited(tree: ast.FunctionDef) -> bool:
    nodes = [node for statement in tree.body for node in ast.walk(statement)]
    names = {node.id for node in nodes if isinstance(node, ast.Name)}
    return (
        len(tree.args.args) > 1
        and not any(isinstance(node, UNSUITED) for node in nodes)
        and not names & READS_ITS_FRAME
        # A write through `.data` leaves no trace, and `set_grad_enabled` and its kin change a mode.
        and not any(
            isinstance(node, ast.Attribute) and (node.attr == "data" or node.attr[:4] == "set_") for node in nodes
        )
    )


def writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword("out" | "inplace"):
            return True
    return isinstance(node, ast.Attribute) and node.attr.endswith("_")


class Deferrer(ast.NodeTransformer):
    """`visit` gives an expression that holds no `Deferred`, and `lazy` one that may."""

    def __init__(
        self, tree: ast.FunctionDef, names: dict[str, object], methods: tuple[Method, ...], may_attend: bool
    ) -> None:
        self.may_attend = may_attend
        self.names, self.methods, self.this = names, {each.name: each for each in methods}, tree.args.args[0].arg
        nodes = list(ast.walk(tree))
        self.variables = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
        self.variables |= {each.arg for each in (*tree.args.args[1:], *tree.args.kwonlyargs)}
        # A deferred slice shares no memory with its whole.
        self.defers_slices = not any(map(writes_in_place, nodes))

    def stretch(self, method: str, at: ast.AST, *args: ast.expr, keywords: Any = ()) -> ast.expr:
        function = ast.Attribute(ast.Name(STRETCH, ast.Load()), method, ast.Load())
        return ast.copy_location(ast.Call(function, list(args), list(keywords)), at)

    def visit(self, node: ast.AST) -> Any:
        match node:
            case ast.Assign(targets) if all(map(is_names, targets)):
                node.value = self.lazy(node.value)
            case ast.AnnAssign(ast.Name(), value=ast.expr() as value) | ast.Return(ast.expr() as value):
                node.value = self.lazy(value)
            case ast.AugAssign(ast.Name(name)):
                settled = ast.Assign([ast.Name(name, ast.Store())], self.visit(ast.Name(name, ast.Load())))
                return [ast.copy_location(settled, node), self.generic_visit(node)]
            case ast.Compare(left, [ast.Is() | ast.IsNot()], [ast.Constant()]):
                node.left = self.lazy(left)
            case ast.Attribute(owner, name, ast.Load()) if name in FACTS:
                node.value = self.lazy(owner)
            case ast.Attribute(ast.Name(self.this), name, ast.Load()) if name in self.methods:
                self.names[key := f"_kernary_{name}"] = self.methods[name].of
                return ast.copy_location(ast.Call(ast.Name(key, ast.Load()), [node.value], []), node)
            case ast.expr() if not isinstance(node, ast.Tuple | ast.IfExp) and (held := self.deferred(node)):
                return self.stretch("tensors", node, held)
            case _:
                return self.generic_visit(node)
        return node

    def lazy(self, node: ast.expr) -> ast.expr:
        held: ast.expr = self.deferred(node) or self.visit(node)
        return held

    def deferred(self, node: ast.expr) -> ast.expr | None:
        """None if it cannot hold a `Deferred`, and then it is unchanged."""
        match node:
            case ast.Name(name, ast.Load()) if name in self.variables:
                return node
            case ast.Tuple(items, ast.Load()):
                return ast.copy_location(ast.Tuple([self.lazy(each) for each in items], ast.Load()), node)
            case ast.IfExp(test, yes, no):
                return ast.copy_location(ast.IfExp(self.visit(test), self.lazy(yes), self.lazy(no)), node)
            case ast.BinOp(left, operator, right) if type(operator) in OPERATORS:
                return self.stretch(OPERATORS[type(operator)], node, self.lazy(left), self.lazy(right))
            case ast.Subscript(whole, index, ast.Load()) if self.defers_slices or isinstance(index, ast.Constant):
                if (held := self.deferred(whole)) is not None:
                    return ast.copy_location(ast.Subscript(held, self.visit(index), ast.Load()), node)
            case ast.Call():
                return self.call(node)
        return None

    def call(self, node: ast.Call) -> ast.expr | None:
        match node:
            case ast.Call(ast.Name(name), [ast.Name(self.this) as this, _, _, _, *_]) if (
                self.may_attend and name in self.variables
            ):
                self.names[ATTEND] = attend
                args = [ast.Name(STRETCH, ast.Load()), self.visit(node.func), this, *map(self.lazy, node.args[1:])]
                keywords = [self.visit(each) for each in node.keywords]
                return ast.copy_location(ast.Call(ast.Name(ATTEND, ast.Load()), args, keywords), node)
        path = path_of(node.func) or ("",)
        named = self.names.get(str(path[0]))
        is_site = isinstance(named, Site) and not isinstance(named, LayerNormSite)
        is_child = path[0] == self.this and len(path) > 1 and path[1] not in self.methods
        if not (is_site or is_child or named is add_branch):
            match node.func:
                case ast.Attribute(owner, name) if name in METHODS and (held := self.deferred(owner)):
                    function, args = ast.Attribute(held, name, ast.Load()), [self.visit(each) for each in node.args]
                    return ast.copy_location(
                        ast.Call(function, args, [self.visit(each) for each in node.keywords]), node
                    )
            return None
        args = [self.lazy(each) for each in node.args]
        keywords = [
            ast.keyword(each.arg, (self.lazy if each.arg else self.visit)(each.value)) for each in node.keywords
        ]
        if is_child:
            return self.stretch("call", node, node.func, *args, keywords=keywords)
        if not is_site:
            return self.stretch("add_branch", node, *args, node.func)
        function = ast.Attribute(ast.Name(str(path[0]), ast.Load()), f"defer_{path[1]}", ast.Load())
        return ast.copy_location(ast.Call(function, [ast.Name(STRETCH, ast.Load()), *args], keywords), node)


def is_names(target: ast.expr) -> bool:
    return isinstance(target, ast.Name) or (isinstance(target, ast.Tuple) and all(map(is_names, target.elts)))


class Deferring:
    """The code of `stock`, whose tree with sites is `tree`, and whose finer path is `finer`."""

    def __init__(
        self,
        tree: ast.FunctionDef,
        stock: Function,
        finer: Function,
        names: Mapping[str, object],
        methods: tuple[Method, ...],
        may_attend: bool,
    ) -> None:
        deferrer = Deferrer(tree, dict(names), methods, may_attend)
        self.positional = len(tree.args.args) - 1
        self.named = {each.arg for each in (*tree.args.args, *tree.args.kwonlyargs)}
        first = tree.args.args[1].arg
        holder = ast.Module(tree.body, [])
        tree.body = deferrer.generic_visit(holder).body  # type: ignore[attr-defined]
        tree.args.posonlyargs.insert(0, ast.arg(STRETCH))
        self.attends = ATTEND in deferrer.names
        self.body = body = compiled(tree, stock, deferrer.names)

        def entry(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            stretch = Stretch.begin(args[0] if args else kwargs.get(first))
            return (
                finer(module, *args, **kwargs)
                if stretch is None
                else stretch.end(body(stretch, module, *args, **kwargs))
            )

        # torch.compile limits the recompilations of a code object, and some callers count a method's parameters.
        entry.__code__ = entry.__code__.replace()
        vars(entry)["__signature__"] = inspect.signature(stock)
        self.entry = wraps(stock, updated=(), assigned=("__name__", "__qualname__"))(entry)
        del self.entry.__wrapped__

    def within(self, stretch: Stretch, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """As a part of the caller's stretch. What lands in `*args` or `**kwargs` must be a tensor."""
        if len(args) > self.positional:
            args = stretch.tensors(args)
        for name in kwargs.keys() - self.named:
            if type(kwargs[name]) in (Deferred, tuple):
                kwargs[name] = stretch.tensors(kwargs[name])
        return self.body(stretch, module, *args, **kwargs)
