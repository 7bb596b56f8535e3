"""Telling in a config how layers round their inputs, which their tensors do not say."""

import json
from collections import Counter
from typing import Any

from kernary import _native
from kernary.nn._fp6 import Fp6Layer, ScaleRule


def with_activations(config: str, layers: dict[str, Fp6Layer], packed: dict[str, Fp6Layer], rule: ScaleRule) -> str:
    """`config`, with the commonest scheme of the `packed` layers as its global one, and the other layers by name."""
    rounding = [name for name, layer in layers.items() if layer.activations]
    if not rounding:
        return config
    fields = json.loads(config)
    for name in rounding:
        if not (name in packed and layers[name].has_block_scales and fields["quant_method"] == "quark"):
            raise ValueError(
                f"save_pretrained: `{name}` has `activations`, but a config can say that only of a layer with block "
                "scales and a multiple of 32 inputs, in a model of such layers; set it to None"
            )

    def described(format: Any, activations: Any) -> object:
        return json.loads(_native.Checkpoint.describe(format, rule, [], activations))["global_quant_config"]

    schemes = {name: (layer.format, layer.activations) for name, layer in packed.items()}
    [(usual, _)] = Counter(schemes.values()).most_common(1)
    fields["global_quant_config"] = described(*usual)
    fields["layer_quant_config"] = {name: described(*scheme) for name, scheme in schemes.items() if scheme != usual}
    return json.dumps(fields)
