"""What a user gives to transformers' `from_pretrained` to quantize a model as it loads."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, fields
from typing import Any, ClassVar, Self

from kernary._quantize import patterns_of
from kernary.nn._fp6 import Format, ScaleRule, Scales, check_scheme


# transformers asks for no base class, and importing kernary must not import it.
@dataclass(kw_only=True)
class Fp6Config:
    """As the `quantization_config` of transformers' `from_pretrained`, it quantizes each weight as it is read.

    The options and the result are those of `quantize`, but the model is never held in floats. A `device_map` may name
    several devices, and may not offload to the CPU or the disk.

    Here `folder` is an empty one:

    >>> from transformers import LlamaConfig, LlamaForCausalLM
    >>> LlamaForCausalLM(LlamaConfig(hidden_size=64, intermediate_size=64, num_hidden_layers=1)).save_pretrained(folder)
    >>> config = kernary.Fp6Config(format="e3m2", exclude=["*.mlp"])
    >>> model = LlamaForCausalLM.from_pretrained(folder, quantization_config=config)
    >>> model.model.layers[0].self_attn.q_proj.format
    'e3m2'
    """

    quant_method: ClassVar[str] = "kernary"

    format: Format = "e2m3"
    scales: Scales = "block"
    scale_rule: ScaleRule | None = None
    exclude: Iterable[str] = ()

    def __post_init__(self) -> None:
        check_scheme("Fp6Config", self.format, self.scales, self.scale_rule)
        self.exclude = patterns_of(self.exclude)

    def to_dict(self) -> dict[str, Any]:
        """`from_pretrained` takes this too."""
        return {"quant_method": self.quant_method} | asdict(self)

    @classmethod
    def _from_dict(cls, given: dict[str, Any]) -> Self:
        known = [field.name for field in fields(cls)]
        if unknown := given.keys() - {"quant_method", *known}:
            raise ValueError(f"from_pretrained: `quantization_config` has {min(unknown)!r}, but may have only {known}")
        return cls(**{name: given[name] for name in known if name in given})
