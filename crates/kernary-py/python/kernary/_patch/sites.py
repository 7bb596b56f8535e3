"""What a rewritten forward calls. Each site is handed the callee, and calls it as before unless it can fuse now."""

from functools import partial
from typing import Any, Generic, NamedTuple

import torch
from torch import Tensor

from kernary import functional

from .activations import Activation, Gate
from .checkpointing import as_in_forward_pass
from .guards import are_alike, is_plain, is_served
from .norm import Norm
from .partitions import with_weights
from .probes import Form, Known, may_give
from .rope import Rotation
from .stretch import Deferred, Stretch, is_waiting
from .usage import Usage


class Site(Generic[Form]):
    def __init__(self, known: Known[Form], usage: Usage) -> None:
        self.known, self.form, self.usage = known, known.form, usage

    def fuses(self, callee: Any) -> bool:
        return as_in_forward_pass((self.known, callee), self.known.reading.obstacle(callee) is None)


class RopeSite(Site[tuple[Rotation, ...]]):
    def call(self, callee: Any, *arguments: Any) -> Any:
        if self.fuses(callee):
            for rotation in self.form:
                if (result := rotation.of(*arguments)) is not None:
                    return result
        return self.usage.call(callee, *arguments)

    def defer_call(self, stretch: Stretch, callee: Any, *arguments: Any) -> Any:
        if is_waiting(arguments[0]) and self.fuses(callee):
            for rotation in self.form:
                if (result := rotation.deferred(stretch, *arguments)) is not None:
                    return result
        return self.call(callee, *stretch.tensors(arguments))


class Held(NamedTuple):
    """An activation that waits for the product that follows it."""

    callee: Any
    x: Tensor


class ActivationSite(Site[Activation]):
    def __init__(self, known: Known[Activation], usage: Usage) -> None:
        super().__init__(known, usage)
        self.gate = Gate(known.form, dtypes=known.form.dtypes)

    def call(self, callee: Any, x: Any) -> Any:
        return self.form.compute(x) if self.fuses(callee) and self.form.serves(x) else self.usage.call(callee, x)

    def hold(self, callee: Any, x: Any) -> Any:
        return Held(callee, x) if self.fuses(callee) and self.form.serves(x) else self.usage.call(callee, x)

    def multiply(self, gate: Any, up: Any) -> Any:
        if not isinstance(gate, Held):
            return gate * up
        return self.gate.compute(gate.x, up) if are_alike(gate.x, up) else self.form.compute(gate.x) * up

    def deferred(self, stretch: Stretch, callee: Any, x: Any) -> Deferred | None:
        return self.gate.deferred(stretch, x) if is_waiting(x) and self.fuses(callee) else None

    def defer_call(self, stretch: Stretch, callee: Any, x: Any) -> Any:
        return self.deferred(stretch, callee, x) or self.call(callee, stretch.tensors(x))

    def defer_hold(self, stretch: Stretch, callee: Any, x: Any) -> Any:
        return self.deferred(stretch, callee, x) or self.hold(callee, stretch.tensors(x))

    def defer_multiply(self, stretch: Stretch, gate: Any, up: Any) -> Any:
        return self.multiply(gate, stretch.tensors(up)) if isinstance(gate, Held) else stretch.multiply(gate, up)


class ResidualSite(Site[Norm]):
    def call(self, norm: Any, stream: Any, branch: Any, scale: Any = 1.0) -> tuple[Any, Any]:
        """`norm(total), total` for `total = stream + branch * scale`."""
        # Under autocast with f32 weights, the stream is wider than the branch.
        if self.fuses(norm) and is_served(stream) and are_alike(stream, branch) and isinstance(scale, int | float):
            results: tuple[Any, Any] = with_weights(norm, partial(self.fused, norm, scale), stream, branch)
            return results
        total = add_branch(stream, branch, scale)
        return self.usage.call(norm, total), total

    def defer_call(self, stretch: Stretch, norm: Any, stream: Any, branch: Any, scale: Any = 1.0) -> tuple[Any, Any]:
        if not (is_waiting(stream) or is_waiting(branch)):
            return self.call(norm, *stretch.tensors((stream, branch, scale)))
        total = stretch.add_branch(stream, branch, scale, add_branch)
        return self.usage.call(partial(stretch.call, norm), total), total

    def fused(self, norm: Any, scale: float, stream: Tensor, branch: Tensor) -> tuple[Any, Any]:
        form = self.form
        weights = form.weights(norm, stream)
        if weights is not None and may_give(stream, form.dtypes.get((stream.dtype, *[each.dtype for each in weights]))):
            if form.op == "rms_norm":
                return functional.add_rms_norm(branch, stream, *weights, branch_scale=scale, **form.options)
            # On a GPU, autocast makes torch's LayerNorm give f32.
            if form.casts_back or stream.dtype == torch.float32 or not torch.is_autocast_enabled("cuda"):
                return functional.add_layer_norm(branch, stream, *weights, branch_scale=scale, **form.options)
        total = add_branch(stream, branch, scale)
        return self.usage.call(partial(type(norm).forward, norm), total), total


def add_branch(stream: Any, branch: Any, scale: Any) -> Any:
    """One kernel where it can be. On the CPU, torch would round `alpha` to the dtype of 16-bit data."""
    if isinstance(scale, int | float):
        if scale == 1:
            return stream + branch
        if is_served(stream) and is_plain(branch) and not (stream.is_cpu and stream.element_size() < 4):
            return torch.add(stream, branch, alpha=scale)
    return stream + branch * scale


class LayerNormSite(Site[None]):
    """A call of torch's function, as in a norm whose module as a whole is not recognized."""

    def call(self, callee: Any, *args: Any, **kwargs: Any) -> Any:
        result = layer_norm(*args, **kwargs) if self.fuses(callee) else None
        return callee(*args, **kwargs) if result is None else result


def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    if not is_served(input) or input.dim() == 0 or tuple(normalized_shape) != input.shape[-1:]:
        return None
    for each in (weight, bias):
        if each is not None and not (is_plain(each) and (each.dtype, each.device) == (input.dtype, input.device)):
            return None
    return functional.layer_norm(input, weight, bias, eps=eps)
