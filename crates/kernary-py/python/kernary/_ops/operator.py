"""One definition of an op, reached two ways.

The registered operator serves whatever must see each op: the compiler, fake tensors, subclasses and dispatch modes.
Its dispatch costs several launches' worth of host time, so a call on plain tensors goes around it.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

import torch
from torch import Tensor
from torch.autograd import forward_ad

from kernary._backend import DEVICES

Result = TypeVar("Result")
Gradients = tuple[Tensor | None, ...]
Context = Any
"""Autograd's context. `options` holds the call's, and `is_direct` says that only kernary has seen the outputs."""

_PLAIN = frozenset({Tensor, torch.nn.Parameter, type(None)})


class Run(Protocol):
    """Launches the kernary op with this name. A slot that is `None` is left unset."""

    def __call__(self, op: str, /, **slots: object) -> None: ...


class Operator(Generic[Result]):
    """`torch.ops.kernary.<name>`. Tensors are positional, the first names the device, and options are keywords.

    `body(run, *tensors, **options)` allocates the outputs and calls `run`. Given a `run` that does nothing, it is the
    operator's fake as well.
    """

    def __init__(self, name: str, schema: str, body: Callable[..., Result]) -> None:
        def launch(*tensors: Tensor, **options: object) -> Result:
            return body(DEVICES[tensors[0].device].run, *tensors, **options)

        def refuse(*_: object) -> Gradients:
            raise NotImplementedError(f"kernary's {name} has no gradient, so its op cannot be differentiated twice")

        self._name, self._body = name, body
        self._definition = torch.library.custom_op(f"kernary::{name}", launch, mutates_args=(), schema=schema)
        self._definition.register_fake(partial(body, lambda *_, **__: None))
        self._registered: Callable[..., Result] = getattr(torch.ops.kernary, name).default
        self.differentiate(lambda *_: None, refuse)

    def differentiate(self, save: Callable[[Context, Any, Result], None], backward: Callable[..., Gradients]) -> None:
        """`save(ctx, tensors, result)` keeps what `backward(ctx, *gradients)` needs to give one for each tensor."""
        body = self._body

        def set_up(ctx: Context, inputs: Any, output: Result, keyword_only_inputs: object = None) -> None:
            ctx.options, ctx.is_direct = keyword_only_inputs or {}, False
            save(ctx, inputs, output)

        def forward(ctx: Context, *arguments: Any) -> Result:
            tensors, options = arguments[:-1], arguments[-1]
            result = body(DEVICES[tensors[0].device].run, *tensors, **options)
            ctx.options, ctx.is_direct = options, True
            save(ctx, tensors, result)
            return result

        self._definition.register_autograd(backward, setup_context=set_up)
        methods = {
            "forward": staticmethod(forward),
            "backward": staticmethod(lambda ctx, *gradients: (*backward(ctx, *gradients), None)),
        }
        function: Any = type(f"Kernary{self._name.title().replace('_', '')}", (torch.autograd.Function,), methods)
        # `Function.apply` spends microseconds on functorch, which `__call__` has ruled out, before it calls this one.
        self._record: Callable[..., Result] = super(torch.autograd.Function, function).apply  # type: ignore[misc]

    def __call__(self, *tensors: Tensor | None, **options: object) -> Result:
        first = tensors[0]
        if not isinstance(first, Tensor):
            raise TypeError(f"{self._name}: the first argument is a {type(first).__name__}, but must be a tensor")
        # torch would take the tangent of a registered operator to be zero.
        if forward_ad._current_level >= 0:
            raise NotImplementedError(f"kernary's {self._name} has no forward-mode derivative; use torch's own op")
        if (
            torch.compiler.is_compiling()
            or not _PLAIN.issuperset(map(type, tensors))
            or first.is_meta
            or torch._C._len_torch_dispatch_stack()
            or torch._C._are_functorch_transforms_active()
            or torch._C._get_tracing_state()
        ):
            return self._registered(*tensors, **options)
        if torch.is_grad_enabled():
            return self._record(*tensors, options)
        return self._body(DEVICES[first.device].run, *tensors, **options)


def operator(schema: str) -> Callable[[Callable[..., Result]], Operator[Result]]:
    """Makes an `Operator` of a body, under its name."""
    return lambda body: Operator(body.__name__, schema, body)


def save_inputs(ctx: Context, tensors: tuple[Tensor | None, ...], _: object) -> None:
    ctx.save_for_backward(*tensors)


def dense_like(tensor: Tensor) -> Tensor:
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)


def dense_like_if(wanted: bool, tensor: Tensor | None) -> Tensor | None:
    return dense_like(tensor) if wanted and tensor is not None else None
