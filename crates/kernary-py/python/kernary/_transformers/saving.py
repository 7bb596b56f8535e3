"""What `save_pretrained` writes for a model with FP6 layers: the files of `kernary quantize`."""

import json
from collections import Counter
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from kernary import _native
from kernary._ops import fp6
from kernary._transformers.activations import with_activations
from kernary.nn._fp6 import STATE_ENTRIES, Format, Fp6Layer, ScaleRule


@dataclass
class Plan:
    """A config has one variant, and a file no padding. A layer that does not fit is saved as its state dict."""

    layers: dict[str, Fp6Layer]
    packed: dict[str, Fp6Layer]
    config: str

    @classmethod
    def of(cls, model: torch.nn.Module, scale_rule: ScaleRule | None) -> Self | None:
        modules = dict(model.named_modules(remove_duplicate=False))
        layers = {name: layer for name, layer in modules.items() if isinstance(layer, Fp6Layer)}
        if not layers:
            return None
        [(variant, _)] = Counter(map(_variant, layers.values())).most_common(1)
        format, in_blocks = variant
        step = fp6.BLOCK if in_blocks else 4
        packed = {name: layer for name, layer in layers.items() if _variant(layer) == variant or layer.activations}
        packed = {name: layer for name, layer in packed.items() if layer.in_features % step == 0}
        matrices = (name for name, module in modules.items() if _is_matrix(getattr(module, "weight", None)))
        left = [name for name in matrices if name not in packed]
        config = _native.Checkpoint.describe(format, (scale_rule or "even") if in_blocks else None, left)
        return cls(layers, packed, with_activations(config, layers, packed, scale_rule or "even"))

    def tensors(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        """`state` as it is written, changed in place."""
        for name, layer in self.layers.items():
            codes, scales, tag = (f"{name}.{entry}" for entry in STATE_ENTRIES)
            # DeepSpeed gathers parameters and buffers alone.
            if codes not in state:
                own = layer.state_dict(prefix=f"{name}.")
                state |= {entry: own[entry] for entry in (codes, scales, tag)}
            if problem := layer._misfit(state[codes], state.get(tag), state.get(scales)):
                raise ValueError(f"save_pretrained: in `state_dict`, {name}.{problem}")
            if name in self.packed:
                del state[tag]
                state[f"{name}.weight"] = fp6.as_in_files(state.pop(codes)).cpu()
                state[f"{name}.weight_scale"] = state.pop(scales).to("cpu", copy=True)
        return state

    def notes(self) -> dict[str, str]:
        transposed = [f"{name}.weight" for name, layer in self.packed.items() if layer._is_transposed]
        notes = {"transposed_weights": json.dumps(transposed)} if transposed else {}
        return notes | {"quantization_config": self.config}


def _variant(layer: Fp6Layer) -> tuple[Format, bool]:
    return layer.format, layer.has_block_scales


def _is_matrix(weight: object) -> bool:
    return isinstance(weight, Tensor) and weight.dim() >= 2
