"""Turning a model's linear layers into FP6 ones."""

from collections import Counter
from collections.abc import Iterable
from fnmatch import fnmatchcase
from typing import NoReturn

import torch

from kernary._native import UnsupportedError
from kernary.nn._fp6 import Format, Fp6Linear, ScaleRule, Scales, check_scheme


def quantize(
    model: torch.nn.Module,
    *,
    format: Format = "e2m3",
    scales: Scales = "block",
    scale_rule: ScaleRule | None = None,
    exclude: Iterable[str] = (),
) -> list[str]:
    """Replaces linear layers of `model` by `nn.Fp6Linear`, and returns their names. On an error, none is replaced.

    It leaves those whose names match a pattern of `exclude`, such as `"*.down_proj"`, the output layer of a
    transformers model, and any whose replacement would lose something: a subclass, a hook or a shared weight.
    The other options are those of `Fp6Linear.from_linear`. A transformers model then refuses `save_pretrained`.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    >>> kernary.quantize(model, exclude=["2"])
    ['0']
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
    return replace_layers(model, replacements)


def replace_layers(model: torch.nn.Module, replacements: dict[str, Fp6Linear]) -> list[str]:
    """Puts the layers in under their names, and returns those."""
    for name, replacement in replacements.items():
        model.set_submodule(name, replacement)
    for holder in model.modules():
        is_of_transformers = hasattr(type(holder), "save_pretrained") and hasattr(type(holder), "config_class")
        if is_of_transformers and any(isinstance(layer, Fp6Linear) for layer in holder.modules()):
            vars(holder)["save_pretrained"] = refuse_save_pretrained
    return list(replacements)


def refuse_save_pretrained(*_: object, **__: object) -> NoReturn:
    """transformers would load what it saved with random weights in place of the FP6 ones."""
    raise NotImplementedError(
        "save_pretrained: the model has FP6 layers, which transformers cannot load back. For a folder that "
        "`kernary.from_pretrained` loads, run `kernary quantize` on the original model; or save `model.state_dict()`"
    )


def is_replaceable(model: torch.nn.Module, name: str) -> bool:
    """Whether the layer `name` has no behavior of its own, and its parent only calls it."""
    layer, parent = model.get_submodule(name), model.get_submodule(name.rpartition(".")[0])
    hooks = (layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks)
    # This layer of torch's reads its children's weights itself.
    is_read = isinstance(parent, torch.nn.TransformerEncoderLayer)
    return not (any(hooks) or "forward" in vars(layer) or is_read)
