"""Switches one transformers model to the fused ops, and back."""

from torch import nn

from .report import Fusion, PatchReport

__all__ = ["Fusion", "PatchReport", "patch", "unpatch"]


def patch(model: nn.Module) -> PatchReport:
    """Makes `model` use the fused norms, residual adds, gated activation, RoPE and loss.

    `model` is a Granite, Llama, Mistral, Qwen2, Qwen3, Gemma 2, Phi-3 or OLMo 2 from transformers, or a wrapper of one
    such as a `PeftModel`. Only this instance changes, and its classes, parameters and checkpoints do not. A fusion
    that would bypass a hook, an adapter or an unknown forward is left out, as is one on a device that is not served.
    The report says which and why. Patching again reviews every fusion.

    Raises:
        TypeError: `model` holds no transformers model.
        ValueError: its architecture is not one of those above.

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> model = LlamaForCausalLM(LlamaConfig(vocab_size=8, hidden_size=64, intermediate_size=8, num_hidden_layers=1))
    >>> report = kernary.patch(model)
    >>> "linear_cross_entropy" in [fusion.op for fusion in report.replaced]
    True
    >>> kernary.unpatch(model)
    """
    require_module("patch", model)
    # transformers is optional, and both it and torch's compiler are slow to import.
    from .model import patch_model

    return patch_model(model)


def unpatch(model: nn.Module) -> None:
    """Undoes `patch`, as in its example. It does nothing to a model that is not patched."""
    require_module("unpatch", model)
    from .forward import uninstall

    for module in model.modules():
        uninstall(module)


def require_module(caller: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller}: `model` is a {type(model).__name__}, but needs to be a torch.nn.Module")
