"""The hooks that transformers calls. Importing this registers them."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from transformers.quantizers import auto
from transformers.quantizers.base import HfQuantizer
from transformers.utils import import_utils
from transformers.utils.quantization_config import QuantizationConfigMixin, QuarkConfig

from kernary import _backend, _config
from kernary._native import UnsupportedError
from kernary._transformers import Options, saving
from kernary._transformers.device_map import refuse_offloading
from kernary.nn._fp6 import ScaleRule

if TYPE_CHECKING:
    from kernary._transformers.placeholders import Filling

_BYTES_PER_WEIGHT = 6.5 / 8
"""A layer holds its block scales twice, once among the codes. Channel scales take less from 64 columns on."""


@auto.register_quantization_config("kernary")
class Fp6Config(QuantizationConfigMixin):
    """A `quantization_config` as it is stored, which the native reader checks, and `from_pretrained`'s options.

    It has the name of the public class, which transformers then takes beside an FP6 checkpoint, with a warning.
    """

    quant_method: Any

    def __init__(self, kernary_options: Options | None = None, **stored: Any) -> None:
        self.quant_method = "kernary"
        self.options, self.stored = Options(*kernary_options or ()), stored

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": self.quant_method} | self.stored

    def get(self, key: str, default: object = None) -> object:
        """transformers takes the one in a `config` that it is given for a dict."""
        return self.to_dict().get(key, default)


class _QuarkConfigs:
    """Where Quark is not installed, its FP6 checkpoints are kernary's to load, and the rest still ask for Quark."""

    @staticmethod
    def from_dict(stored: dict[str, Any]) -> Any:
        return (Fp6Config if '"fp6_' in json.dumps(stored) else QuarkConfig)(**stored)


if not import_utils.is_quark_available():
    auto.AUTO_QUANTIZATION_CONFIG_MAPPING["quark"] = _QuarkConfigs


@auto.register_quantizer("kernary")
class Fp6Quantizer(HfQuantizer):
    """Loads and saves the files of `kernary quantize`, and quantizes others as they load."""

    quantization_config: Any

    def __init__(self, quantization_config: Any, scale_rule: ScaleRule | None = None, **kwargs: Any) -> None:
        super().__init__(quantization_config, **kwargs)
        if not self.pre_quantized:
            self.quantization_config = _config.Fp6Config._from_dict(quantization_config.to_dict())
        self._scale_rule = scale_rule
        self._filling: Filling | None = None

    def validate_environment(self, device_map: object = None, **_: object) -> None:
        """transformers calls this again with the map that it makes of "auto", before it reads a weight."""
        if not isinstance(device_map, dict):
            return
        refuse_offloading(device_map)
        if isinstance(self.quantization_config, _config.Fp6Config):
            for place in set(device_map.values()):
                if reason := _backend.refusal(torch.device(place), torch.float32):
                    raise UnsupportedError(
                        f"from_pretrained: `device_map` has {place}, which cannot quantize: {reason}"
                    )

    def update_tp_plan(self, config: Any) -> Any:
        if getattr(config, "distributed_config", None) is not None:
            raise ValueError(
                "from_pretrained: `distributed_config` or `tp_plan` is given, but FP6 layers cannot be sharded; "
                "spread the model by `device_map`"
            )
        return config

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        return _BYTES_PER_WEIGHT if self._filling and param_name in self._filling.planned else param.element_size()

    def adjust_max_memory(self, max_memory: dict[Any, Any]) -> dict[Any, Any]:
        assert self._filling is not None
        working = self._filling.working_bytes()
        return {place: max(size - working, 0) for place, size in max_memory.items()}

    def preprocess_model(self, model: Any, dtype: object = None, **kwargs: Any) -> None:
        """Unlike the base, this does not set `is_quantized`, under which transformers refuses to cast or compile."""
        from kernary._transformers.loading import Loading
        from kernary._transformers.quantizing import Quantizing

        config = self.quantization_config
        if not self.pre_quantized:
            self._filling = Quantizing(model, config)
            return
        if not kwargs["checkpoint_files"]:
            raise ValueError("from_pretrained: an FP6 model loads from its folder, and not from a `state_dict`")
        # Activations have a rule of their own.
        of_weights = (config.stored.get("global_quant_config") or {}).get("weight") or config.stored
        files, was_floor = [Path(file) for file in kwargs["checkpoint_files"]], '"floor"' in json.dumps(of_weights)
        self._filling = Loading(model, files, config.options, "floor" if was_floor else None)
        # Only then does transformers cast the tensors that it renames, and show each one to `get_quantize_ops`.
        self.pre_quantized = False

    def update_weight_conversions(self, weight_conversions: list[Any]) -> list[Any]:
        return self._filling.adapt(weight_conversions) if self._filling else weight_conversions

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return self._filling is not None

    def get_quantize_ops(self) -> Any:
        return self._filling

    def postprocess_model(self, model: Any, **kwargs: Any) -> None:
        assert self._filling is not None
        filling, self._filling = self._filling, None
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        if filling.finish():
            model.hf_quantizer._describe(model)

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor] | None, dict[str, str]]:
        # `save_pretrained` puts our answer in place of its `state_dict` argument, without showing us that. It may be a
        # user's averaged weights, or what Trainer has gathered from the ranks.
        given = sys._getframe(1).f_locals.get("state_dict")
        saves_adapter_alone = getattr(model, "_hf_peft_config_loaded", False)
        plan = None if saves_adapter_alone else self._describe(model)
        if plan is None:
            return given, {}
        # transformers would give the tensors their old names and shapes, with no regard for scales or packing. Trainer
        # too resumes only from the model's own names.
        model._weight_conversions = []
        return plan.tensors(model.state_dict() if given is None else dict(given)), plan.notes()

    def _describe(self, model: Any) -> saving.Plan | None:
        """Makes the config tell of the layers that the model has now."""
        plan = saving.Plan.of(model, self._scale_rule)
        if plan is None:
            vars(model.config).pop("quantization_config", None)
        else:
            model.config.quantization_config = self.quantization_config = Fp6Config(**json.loads(plan.config))
        return plan

    def _dequantize(self, model: Any, dtype: object = None) -> Any:
        from kernary._quantize import dequantize

        dequantize(model)
        return model if dtype in (None, model.config.dtype) else model.to(dtype)

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        return True

    @property
    def is_compileable(self) -> bool:
        return True
