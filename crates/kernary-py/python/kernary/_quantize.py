"""Turning a model's linear layers into FP6 ones, and back."""

from collections import Counter
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from itertools import chain

import torch

from kernary import _calibrate, _peft, _stacks, _transformers
from kernary._native import UnsupportedError
from kernary._trainable import ALL_FROZEN, Frozen, count_frozen, would_train
from kernary.nn._fp6 import Format, Fp6Layer, Fp6Linear, ScaleRule, Scales, check_scheme, conv1d_class, is_conv1d
from kernary.nn._fp6_experts import DenseStack, Fp6Experts, Fp6Stack

_TASK_HEADS = ("classifier", "score", "qa_outputs")


def quantize(
    model: torch.nn.Module,
    *,
    format: Format = "e2m3",
    scales: Scales = "block",
    scale_rule: ScaleRule | None = None,
    exclude: Iterable[str] = (),
    calibration: str | Iterable[_calibrate.Batch] | None = None,
    tokenizer: object = None,
) -> list[str]:
    """Replaces linear layers of `model` by `nn.Fp6Linear`, and returns their names. On an error, none is replaced.

    It takes `torch.nn.Linear` and GPT-2's `Conv1D`. It leaves those whose names match a pattern of `exclude`, such as
    `"*.down_proj"`, the head of a transformers model, PEFT's adapters, and any whose replacement would lose something:
    a subclass, a hook or a shared weight. It is an error if that leaves all, or if a weight is not finite. The other
    options are those of `Fp6Linear.from_linear`.

    It also takes the experts behind transformers' interface for them, and returns the names of their two weights.
    Excluding one leaves both. They are rounded to nearest even with `calibration`.

    `calibration` is a text for `tokenizer`, or batches for the model, as tensors or dicts of arguments. The codes are
    then chosen by GPTQ, to keep each layer's results on such data, and not one by one. The model reads the data once
    for each GiB of statistics, which is about a dozen times for a large one. Progress goes to stderr.

    Once a program has made an FP6 layer, kernary wraps transformers' `save_pretrained`, so that it also finds layers
    that were quantized as a part of the model, or by hand. It stores tensors under the names that they have in memory,
    and refuses FP6 layers in a model of another quantization method.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10))
    >>> kernary.quantize(model, exclude=["2"])
    ['0']
    """
    check_scheme("quantize", format, scales, scale_rule)
    if isinstance(model, torch.nn.Linear) or is_conv1d(model):
        raise ValueError("quantize: `model` is itself a linear layer; use `Fp6Linear.from_linear`")
    if method := _transformers.foreign_method(model):
        raise ValueError(f"quantize: `model` is already quantized by {method}; start from it in f32, f16 or bf16")
    modules = dict(model.named_modules())
    if (merged := _peft.merged_layer(modules)) is not None:
        raise ValueError(
            f"quantize: `{merged}` has a merged adapter, which could not be taken out of an FP6 weight; "
            "call `merge_and_unload` or `unmerge_adapter` first"
        )
    names = chosen_layers("quantize", model, exclude)
    batches = _calibrate.batches_of(model, calibration, tokenizer)
    replacements = {name: quantized(name, _stacks.layer_at(model, name), format, scales, scale_rule) for name in names}
    if batches:
        _calibrate.calibrate(model, {name: replacements[name] for name in names if name in modules}, batches)
    return replace_layers(model, replacements, scale_rule)


def patterns_of(exclude: Iterable[str]) -> list[str]:
    patterns = list(exclude) if isinstance(exclude, Iterable) and not isinstance(exclude, str) else [exclude]
    if not all(isinstance(pattern, str) for pattern in patterns):
        raise TypeError(f"`exclude` is {exclude!r}, but must be a pattern of names or a list of those")
    return patterns


def chosen_layers(op: str, model: torch.nn.Module, exclude: Iterable[str]) -> list[str]:
    """The names of the layers to quantize. It reads no values."""
    modules, patterns = dict(model.named_modules()), patterns_of(exclude)
    stacks = _stacks.stacks_of(model)
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in chain(modules, *stacks.values())):
            raise ValueError(f"{op}: `exclude` has {pattern!r}, but no module's name matches it")
    spared, uses = dict(_spared(modules, patterns)), count_uses(model)
    reasons: dict[str, str | None] = {}
    for name, layer in modules.items():
        if pair := stacks.get(name):
            is_excluded = any(fnmatchcase(stack, pattern) for stack in pair for pattern in patterns)
            reason = "it is excluded" if is_excluded else spared.get(name) or obstacle(model, pair[0], uses)
            reasons |= dict.fromkeys(pair, reason)
        elif isinstance(layer, Fp6Layer):
            reasons[name] = spared.get(name) or "it is in FP6"
        elif isinstance(layer, torch.nn.Linear) or is_conv1d(layer):
            reasons[name] = spared.get(name) or obstacle(model, name, uses)
    if all(reasons.values()):
        example = next((f": `{name}` is left, since {reason}" for name, reason in reasons.items()), "")
        raise ValueError(f"{op}: `model` has no linear layer to quantize{example}")
    return [name for name, reason in reasons.items() if reason is None]


def quantized(
    name: str, layer: torch.nn.Module, format: Format, scales: Scales, scale_rule: ScaleRule | None
) -> Fp6Layer:
    try:
        return class_for(layer).from_linear(layer, format=format, scales=scales, scale_rule=scale_rule)
    except (ValueError, UnsupportedError) as error:
        raise type(error)(f"cannot quantize {name}: {error}") from None


def dequantize(model: torch.nn.Module) -> list[str]:
    """Turns the FP6 layers of `model` back into ordinary ones, in place, and returns their names.

    Each has the values that it multiplied by, in the dtype of its `weight`. It trains if it did before it was
    quantized, unless PEFT has wrapped the model since, or the whole model was frozen or unfrozen. If only some
    parameters were, it is an error, since nothing tells whether the weight would have been among them.

    A weight that was loaded in FP6 trains. A later `requires_grad_` on the layer or its weight also counts. An FP6
    weight is not a parameter, so freezing a part that has no parameters, such as an MLP without biases, does not reach
    it. Freeze parts before quantizing or after dequantizing.

    >>> model = torch.nn.Sequential(torch.nn.Linear(64, 10))
    >>> kernary.quantize(model), kernary.dequantize(model), type(model[0]).__name__
    (['0'], ['0'], 'Linear')
    """
    if isinstance(model, Fp6Stack):
        raise ValueError("dequantize: `model` is one weight of some experts, but must be the module that holds both")
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, Fp6Layer)}
    # Under PEFT, what else trains says nothing of the base.
    now = Frozen() if _has_adapters(model) else count_frozen(model)
    # All come first, so that a refusal or running out of memory changes nothing.
    weights = []
    for name, layer in layers.items():
        trains = would_train(layer._trained, layer._frozen_then, now)
        if trains is None:
            raise ValueError(
                f"dequantize: some parameters were frozen or unfrozen while `{name}` was in FP6, so it is not known "
                "whether its weight should train. Call `requires_grad_(True)` or `requires_grad_(False)` on the whole "
                "model, dequantize that, and then choose what trains"
            )
        weights.append(torch.nn.Parameter(layer._dense_weight(), requires_grad=trains))
    for layer, weight in zip(layers.values(), weights, strict=True):
        layer._become_dense(weight)
    weights.clear()
    for experts in [each for each in model.modules() if isinstance(each, Fp6Experts)]:
        experts._become_dense()
    _transformers.unmark(model)
    return list(layers)


def _has_adapters(model: torch.nn.Module) -> bool:
    return any(map(_peft.is_of_peft, model.modules()))


def _spared(modules: dict[str, torch.nn.Module], patterns: list[str]) -> Iterator[tuple[str, str]]:
    """The modules that are left for what they are or lie in, each with the reason. Parents precede their children."""
    heads = {id(head) for head in _heads(modules[""])}
    inherited: dict[str, str | None] = {"": None}
    for name, module in list(modules.items())[1:]:
        parent, _, own_name = name.rpartition(".")
        reason = inherited[parent]
        if any(fnmatchcase(name, pattern) for pattern in patterns):
            reason = "it is excluded"
        elif id(module) in heads:
            reason = "it is the model's head"
        elif _peft.is_adapter(modules[parent], own_name):
            reason = "it is an adapter's"
        inherited[name] = reason
        if reason:
            yield name, reason


def _heads(module: torch.nn.Module) -> Iterator[object]:
    """Those of the outermost models within `module`."""
    if hasattr(module, "get_output_embeddings"):
        yield module.get_output_embeddings()  # type: ignore[operator]
        yield from (getattr(module, name, None) for name in _TASK_HEADS)
    else:
        for child in module.children():
            yield from _heads(child)


def count_uses(model: torch.nn.Module) -> Counter[int]:
    """How many names each parameter and module has, by its `id`."""
    named = (*model.named_parameters(remove_duplicate=False), *model.named_modules(remove_duplicate=False))
    return Counter(id(item) for _, item in named)


def _has_hooks(module: torch.nn.Module) -> bool:
    return any(hooks for key, hooks in vars(module).items() if key.startswith("_") and key.endswith("_hooks"))


def obstacle(model: torch.nn.Module, name: str, uses: Counter[int]) -> str | None:
    """Why a new FP6 layer cannot take the place of the module `name`, if it cannot."""
    parent = model.get_submodule(name.rpartition(".")[0])
    if _stacks.is_stack(model, name):
        return "it has hooks" if _has_hooks(parent) else _stacks.obstacle(parent, uses)
    layer = model.get_submodule(name)
    is_fp6 = isinstance(layer, Fp6Layer)
    if not (is_fp6 or type(layer) in (torch.nn.Linear, conv1d_class())):
        return f"it is a {type(layer).__name__}, and not a plain linear layer"
    if _has_hooks(layer) or "forward" in vars(layer):
        return "it has hooks, such as those of a `device_map` with several devices"
    if uses[id(layer)] > 1 or (not is_fp6 and uses[id(layer.weight)] > 1):
        return "its weight is shared"
    if not is_fp6 and type(layer._parameters.get("weight")) is not torch.nn.Parameter:
        return "its weight is not a plain parameter"
    if not is_fp6 and {*layer._parameters, *layer._buffers, *layer._modules} - {"weight", "bias"}:
        return "it holds more than a weight and a bias"
    if isinstance(parent, torch.nn.TransformerEncoderLayer):
        return "TransformerEncoderLayer would widen it in every call"
    return None


def class_for(layer: torch.nn.Module) -> type[Fp6Layer]:
    """The FP6 layer that others will take for `layer`."""
    if isinstance(layer, DenseStack | Fp6Stack):
        return Fp6Stack
    if not is_conv1d(layer):
        return Fp6Linear
    from kernary._transformers.conv1d import Fp6Conv1D

    return Fp6Conv1D


def replace_layers(
    model: torch.nn.Module, replacements: dict[str, Fp6Layer], scale_rule: ScaleRule | None = None
) -> list[str]:
    """Puts the layers in under their names, and returns those."""
    old = dict(model.named_modules())
    new = [layer for name, layer in replacements.items() if not isinstance(old.get(name), Fp6Layer)]
    _stacks.put(model, replacements)
    frozen = ALL_FROZEN if _has_adapters(model) else count_frozen(model)
    for layer in new:
        layer._frozen_then = frozen
    _transformers.mark(model, scale_rule)
    return list(replacements)
