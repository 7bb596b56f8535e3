"""Which models get kernary's head from a trainer that goes around their forward. A copy of a model keeps its mark."""

from torch import nn

MARK = "_kernary_fuses_head"


def mark(model: nn.Module, is_fused: bool) -> None:
    for module in model.modules():
        if is_fused and hasattr(type(module), "get_output_embeddings"):
            vars(module)[MARK] = True
        else:
            vars(module).pop(MARK, None)


def fuses_head(model: object) -> bool:
    """A `PeftModel` answers for the model that it holds."""
    return getattr(model, MARK, False)
