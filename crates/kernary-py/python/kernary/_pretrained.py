"""A transformers model from a folder with FP6 weights."""

from importlib.util import find_spec
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from kernary._checkpoint import Checkpoint
from kernary._transformers import Options


def from_pretrained(
    model_class: type,
    folder: str | PathLike[str],
    *,
    device: torch.device | str = "cpu",
    dtype: torch.dtype | None = None,
    ignore_activations: bool = False,
) -> Any:
    """The model in `folder`, from `kernary quantize`, `save_pretrained` or AMD Quark, with its FP6 layers.

    It is the class's own `from_pretrained`, but that a missing tensor is an error and that Quark is never used.
    `model_class` is one of transformers', such as `AutoModelForCausalLM`. `dtype` is that of all other tensors and of
    the activations, by default the config's. A bad file is a `ValueError`, and the folder's own code is never run.

    Layers round their inputs to MXFP6 or MXFP8 where the config asks, and other quantized activations are an error.
    `ignore_activations` takes the weights alone, whatever the config asks.

    The weights of linear layers and of experts are never held in 16 bits. An FP6 weight that the model uses in another
    way is widened, with a warning: that of an embedding or of a subclass of `Linear`, or other tensors that
    transformers merges or splits.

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
    checkpoint = Checkpoint(folder, ignore_activations)
    entry_point = checkpoint.files[0]
    if not Path(folder, "config.json").is_file():
        raise ValueError(f"{folder}: is not a folder with a config.json; for a lone file, use `load_checkpoint`")
    if Path(folder, "adapter_config.json").exists() and not checkpoint.has_adapter:
        raise ValueError(
            f"{folder}: has adapter_config.json, but no adapter_model.safetensors; copy that from the original "
            "model's folder, or remove adapter_config.json to go without the adapter"
        )
    if checkpoint.has_adapter and not find_spec("peft"):
        raise ValueError(f"{folder}: has an adapter, which takes the package peft; install that")
    config: Any = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    stored = vars(config).pop("quantization_config", None) or {}
    dtype = dtype or config.dtype or torch.float32
    concrete: Any = model_class
    if not issubclass(model_class, transformers.PreTrainedModel):
        with torch.device("meta"):
            skeleton = concrete.from_config(config)
        concrete, config = type(skeleton), skeleton.config
    if not isinstance(config, concrete.config_class):
        raise ValueError(f"{folder}: holds a {config.model_type} model, which {concrete.__name__} is not for")
    options = {"quant_method": "kernary", "kernary_options": Options(ignore_activations, str(device), is_strict=True)}
    config.quantization_config, config.transformers_weights = stored | options, entry_point.name
    model, outcome = concrete.from_pretrained(
        str(folder), config=config, dtype=dtype, trust_remote_code=False, output_loading_info=True
    )
    if missing := outcome["missing_keys"]:
        raise ValueError(f"{folder}: has no `{min(missing)}`, which its adapter needs")
    del model.config.transformers_weights
    return model.to(device)
