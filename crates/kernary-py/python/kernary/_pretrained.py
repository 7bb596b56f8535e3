"""A transformers model from a folder with FP6 weights.

transformers renames, ties and merges tensors as it loads them, by rules of each architecture. So it is given a
placeholder of one element for each FP6 weight, and whichever layer ends up holding that is replaced.
"""

import warnings
from collections import defaultdict
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from kernary._checkpoint import Checkpoint
from kernary._quantize import is_replaceable, replace_layers


def from_pretrained(
    model_class: type,
    folder: str | PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    ignore_activations: bool = False,
) -> Any:
    """The model in `folder`, from `kernary quantize` or AMD Quark, with an `nn.Fp6Linear` for each FP6 weight.

    `model_class` is one of transformers', such as `AutoModelForCausalLM`. `dtype` is that of all other tensors and of
    the activations, by default the config's. `ignore_activations` takes a checkpoint that asks for quantized
    activations too. An FP6 weight that the model does not use as a plain linear layer's is widened, with a warning.

    Here `folder` is what `kernary quantize` made of a Llama:

    >>> from transformers import AutoModelForCausalLM
    >>> model = kernary.from_pretrained(AutoModelForCausalLM, folder)
    >>> isinstance(model.model.layers[0].mlp.up_proj, kernary.nn.Fp6Linear)
    True
    """
    import transformers

    if not (isinstance(model_class, type) and hasattr(model_class, "from_pretrained")):
        raise TypeError(f"from_pretrained: `model_class` is {model_class!r}, but must be a model class of transformers")
    if dtype not in (None, torch.float32, torch.float16, torch.bfloat16):
        raise ValueError(f"from_pretrained: `dtype` is {dtype!r}, but must be torch.float32, float16 or bfloat16")
    checkpoint, device = Checkpoint(folder, ignore_activations), torch.device(device)
    if not Path(folder, "config.json").is_file():
        raise ValueError(f"{folder}: is not a folder with a config.json; for a lone file, use `load_checkpoint`")
    config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    # Otherwise transformers would look for Quark.
    vars(config).pop("quantization_config", None)
    dtype = dtype or config.dtype or torch.float32
    concrete: Any = model_class
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            skeleton = concrete.from_config(config)
        concrete, config = type(skeleton), skeleton.config
    if not isinstance(config, concrete.config_class):
        raise ValueError(f"{folder}: holds a {config.model_type} model, which {concrete.__name__} is not for")
    has_settings = Path(folder, "generation_config.json").exists()
    generation = transformers.GenerationConfig
    settings = generation.from_pretrained(folder) if has_settings else generation.from_model_config(config)

    def build(tensors: dict[str, Tensor]) -> tuple[Any, set[str]]:
        """The model, and the tensors that it has no use for."""
        model, outcome = concrete.from_pretrained(
            None, config=config, state_dict=tensors, dtype=dtype, generation_config=settings, output_loading_info=True
        )
        if missing := outcome["missing_keys"]:
            raise ValueError(f"{folder}: has no `{min(missing)}`, which {concrete.__name__} needs")
        return model, set(outcome["unexpected_keys"])

    plain = {name: checkpoint.tensor(name) for name in checkpoint.plain}
    placeholders = {
        name: torch.full((), torch.nan, dtype=dtype, device="cpu").expand(entry.original_shape)
        for name, entry in checkpoint.fp6.items()
    }
    model, unused = build(plain | placeholders)
    holders = _holders(model, checkpoint, placeholders)
    if others := sorted(placeholders.keys() - holders.keys() - unused):
        message = f"{folder}: {len(others)} FP6 weights, such as `{others[0]}`, are not those of plain linear layers"
        warnings.warn(f"{message} in {concrete.__name__}, so they are held in {dtype}", stacklevel=2)
        del model
        model, _ = build(plain | placeholders | {name: _widened(checkpoint, name, dtype) for name in others})
    layers = {at: checkpoint.layer(name, device)._in_place_of(model.get_submodule(at)) for name, at in holders.items()}
    replace_layers(model, layers)
    model.config.name_or_path = model.name_or_path = str(folder)
    return model.to(device)


def _holders(model: torch.nn.Module, checkpoint: Checkpoint, placeholders: dict[str, Tensor]) -> dict[str, str]:
    """For each FP6 weight that a layer can take as it is, the name of that layer."""
    from transformers.pytorch_utils import Conv1D

    by_address = defaultdict(list)
    for name, tensor in model.state_dict().items():
        by_address[tensor.data_ptr()].append(name)
    # T5 reads the weights of the layers that it lists here.
    kept_wide = set(getattr(model, "_keep_in_fp32_modules", None) or ())
    holders = {}
    for name, placeholder in placeholders.items():
        uses = by_address[placeholder.data_ptr()]
        if len(uses) == 1 and uses[0].endswith(".weight") and kept_wide.isdisjoint(uses[0].split(".")):
            holder = uses[0].removesuffix(".weight")
            layer = model.get_submodule(holder)
            is_linear = type(layer) is (Conv1D if checkpoint.fp6[name].was_transposed else torch.nn.Linear)
            if is_linear and model.get_parameter(uses[0]).shape == placeholder.shape and is_replaceable(model, holder):
                holders[name] = holder
    return holders


def _widened(checkpoint: Checkpoint, name: str, dtype: torch.dtype) -> Tensor:
    weight = checkpoint.layer(name, torch.device("cpu")).dequantize().to(dtype)
    return weight.T.contiguous() if checkpoint.fp6[name].was_transposed else weight
