"""The walk over a model that puts each fusion in its place."""

import inspect
from collections.abc import Iterator

import torch
import transformers
from torch import nn
from transformers import activations

from . import attention, decode, projections
from .activations import FusedActivation
from .callees import is_activation
from .experts import FusedExperts, has_interface
from .forward import FusedForward, takes_entry, uninstall
from .fp8 import Fp8Linear, layers_of_blocks
from .guards import origin, refusal
from .loss import FusedLoss
from .marks import mark
from .mlp import FusedMlp
from .norm import FusedNorm, resemblance
from .partitions import is_offloaded
from .projections import FP8_MARK, blocks_of, is_bare
from .reading import Unrecognized
from .report import FUSIONS, SWITCHED_OFF, Fusion, Outcomes, PatchReport
from .rewriting import RewrittenForward

OPTIONS = "_kernary_options"
"""The attribute in which a model keeps them for the next `patch`."""


def patch_model(model: nn.Module, disabled: frozenset[str] | None, is_fp8: bool) -> PatchReport:
    if not transformers.__version__.startswith("5."):
        raise ImportError(f"patch: transformers {transformers.__version__} is installed, but version 5 is needed")
    inner = next((each for each in model.modules() if isinstance(each, transformers.PreTrainedModel)), None)
    if inner is None:
        raise TypeError(f"patch: `model` is a {type(model).__name__}, but needs to be or hold a transformers model")

    was_disabled, was_fp8 = vars(inner).get(OPTIONS, (frozenset(), False))
    disabled, is_fp8 = frozenset(was_disabled if disabled is None else disabled), is_fp8 or was_fp8
    # Everything that can fail comes before the first change.
    fp8_layers = layers_of_blocks(model) if is_fp8 else {}
    out_of_reach = {each for module in model.modules() for each in activations_out_of_reach(module)}
    plans = [
        (name, module, *plan(module, disabled, fp8_layers.get(module, "") is None))
        for name, module in model.named_modules()
        if module in out_of_reach or not is_activation(module)
    ]
    fusions: list[Fusion] = []
    blocks, fused_of = set(blocks_of(inner)), {module: fused for _, module, fused, _ in plans}
    for name, module, fused, outcomes in plans:
        if reason := fp8_layers.get(module):
            outcomes["fp8"] = reason
        if module in blocks:
            outcomes |= (of_block := block_outcome(module, fused, disabled))
            outcomes |= attention_outcome(module, fused_of, disabled) if of_block else {}
        obstacle = None if fused is None else module_obstacle(module, model)
        if fused is None or obstacle:
            remove(module)
        else:
            fused.install()
        outcomes = {op: obstacle or reason for op, reason in outcomes.items()} | decode.install(module, disabled)
        fusions += (Fusion(op=op, module=name, reason=reason) for op, reason in outcomes.items())
    mark(model, "linear_cross_entropy" not in disabled)
    vars(inner)[OPTIONS] = disabled, is_fp8
    fusions.sort(key=lambda fusion: (*FUSIONS, "fp8").index(fusion.op))
    return PatchReport(
        architecture=type(inner.config).__name__.removesuffix("Config"),
        replaced=tuple(fusion for fusion in fusions if fusion.reason is None),
        left=tuple(fusion for fusion in fusions if fusion.reason is not None),
    )


def remove(module: nn.Module) -> None:
    uninstall(module)
    vars(module).pop(FP8_MARK, None)


def block_outcome(block: nn.Module, fused: FusedForward | None, disabled: frozenset[str]) -> Outcomes:
    """Nothing for a block that is not on a GPU, or has no linear layer."""
    layers = [each for each in block.modules() if isinstance(each, nn.Linear)]
    device = next((each.device for layer in layers for each in layer.parameters()), torch.device("cpu"))
    # Autocast may yet make the products 16-bit.
    reason = projections.product_refusal(device, torch.bfloat16) if layers else "it has no products"
    if reason is not None and device.type != "cuda":
        return {}
    if not isinstance(fused, RewrittenForward) or fused.deferring is None:
        reason = reason or "its forward has a loop, a context, an in-place layer or another library's wrapper"
    if not any(map(is_bare, layers)):
        reason = reason or "its layers have hooks"
    return {"block": SWITCHED_OFF if "block" in disabled else reason}


def attention_outcome(
    block: nn.Module, fused_of: dict[nn.Module, FusedForward | None], disabled: frozenset[str]
) -> Outcomes:
    """Nothing for a block that does not call transformers' attention interface."""
    if not disabled.isdisjoint(("attention", "block")):
        return {"attention": SWITCHED_OFF}
    for module in block.modules():
        if isinstance(fused := fused_of.get(module), RewrittenForward) and fused.deferring and fused.deferring.attends:
            return {"attention": attention.refusal(module, next(block.parameters()).device)}
    return {}


def activations_out_of_reach(module: nn.Module) -> Iterator[nn.Module]:
    """Those that its forward does not call by name, so that they need a fused forward of their own."""
    for name, child in module.named_children():
        # transformers has a few instances that all models share.
        if (
            not is_activation(child)
            or has_interface(module)
            or any(child is each for each in vars(activations).values())
        ):
            continue
        methods = [(each, method) for each, method in vars(type(module)).items() if inspect.isfunction(method)]
        callers = {each for each, method in methods if name in inspect.unwrap(method).__code__.co_names} - {"__init__"}
        if isinstance(module, nn.Sequential) or (callers and "forward" not in callers):
            yield child


def patch_module(module: nn.Module, disabled: frozenset[str]) -> None:
    """For a copy of one that was patched."""
    fused, _ = plan(module, disabled, FP8_MARK in vars(module))
    if fused is not None:
        fused.install()
    decode.install(module, disabled)


def plan(module: nn.Module, disabled: frozenset[str], is_fp8: bool) -> tuple[FusedForward | None, Outcomes]:
    """The first kind of fusion that knows the module, and what the report says of it."""
    left: Outcomes = {}
    for kind in [Fp8Linear] if is_fp8 else kinds_for(module, disabled):
        try:
            fused = kind(module, disabled)
        except Unrecognized as error:
            if kind is FusedNorm and (op := resemblance(module)):
                left[op] = SWITCHED_OFF if op in disabled else str(error)
            continue
        outcomes = left | fused.outcomes()
        return fused if fused.has_work() else None, outcomes
    return None, left


def kinds_for(module: nn.Module, disabled: frozenset[str]) -> Iterator[type[FusedForward]]:
    forward = inspect.getattr_static(type(module), "forward")
    if not inspect.isfunction(forward):
        return
    if is_activation(module):
        yield FusedActivation
    elif not module._modules:
        yield FusedNorm
    if not origin(forward).startswith("torch."):
        yield from (FusedLoss, FusedExperts)
        if module._modules and "gated_activation" not in disabled:
            yield FusedMlp
        yield RewrittenForward


def module_obstacle(module: nn.Module, model: nn.Module) -> str | None:
    if not takes_entry(module):
        return "its forward was replaced on the instance"
    for device, dtype in kinds_of_data(module) or kinds_of_data(model, first=True):
        if reason := refusal(device, dtype):
            return f"{dtype} on {device} is not served: {reason}"
    return None


def kinds_of_data(module: nn.Module, first: bool = False) -> dict[tuple[torch.device, torch.dtype], None]:
    found: dict[tuple[torch.device, torch.dtype], None] = {}
    for owner in module.modules():
        for weight in () if is_offloaded(owner) else owner.parameters(recurse=False):
            # A quantized weight says nothing of the dtype of the data.
            dtype = weight.dtype if weight.is_floating_point() and weight.element_size() > 1 else torch.float32
            found[weight.device, dtype] = None
        if first and found:
            break
    return found
