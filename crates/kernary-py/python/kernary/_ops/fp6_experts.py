"""A mixture of experts with frozen FP6 weights. Its backward pass widens them for the time of one call."""

from typing import Any

import torch
from torch import Tensor

from kernary._ops import fp6
from kernary._ops.declared import Declaration, schema
from kernary._ops.experts import experts_backward, save
from kernary._ops.operator import Context, Gradients, Run, dense_like, operator

LAYERS = ("gate_up", "down")
"""The prefixes of the slots and options that each of the two has."""
_DECLARED = Declaration("fp6_experts")
_DESCRIPTION = {"format": "str", "shape": "SymInt[]", "packing": "str"}
_OPTIONS = [f"{kind} {layer}_{name}" for layer in LAYERS for name, kind in _DESCRIPTION.items()]


def _take_description(options: dict[str, Any], layer: str) -> dict[str, Any]:
    return {name: options.pop(f"{layer}_{name}") for name in _DESCRIPTION}


@operator(
    schema(
        _DECLARED.schema(_DECLARED.inputs),
        ["bool keeps_hidden", *_OPTIONS, *_DECLARED.schema(_DECLARED.options)],
        "(Tensor, Tensor?)",
    )
)
def fp6_experts(run: Run, *tensors: Tensor | None, keeps_hidden: bool, **slots: Any) -> tuple[Tensor, Tensor | None]:
    slots.update(zip(_DECLARED.inputs, tensors, strict=True))
    x, outputs = slots["x"], slots["down_shape"][1] * (1 if slots["gate"] == "none" else 2)
    y, hidden = dense_like(x), x.new_empty((*slots["top_k_index"].shape, outputs)) if keeps_hidden else None
    for layer in LAYERS:
        slots[f"{layer}_proj"] = slots[f"{layer}_proj"], *_take_description(slots, layer).values()
        # A packed weight has its own copy of block scales.
        if fp6.are_block_scales(slots[f"{layer}_scales"]):
            del slots[f"{layer}_scales"]
    run("fp6_experts", y=y, hidden=hidden, **slots)
    return y, hidden


def _gradients(ctx: Context, dy: Tensor | None, _: None) -> Gradients:
    if dy is None:
        return (None,) * len(_DECLARED.inputs)
    hidden, x, index, weights, first, second, first_scales, second_scales, *biases = ctx.saved_tensors
    options = {name: value for name, value in ctx.options.items() if name != "keeps_hidden"}

    def widened(layer: str, packed: Tensor, scales: Tensor, height: int) -> Tensor:
        matrix = fp6.fp6_dequantize(packed, scales, dtype=x.dtype, **_take_description(options, layer))
        return torch.unflatten(matrix, 0, (-1, height))

    stacks = (
        widened("gate_up", first, first_scales, hidden.shape[2]),
        widened("down", second, second_scales, x.shape[1]),
    )
    needs = ctx.needs_input_grad
    options |= {"wanted": [*needs[:5], *needs[7:9]], "autocast": None, "transposed": False}
    gradients = experts_backward(dy, hidden, x, index, weights, *stacks, *biases, **options)
    return *gradients[:5], None, None, *gradients[5:]


fp6_experts.differentiate(save, _gradients)
