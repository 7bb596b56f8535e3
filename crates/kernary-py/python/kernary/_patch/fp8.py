"""Which layers multiply in FP8, and their forward for calls that no block makes in their place."""

import ast
from collections.abc import Iterator
from functools import cache
from inspect import isfunction, unwrap
from typing import Any

import torch
from torch import Tensor, nn

from kernary import _dtypes, _peft
from kernary._ops.fp8 import ROW_MULTIPLE, fp8_linear

from .forward import FusedForward
from .guards import is_transformed
from .partitions import is_managed_by_fsdp, is_partitioned
from .projections import FP8_MARK, LINEAR, blocks_of, projection_of, require_fp8
from .report import Outcomes
from .source import Path, definition, path_of
from .stretch import Stretch


def layers_of_blocks(model: nn.Module) -> dict[nn.Module, str | None]:
    """Each with the reason if it stays in 16 bits. Raises an error for a card with no FP8 products."""
    found: dict[nn.Module, str | None] = {}
    for block in blocks_of(model):
        experts = [getattr(each, "num_experts", None) for each in block.modules()]
        for layer, is_called in linear_layers(block):
            reason = flaw(layer) if is_called else "its owner multiplies by its weight, and never calls it"
            found[layer] = "it is a router" if layer.out_features in experts else reason
        found |= dict.fromkeys(filter(holds_experts, block.modules()), "experts have no product in FP8")
    for device in {each.device for layer in found for each in layer.parameters() if not each.is_meta}:
        require_fp8(device)
    if all(found.values()):
        reason = next(iter(found.values()), "it has no linear layer in a list of blocks")
        raise ValueError(f'patch: `precision` is "fp8", but no layer of `model` can multiply in FP8: {reason}')
    return found


def holds_experts(module: nn.Module) -> bool:
    return hasattr(module, "num_experts") and any(each.dim() == 3 for each in module.parameters(recurse=False))


def linear_layers(module: nn.Module) -> Iterator[tuple[nn.Linear, bool]]:
    """With whether each is called."""
    for name, child in module.named_children():
        if _peft.is_adapter(module, name):
            continue
        if isinstance(child, nn.Linear):
            called, read = uses_of_self(type(module))  # type: ignore[arg-type]
            yield child, (name,) in called or (name, "weight") not in read
        else:
            yield from linear_layers(child)


@cache
def uses_of_self(kind: type) -> tuple[set[Path], set[Path]]:
    """What its methods call and what they read, apart from those that set it up."""
    called: set[Path] = set()
    read: set[Path] = set()
    methods = (unwrap(each) for name, each in vars(kind).items() if "init" not in name and isfunction(each))
    for tree in filter(None, (definition(method.__code__) for method in methods if isfunction(method))):
        for node in ast.walk(tree):
            found, path = (called, path_of(node.func)) if isinstance(node, ast.Call) else (read, path_of(node))
            if path and path[0] == "self":
                found.add(path[1:])
    return called, read


def flaw(layer: nn.Linear) -> str | None:
    if layer.in_features % ROW_MULTIPLE or layer.out_features % ROW_MULTIPLE:
        return f"its sizes are no multiples of {ROW_MULTIPLE}"
    # Outside a forward, these show only a shard of the weight.
    is_sharded = is_partitioned(layer) or is_managed_by_fsdp(layer)
    if type(layer).forward is not LINEAR or not (is_sharded or projection_of(layer, bool)):
        return f"it is a {type(layer).__name__} with a {type(layer.weight).__name__}"
    return None


assume_fp8 = torch.compiler.assume_constant_result(require_fp8)


class Fp8Linear(FusedForward):
    def install(self) -> None:
        super().install()
        vars(self.module)[FP8_MARK] = True

    def run(self, input: Tensor) -> Any:
        weight = self.module.weight
        if type(self.module).forward is not self.stock or 0 in input.shape:
            return self.unfused(input)
        if is_transformed():
            raise NotImplementedError("patch: FP8 layers have no rule for torch.func or forward mode; unpatch for that")
        autocast = _dtypes.of_autocast(input)
        if not input.dim() or input.shape[-1] != weight.shape[1] or not (autocast or input.dtype == weight.dtype):
            return self.unfused(input)
        if input.is_cuda:
            assume_fp8(input.device)
        rows = input.reshape(-1, input.shape[-1])
        y = fp8_linear(rows, weight, self.module.bias, dtype=autocast or input.dtype)
        return y.view(*input.shape[:-1], weight.shape[0])

    def defer(self, stretch: Stretch, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        projection = projection_of(self.module, stretch.is_bare_as_before) if len(args) == 1 and self.fuses() else None
        return stretch.product(projection, args[0]) if projection else NotImplemented

    def outcomes(self) -> Outcomes:
        return {"fp8": None}
