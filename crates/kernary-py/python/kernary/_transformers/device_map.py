"""FP6 layers under a `device_map`."""

from typing import Any

import torch


def refuse_offloading(device_map: dict[str, Any]) -> None:
    """accelerate would fetch a layer's tensors for each call as they are, but each device packs codes its own way."""
    # Beside another device, "cpu" is to accelerate where weights wait, and not where they are used.
    stores = ("disk", "cpu") if set(device_map.values()) - {"cpu", "disk"} else ("disk",)
    for name, place in device_map.items():
        if place in stores:
            raise ValueError(
                f"from_pretrained: `device_map` offloads {f'`{name}`' if name else 'the model'} to {place!r}, but an "
                "FP6 model must stay on the devices that run it; give it more GPUs or `max_memory`, or load it all "
                'with `device_map="cpu"`'
            )


def take_hook(layer: torch.nn.Module) -> Any:
    """Removes and returns the hook that moves the inputs of `layer` to its device, if it has one."""
    if (hook := vars(layer).get("_hf_hook")) is not None:
        from accelerate.hooks import remove_hook_from_module

        remove_hook_from_module(layer)
    return hook


def give_hook(layer: Any, hook: Any) -> None:
    if hook is not None:
        from accelerate.hooks import add_hook_to_module

        # It knows tied weights by addresses that they may have left, and that an FP6 layer's tensors may have now.
        hook.tied_params_map = None
        home = layer.packed.device
        add_hook_to_module(layer, hook)
        # The hook moves buffers as they are, but each device packs codes its own way.
        if (wanted := layer.packed.device) != home:
            layer.packed, layer.scales = layer.packed.to(home), layer.scales.to(home)
            layer.to(wanted)
