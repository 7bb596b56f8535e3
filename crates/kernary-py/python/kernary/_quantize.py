"""Turning a model's linear layers into FP6 ones."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase

import torch

from kernary._native import UnsupportedError
from kernary.nn._fp6 import Format, Fp6Linear, ScaleRule, Scales, check_scheme


def quantize(
    model: torch.nn.Module,
    *,
    format: Format = "e3m2",
    scales: Scales = "channel",
    scale_rule: ScaleRule | None = None,
    exclude: Iterable[str] = (),
) -> list[str]:
    """Replaces linear layers of `model` by `nn.Fp6Linear`, and returns their names. On an error, none is replaced.

    It leaves those whose names match a pattern of `exclude`, such as `"*.down_proj"`, the output layer of a
    transformers model, and any whose replacement would lose something: a subclass, a hook or a shared weight.
    The other options are those of `Fp6Linear.from_linear`.
    """
    check_scheme("quantize", format, scales, scale_rule)
    if isinstance(model, torch.nn.Linear):
        raise ValueError("quantize: `model` is itself a linear layer; use `Fp6Linear.from_linear`")
    modules = dict(model.named_modules())
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ValueError(f"quantize: `exclude` has {pattern!r}, but no module's name matches it")
    head = getattr(model, "get_output_embeddings", lambda: None)()
    uses = Counter(id(param) for _, param in model.named_parameters(remove_duplicate=False))

    def is_replaced(name: str, layer: torch.nn.Linear) -> bool:
        parts = name.split(".")
        lineage = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
        is_excluded = any(fnmatchcase(member, pattern) for member in lineage for pattern in patterns)
        return layer is not head and not is_excluded and uses[id(layer.weight)] == 1 and is_replaceable(model, name)

    replacements = {}
    for name, layer in modules.items():
        if type(layer) is torch.nn.Linear and is_replaced(name, layer):
            try:
                replacements[name] = Fp6Linear.from_linear(layer, format=format, scales=scales, scale_rule=scale_rule)
            except (ValueError, UnsupportedError) as error:
                raise type(error)(f"cannot quantize {name}: {error}") from None
    for name, replacement in replacements.items():
        model.set_submodule(name, replacement)
    return list(replacements)


def is_replaceable(model: torch.nn.Module, name: str) -> bool:
    """Whether the layer `name` has no behavior of its own, and its parent only calls it."""
    layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    # This layer of torch's reads its children's weights itself.
    is_read = isinstance(parent, torch.nn.TransformerEncoderLayer)
    return not (any(hooks) or "forward" in vars(layer) or is_read)
