"""RoPE's tables. The kernel reads half of each, so it takes only those that are known to repeat it.

Reading them to find out would wait for the device, and a write through `.data` leaves no trace. So the decoder marks
its tables only if nobody else's code can see them on their way to attention.
"""

from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .architectures import Architecture
from .decorators import redecorated, undecorated
from .forward import FusedForward, is_entry
from .guards import Function, bypass_obstacle, origin
from .proofs import blank, call_of, proved

# Where torch's wrappers for compiling, checkpointing and sharding hold their module.
WRAPPED = ("_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module")


class RepeatingTables(NamedTuple):
    """FSDP's casts of a block's arguments keep this type."""

    cos: Tensor
    sin: Tensor


def has_repeating_tables(*arguments: object) -> bool:
    return RepeatingTables in [type(each) for each in arguments]


class WithMarkedTables:
    """A stand-in for `self` in a decoder's forward."""

    def __init__(self, whole: Any) -> None:
        self.whole = whole

    def __getattr__(self, name: str) -> Any:
        return getattr(self.whole, name)

    def rotary_emb(self, *args: Any, **kwargs: Any) -> RepeatingTables:
        return RepeatingTables(*self.whole.rotary_emb(*args, **kwargs))


class MarkedTables(FusedForward):
    op = "rope"
    class_suffix = "Model"
    keeps_decorators = True

    def __init__(self, module: nn.Module, architecture: Architecture) -> None:
        super().__init__(module, architecture)
        cls = self.embedding_class = architecture.member("RotaryEmbedding")
        stock = self.body

        def body(decoder: nn.Module, *args: Any, **kwargs: Any) -> Any:
            return stock(WithMarkedTables(decoder), *args, **kwargs)

        def probe() -> bool:
            specimen: Any = blank(cls)
            cls.__init__(specimen, architecture.member("Config")())
            tables = cls.forward(specimen, torch.zeros(1, dtype=torch.float32), torch.arange(5)[None])
            halves = [each.chunk(2, -1) for each in tables]
            return len(halves) == 2 and all(torch.allclose(first, second, atol=1e-6) for first, second in halves)

        self.forward = redecorated(type(module).forward, body)
        self.proof = proved(cls, call_of(cls), probe)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        return self.forward(self.module, *args, **kwargs) if self.fuses() else self.unfused(*args, **kwargs)

    def recognises(self, forward: Function) -> bool:
        return origin(forward) == self.architecture.source and "rotary_emb" in forward.__code__.co_names

    def obstacle(self) -> str | None:
        embedding = getattr(self.module.rotary_emb, WRAPPED[0], self.module.rotary_emb)
        if reason := bypass_obstacle(embedding, (self.embedding_class,)):
            return f"rotary_emb {reason}"
        if reason := self.proof.obstacle_in(embedding):
            return f"in rotary_emb, {reason}"
        for index, block in enumerate(self.module.layers):
            if reason := self.exposure(block):
                return f"layers.{index} {reason}"
            if reason := self.exposure(block.self_attn):
                return f"layers.{index}.self_attn {reason}"
        return None

    def exposure(self, module: Any) -> str | None:
        """How a call of `module` shows its keyword arguments, the tables among them, to code that may change them."""
        hooks = [module._forward_pre_hooks[key] for key in module._forward_pre_hooks_with_kwargs]
        if module._forward_hooks_with_kwargs or not all(is_sharding(hook) for hook in hooks):
            return "has a hook that sees the tables"
        for name in WRAPPED:
            if name in module._modules:
                return self.exposure(module._modules[name])
        cls, forward = type(module), module.forward
        is_known = isinstance(forward, MethodType) and is_stock(cls, forward.__func__, self.architecture.source)
        return None if is_known else "has a forward that is not transformers' own"


def is_sharding(hook: object) -> bool:
    return getattr(hook, "__module__", "").startswith("torch.distributed.fsdp.")


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_stock(cls: type[nn.Module], forward: Function, source: str) -> bool:
    stock = cls.forward if is_entry(forward) else forward
    return origin(cls.__call__).startswith(("torch.", "transformers.")) and origin(undecorated(stock)) == source
