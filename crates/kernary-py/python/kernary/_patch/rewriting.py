"""Compiles a forward anew, with sites in the place of the calls that can be fused. All its other code stays.

h = residual + h * self.scale         normed, h = site.call(self.norm, residual, h, self.scale)
h = self.norm(h)                      h = normed
y = self.act(gate) * up               y = site.multiply(gate=site.hold(self.act, gate), up=up)
q, k = rotate(q, k, cos, sin)         q, k = site.call(rotate, q, k, cos, sin)
"""

import ast
import copy
import inspect
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import nn
from transformers import PreTrainedModel

from kernary._peft import is_of_peft

from .callees import Call, Role, call_of, callee_at, roles_in
from .decorators import redecorated, undecorated
from .deferring import Deferring, Method, is_suited
from .forward import FusedForward
from .guards import Function, is_own_forward, origin
from .mask_calls import MASKS, pass_masks_by
from .report import SWITCHED_OFF, Outcomes
from .sites import ActivationSite, LayerNormSite, ResidualSite, RopeSite, add_branch
from .source import Path, blocks, compiled, definition, path_of
from .stretch import Stretch
from .usage import variables_of

NORMS = ("rms_norm", "layer_norm")
SIMPLE = (ast.Assign, ast.Return)
OUT_OF_ORDER = (ast.For, ast.While, ast.Lambda, ast.FunctionDef)


class Place(NamedTuple):
    """A call that was considered for the fusion `op`."""

    op: str
    path: Path
    role: Role


class Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.FunctionDef, roles: dict[Call, Role], disabled: frozenset[str]) -> None:
        self.tree, self.roles, self.disabled = tree, roles, disabled
        self.places: list[Place] = []
        self.noted: set[ast.AST] = set()
        self.names: dict[str, object] = {}
        self.scales: set[Path | None] = set()
        for block in list(blocks(tree)):
            for index in range(len(block)):
                self.join_add_and_norm(block[index:])
                self.join_gate(block[index:])
        tree.body = [self.visit(statement) for statement in tree.body]

    def role(self, node: ast.AST | None, *ops: str) -> Role | None:
        call = None if node is None else call_of(node)
        role = None if call is None else self.roles.get(call)
        return role if role is not None and role.op in ops else None

    def is_function_of_torch(self, call: ast.AST) -> bool:
        role = self.role(call, "layer_norm")
        return role is not None and role.known is not None and role.known.form is None

    def site(self, kind: type, op: str, call: Any) -> ast.expr | None:
        """Notes the place, and names a site for it unless it is left."""
        path, usage = call_of(call) or ((), None)
        role = self.roles[path, usage]
        if role.known is not None or call not in self.noted:
            self.places.append(Place(op, path, role))
        self.noted.add(call)
        return None if role.known is None or op in self.disabled else self.named(kind(role.known, usage))

    def named(self, value: object) -> ast.Name:
        name = f"_kernary_{len(self.names)}"
        self.names[name] = value
        return ast.Name(name, ast.Load())

    def scaled(self, node: ast.expr) -> list[ast.expr]:
        """A branch, and its factor if that is an attribute."""
        match node:
            case ast.BinOp(branch, ast.Mult(), ast.Attribute() as scale) if path_of(scale):
                return [branch, scale]
        return [node]

    def residual(self, call: Any, total: ast.BinOp) -> ast.expr | None:
        role = self.role(call, *NORMS)
        if role is None or len(variables_of(call)) != 1 or self.is_function_of_torch(call):
            return None
        if (site := self.site(ResidualSite, f"add_{role.op}", call)) is None:
            return None
        branch = self.scaled(total.right)
        self.scales.update(map(path_of, branch[1:]))
        return method(site, "call", call, call.func, total.left, *branch)

    def join_add_and_norm(self, block: list[ast.stmt]) -> None:
        """A sum that is given names, and then goes into a norm before anything else happens."""
        match block:
            case [ast.Assign([ast.Name() as target], ast.BinOp(op=ast.Add()) as total) as add, *rest]:
                aliases = {target.id}
            case _:
                return
        for statement in rest:
            match statement:
                case ast.Assign([ast.Name(alias)], ast.Name(name)) if name in aliases:
                    aliases.add(alias)
                    continue
                case ast.Assign(value=value) | ast.Return(ast.expr() as value):
                    call = next(operations(value), None)
                    arguments = [path_of(each) for each in variables_of(call)] if isinstance(call, ast.Call) else []
                    is_of_total = any(arguments == [(each,)] for each in aliases)
                    if is_of_total and (fused := self.residual(call, total)):
                        normed = f"_kernary_normed_{len(self.names)}"
                        add.targets, add.value = (
                            [ast.Tuple([ast.Name(normed, ast.Store()), target], ast.Store())],
                            fused,
                        )
                        substitute(statement, call, ast.Name(normed, ast.Load()))
            return

    def join_gate(self, block: list[ast.stmt]) -> None:
        """An activation that is given a name, whose only use is a product."""
        match block:
            case [ast.Assign([ast.Name(name)], ast.Call() as call) as first, *rest] if self.role(call, "activation"):
                inputs = {each.id for each in variables_of(call) if isinstance(each, ast.Name)}
            case _:
                return
        for statement in rest:
            if not isinstance(statement, SIMPLE):
                return
            if mentions(statement, name):
                break
            if any(mentions(statement, each) for each in inputs):
                return
        else:
            return
        uses = mentions(statement, name, ast.Load)
        is_rebound = isinstance(statement, ast.Assign) and [path_of(each) for each in statement.targets] == [(name,)]
        others = [each for each in mentions(self.tree, name, ast.Load) if each not in uses]
        # In a loop or an inner function, an earlier line may run later.
        has_loop = any(isinstance(each, OUT_OF_ORDER) and each is not self.tree for each in ast.walk(self.tree))
        is_dead = is_rebound or not any(has_loop or each.lineno > (first.end_lineno or 0) for each in others)
        for node in ast.walk(statement):
            if is_dead and len(uses) == 1 and is_product(node, uses[0]) and (site := self.gate_site(call)):
                first.value = method(site, "hold", call, call.func, *variables_of(call))
                substitute(statement, node, multiplied(site, node, uses[0], uses[0]))
                return

    def gate_site(self, call: ast.expr) -> ast.expr | None:
        return self.site(ActivationSite, "gated_activation", call)

    def visit_BinOp(self, node: ast.BinOp) -> ast.AST:
        for call in (node.left, node.right):
            is_gate = isinstance(call, ast.Call) and self.role(call, "activation") and is_product(node, call)
            if is_gate and isinstance(call, ast.Call) and (site := self.gate_site(call)):
                held = method(site, "hold", call, call.func, *variables_of(call))
                return self.generic_visit(multiplied(site, node, call, held))
        branch = self.scaled(node.right)
        if isinstance(node.op, ast.Add) and len(branch) == 2 and path_of(branch[1]) in self.scales:
            return self.generic_visit(
                ast.copy_location(ast.Call(self.named(add_branch), [node.left, *branch], []), node)
            )
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        result: ast.expr = node
        match variables_of(node):
            case [ast.BinOp(op=ast.Add()) as total] if fused := self.residual(node, total):
                return self.generic_visit(ast.copy_location(ast.Subscript(fused, ast.Constant(0), ast.Load()), node))
        if role := self.role(node, "rope", "activation"):
            if site := self.site(RopeSite if role.op == "rope" else ActivationSite, role.op, node):
                result = method(site, "call", node, node.func, *variables_of(node))
        elif self.is_function_of_torch(node) and (site := self.site(LayerNormSite, "layer_norm", node)):
            result = method(site, "call", node, node.func, *node.args, keywords=node.keywords)
        return self.generic_visit(result)


def method(site: ast.expr, name: str, at: ast.AST, *args: ast.expr, keywords: Any = ()) -> ast.Call:
    return ast.copy_location(ast.Call(ast.Attribute(site, name, ast.Load()), list(args), list(keywords)), at)


def multiplied(site: ast.expr, node: Any, gate: ast.expr, held: ast.expr) -> ast.Call:
    """By keyword, so that the factors are evaluated in the order that they had."""
    keywords = [
        ast.keyword("gate", held) if each is gate else ast.keyword("up", each) for each in (node.left, node.right)
    ]
    return method(site, "multiply", node, keywords=keywords)


def is_product(node: ast.AST, factor: ast.expr) -> bool:
    """Of `factor` and something other than a number or an attribute, which would not have its shape."""
    if not (isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult) and factor in (node.left, node.right)):
        return False
    return not isinstance(node.right if factor is node.left else node.left, ast.Constant | ast.Attribute)


def operations(node: ast.AST) -> Iterator[ast.AST]:
    """All but loads, in the order in which Python evaluates them. What may skip its operands is not entered."""
    if isinstance(node, ast.Call | ast.keyword | ast.BinOp | ast.Tuple | ast.Attribute | ast.Subscript):
        for each in ast.iter_child_nodes(node):
            yield from operations(each)
    if isinstance(node, ast.expr) and not isinstance(node, ast.Constant) and path_of(node) is None:
        yield node


def mentions(node: ast.AST, name: str, context: type = ast.expr_context) -> list[ast.Name]:
    names = (each for each in ast.walk(node) if isinstance(each, ast.Name))
    return [each for each in names if each.id == name and isinstance(each.ctx, context)]


def substitute(statement: ast.stmt, old: object, new: ast.expr) -> None:
    class Substitution(ast.NodeTransformer):
        def visit(self, node: ast.AST) -> ast.AST:
            return new if node is old else self.generic_visit(node)

    Substitution().visit(statement)


class Rewritten(NamedTuple):
    finer: Function | None
    """The code with its sites, if it has any."""
    deferring: Deferring | None
    places: tuple[Place, ...]


@cache
def rewritten(
    body: Function, roles: tuple[tuple[Call, Role], ...], disabled: frozenset[str], methods: tuple[Method, ...] | None
) -> Rewritten:
    """One for all layers, so that they can share compiled code. Code that is no part of a block has no `methods`."""
    makes_masks = "block" not in disabled and not set(MASKS).isdisjoint(body.__code__.co_names)
    tree = copy.deepcopy(definition(body.__code__)) if roles or makes_masks or methods is not None else None
    if tree is None:
        return Rewritten(None, None, ())
    rewriter = Rewriter(tree, dict(roles), disabled)
    rewriter.names |= pass_masks_by(tree) if makes_masks else {}
    finer = compiled(tree, body, rewriter.names) if rewriter.names else None
    is_deferred = methods is not None and is_suited(tree)
    fused = rewriter.names, methods or (), "attention" not in disabled
    deferring = Deferring(tree, body, finer or body, *fused) if is_deferred else None
    return Rewritten(finer, deferring, tuple(rewriter.places))


def methods_of_block(module: nn.Module, body: Function, disabled: frozenset[str]) -> tuple[Method, ...] | None:
    """Those that its forward names and that call its layers, or None if it is no part of a block."""
    has_product = any(isinstance(each, nn.Linear) for each in module.modules())
    if "block" in disabled or isinstance(module, PreTrainedModel) or is_of_peft(module) or not has_product:
        return None
    if any(vars(each).get("inplace") for each in module.children()):
        return None
    found = []
    for name in body.__code__.co_names:
        stock = inspect.getattr_static(type(module), name, None)
        is_plain = inspect.isfunction(stock) and not hasattr(stock, "__wrapped__") and name != "forward"
        if is_plain and not module._modules.keys().isdisjoint(stock.__code__.co_names):
            deferring = rewritten(stock, roles_in(stock, module), disabled, ()).deferring
            found += [Method(name, stock, deferring.entry)] if deferring else []
    return tuple(found)


class RewrittenForward(FusedForward):
    def __init__(self, module: nn.Module, disabled: frozenset[str]) -> None:
        super().__init__(module, disabled)
        self.body = undecorated(self.stock)
        # Under another library's wrapper it cannot be replaced, but the report says what that costs.
        self.inner = inspect.unwrap(self.body)
        finer, self.deferring, self.places = Rewritten(None, None, ())
        if inspect.isfunction(self.inner):
            methods = methods_of_block(module, self.body, disabled) if self.inner is self.body else None
            finer, self.deferring, self.places = rewritten(self.inner, roles_in(self.inner, module), disabled, methods)
        self.code = (
            self.deferring.entry if self.deferring else finer if finer and self.inner is self.body else self.body
        )
        self.adopt(self.stock)

    def adopt(self, stock: Function) -> None:
        """`stock` is the class's forward, with its decorators."""
        self.stock, self.forward = stock, stock if self.code is self.body else shared(stock, self.code)

    def has_work(self) -> bool:
        return self.code is not self.body or super().has_work()

    def defer(self, stretch: Stretch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.deferring is None or self.stock is not self.body or not stretch.fuses(self):
            return NotImplemented
        return self.deferring.within(stretch, self.module, args, kwargs)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.current_forward()(self.module, *args, **kwargs)

    def current_forward(self) -> Function:
        stock: Function = type(self.module).forward
        # FSDP moves a block to a subclass, whose forward transformers may have decorated once more.
        if stock is not self.stock and not torch.compiler.is_compiling() and undecorated(stock) is self.body:
            self.adopt(stock)
        return self.forward if self.fuses() else stock

    def obstacle(self) -> str | None:
        for function in self.module.__dict__.get("_kernel_funcs", {}).values():
            if "forward" in function.__dict__ and not is_own_forward(function, function.forward):
                return "it uses a kernel from the Hub"
        return None

    def outcomes(self) -> Outcomes:
        found: Outcomes = {}
        for op, path, role in self.places:
            callee = callee_at(path, self.inner, self.module)
            reason = role.reason if role.known is None else role.known.reading.obstacle(callee)
            # One op of torch's, such as a ReLU, has nothing to fuse with.
            if op == "activation" and role.known is None and type(callee).__module__.startswith("torch."):
                continue
            reason = reason and f"{'.'.join(map(str, path[1:] or path))}: {reason}"
            if self.inner is not self.body:
                reason = f"the forward of {type(self.module).__name__} was wrapped by {origin(self.body)}"
            found[op] = SWITCHED_OFF if op in self.disabled else found.get(op) or self.obstacle() or reason
        return found


shared = cache(redecorated)
