"""Which layers multiply in FP8, and their forward for calls that no block makes in their place."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from kernary import _peft

from .forward import FusedForward
from .partitions import is_managed_by_fsdp, is_partitioned
from .projections import FP8_MARK, LINEAR, projection_of, require_fp8
from .report import Outcomes
from .stretch import Stretch

WIDTH_MULTIPLE = 16


def layers_of_blocks(model: nn.Module) -> dict[nn.Linear, str | None]:
    """Each with the reason if it stays in 16 bits. Raises an error for a card with no FP8 products."""
    found = {}
    for block in (each for stack in model.modules() if isinstance(stack, nn.ModuleList) for each in stack):
        experts = [getattr(each, "num_experts", None) for each in block.modules()]
        for layer in linear_layers(block):
            found[layer] = "it is a router" if layer.out_features in experts else flaw(layer)
    for device in {each.device for layer in found for each in layer.parameters() if not each.is_meta}:
        require_fp8(device)
    if all(found.values()):
        reason = next(iter(found.values()), "it has no linear layer in a list of blocks")
        raise ValueError(f'patch: `precision` is "fp8", but no layer of `model` can multiply in FP8: {reason}')
    return found


def linear_layers(module: nn.Module) -> Iterator[nn.Linear]:
    for name, child in module.named_children():
        if not _peft.is_adapter(module, name):
            yield from [child] if isinstance(child, nn.Linear) else linear_layers(child)


def flaw(layer: nn.Linear) -> str | None:
    if layer.in_features % WIDTH_MULTIPLE or layer.out_features % WIDTH_MULTIPLE:
        return f"its sizes are no multiples of {WIDTH_MULTIPLE}"
    # Outside a forward, these show only a shard of the weight.
    is_sharded = is_partitioned(layer) or is_managed_by_fsdp(layer)
    if type(layer).forward is not LINEAR or not (is_sharded or projection_of(layer, bool)):
        return f"it is a {type(layer).__name__} with a {type(layer.weight).__name__}"
    return None


class Fp8Linear(FusedForward):
    def install(self) -> None:
        super().install()
        vars(self.module)[FP8_MARK] = True

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def run(self, *args: Any, **kwargs: Any) -> Any:
        inputs = self.in_order(args, kwargs) if kwargs else args
        if len(inputs) == 1 and type(x := inputs[0]) is Tensor and x.dim() and x.numel() and not x.is_meta:
            rows = x if 2 <= x.dim() <= 4 else x.reshape(-1, x.shape[-1])
            stretch = Stretch(rows)
            if (y := self.defer(stretch, (rows,), {})) is not NotImplemented:
                return stretch.end(y) if rows is x else stretch.end(y).view(*x.shape[:-1], -1)
        return self.unfused(*args, **kwargs)

    def defer(self, stretch: Stretch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        projection = projection_of(self.module, stretch.is_bare_as_before) if len(args) == 1 and self.fuses() else None
        return stretch.product(projection, args[0]) if projection else NotImplemented

    def outcomes(self) -> Outcomes:
        return {"fp8": None}
