"""Which stored FP6 weights make up the stacks of a model's experts.

`save_pretrained` stores a stack as one matrix. Quark and `kernary quantize` keep the original's matrix or two for each
expert, which transformers would merge as floats.
"""

from collections import Counter, defaultdict
from typing import Any, NamedTuple

from transformers.core_model_loading import Concatenate, MergeModulelist, WeightConverter, dot_natural_key

from kernary._checkpoint import Checkpoint
from kernary._quantize import obstacle
from kernary._stacks import stacks_of

_STACKING = [(MergeModulelist, 0), (Concatenate, 1)]
"""The steps of a converter that only puts rows one below another. It may stop after the first."""


class Route(NamedTuple):
    """Where transformers would put a stored weight, and by which converter. A whole stack ends in `.weight`."""

    name: str
    target: str
    pattern: str | None


def stored_stacks(
    model: Any, checkpoint: Checkpoint, routes: list[Route], conversions: list[Any], uses: Counter[int]
) -> dict[str, list[str]]:
    """For each stack that stays in FP6, the weights that hold its rows, in order."""
    arriving = defaultdict(list)
    for route in sorted(routes, key=lambda route: dot_natural_key(route.name)):
        arriving[route.target].append(route)
    converters = [rule for rule in conversions if isinstance(rule, WeightConverter)]
    by_pattern = {pattern: rule for rule in converters for pattern in rule.source_patterns}
    found: dict[str, list[str]] = {}
    for holder, pair in stacks_of(model).items():
        whole = [route for stack in pair for route in arriving[f"{stack}.weight"]]
        for name, target, _ in whole:
            reason = checkpoint.misfit(name, model, target, uses) if len(whole) == 2 else "their other weight is not"
            if reason:
                raise ValueError(f"{checkpoint.path}: `{name}` is in FP6 for the experts `{holder}`, but {reason}")
            found[target.removesuffix(".weight")] = [name]
        if not (whole or model.get_submodule(holder).is_transposed):
            parts = [
                _parts(model.get_parameter(stack).shape, checkpoint, arriving[stack], by_pattern) for stack in pair
            ]
            if all(parts) and not obstacle(model, pair[0], uses):
                found.update(zip(pair, parts, strict=True))
    return found


def _parts(shape: Any, checkpoint: Checkpoint, routes: list[Route], converters: dict[str, Any]) -> list[str]:
    """Empty unless they fill the stack, in one format."""
    if not routes or (converter := converters.get(routes[0].pattern or "")) is None:
        return []
    steps = [(type(step), getattr(step, "dim", None)) for step in converter.operations]
    lists = [[route.name for route in routes if route.pattern == pattern] for pattern in converter.source_patterns]
    (experts, n, k), entries = shape, [checkpoint.fp6[route.name] for route in routes]
    needed = [n / len(lists), k], entries[0].format, False
    is_alike = all((entry.shape, entry.format, entry.was_transposed) == needed for entry in entries)
    if not (steps == _STACKING[: len(steps)] and is_alike and {*map(len, lists)} == {experts}):
        return []
    return [name for of_expert in zip(*lists, strict=True) for name in of_expert]
