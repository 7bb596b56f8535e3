"""Patching a model that accelerate has already prepared for mixed precision."""

from types import MethodType
from typing import Any

from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager
from torch import nn

from kernary._patch import PatchReport, patch

INNER = "_original_forward"


def patch_within_autocast(model: nn.Module, accelerator: Any, options: dict[str, Any]) -> PatchReport:
    """accelerate's wrapper holds the forward that it found, and would hide the fused loss. So it is made anew."""
    wrapped: list[Any] = [module for module in model.modules() if is_wrapped_method(module)]
    for module in wrapped:
        module.forward = vars(module).pop(INNER)
    try:
        return patch(model, **options)
    finally:
        for module in wrapped:
            autocast = get_mixed_precision_context_manager(accelerator.native_amp, accelerator.autocast_handler)
            vars(module)[INNER] = module.forward
            module.forward = MethodType(convert_outputs_to_fp32(autocast(module.forward.__func__)), module)


def is_wrapped_method(module: nn.Module) -> bool:
    """Whether accelerate's is the outermost wrapper, and holds a method."""
    code = getattr(module.forward, "__code__", None)
    return isinstance(vars(module).get(INNER), MethodType) and code is convert_outputs_to_fp32(id).__code__
