"""The residual connections of one decoder block."""

import inspect
from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor, nn

from kernary import functional

from .architectures import Architecture
from .decorators import redecorated, undecorated
from .forward import RECORD, FusedForward
from .guards import Function, are_alike, has_hooks, is_method_of
from .norm import FusedNorm
from .partitions import with_weights

# A parameter besides these may change what the block returns, as `output_attentions` does.
CACHING = ("cache", "past_key_values", "use_cache", "cache_position")
PARAMETERS = {"self", "hidden_states", "attention_mask", "position_ids", "position_embeddings", *CACHING, "kwargs"}


class FusedBlock(FusedForward):
    """Runs the two branches that the architecture's row describes, with the add between them inside a norm."""

    op = "add_rms_norm"
    class_suffix = "DecoderLayer"
    keeps_decorators = True

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        # A block hands all its other arguments on to attention, which has no default for some.
        parameters = inspect.signature(self.body).parameters.values()
        self.defaults = {each.name: each.default for each in parameters if each.default is not inspect.Parameter.empty}
        self.forward = self.within(type(module).forward)

    def within(self, decorated: Function) -> Function:
        def body(_: nn.Module, stream: Tensor, **kwargs: Any) -> Tensor:
            return self.branches(stream, kwargs)

        return redecorated(decorated, body)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        if not self.is_active() and self.known is not None and not torch.compiler.is_compiling():
            # FSDP moves a block to a subclass, whose forward transformers may have decorated once more.
            forward = type(self.module).forward
            if undecorated(forward) is self.body:
                self.known, self.forward = forward, self.within(forward)
        if len(args) != 1 or not self.fuses():
            return self.unfused(*args, **kwargs)
        return self.forward(self.module, *args, **kwargs)

    def branches(self, stream: Tensor, kwargs: dict[str, Any]) -> Tensor:
        block, row = self.module, self.architecture
        multiplier = 1.0 if row.residual_multiplier is None else getattr(block, row.residual_multiplier)

        normed = self.through(row.before_attention, stream)
        branch = block.self_attn(hidden_states=normed, **{**self.defaults, **kwargs})[0]
        branch = self.through(row.after_attention, branch)

        norm = getattr(self.middle_norm(), RECORD)

        def add_and_norm(branch: Tensor, stream: Tensor) -> tuple[Tensor, Tensor]:
            if norm.serves(stream) and are_alike(stream, branch) and not isinstance(multiplier, Tensor):
                weight = norm.module.weight
                return functional.add_rms_norm(branch, stream, weight, branch_scale=multiplier, **norm.options())
            # As under autocast with f32 weights, where the stream is wider than the branch.
            stream = add_branch(stream, branch, multiplier)
            return norm.run(stream), stream

        normed, stream = with_weights(norm.module, add_and_norm, branch, stream)
        return add_branch(stream, self.through(row.after_mlp, block.mlp(normed)), multiplier)

    def through(self, name: str | None, x: Tensor) -> Any:
        return x if name is None else getattr(self.module, name)(x)

    def middle_norm(self) -> Any:
        name = self.architecture.before_mlp
        return None if name is None else getattr(self.module, name)

    def vocabulary(self) -> Collection[str | None]:
        row = self.architecture
        around = (row.before_attention, row.after_attention, row.before_mlp, row.after_mlp)
        return ("self_attn", "mlp", *around, row.residual_multiplier)

    def recognises(self, forward: Function) -> bool:
        return super().recognises(forward) and inspect.signature(forward).parameters.keys() <= PARAMETERS

    def obstacle(self) -> str | None:
        norm = self.middle_norm()
        if norm is None:
            return "no norm follows a residual add within a block"
        fused = getattr(norm, RECORD, None)
        if not isinstance(fused, FusedNorm) or not is_method_of(norm.forward, fused.entry):
            return f"{self.architecture.before_mlp} is wrapped or was not fused"
        if has_hooks(norm):
            return f"{self.architecture.before_mlp} has a hook"
        return None if fused.can_fuse() else f"{self.architecture.before_mlp} was not fused"


def add_branch(stream: Tensor, branch: Tensor, multiplier: float | Tensor) -> Tensor:
    """One kernel where it can be. On the CPU, torch would round `alpha` to the dtype of 16-bit data."""
    if isinstance(multiplier, Tensor) or (multiplier != 1 and stream.is_cpu and stream.element_size() < 4):
        return stream + branch * multiplier
    return torch.add(stream, branch, alpha=multiplier)
