"""The steps of `generate` after the prompt, as replays of one CUDA graph.

`generate` keeps its own loop, prompt and cache. A graph lasts for one call, since nothing tells when a weight or an
adapter has changed.
"""

import inspect
import sys
import threading
from functools import lru_cache, partial
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from torch.nn.modules import module as every_module
from transformers.cache_utils import DynamicCache, StaticCache
from transformers.modeling_outputs import CausalLMOutputWithPast

from .caches import DynamicStep, StaticStep
from .forward import DECODE_METHODS
from .guards import Function, is_own_forward, is_plain, origin
from .replay import IMPLEMENTATIONS, Step
from .report import SWITCHED_OFF, Outcomes

FEWEST_TOKENS = 4
"""A capture pays from so many on."""
STEPS: dict[type, type[DynamicStep | StaticStep]] = {DynamicCache: DynamicStep, StaticCache: StaticStep}
STEP_INPUTS = frozenset({"input_ids", "position_ids", "attention_mask", "past_key_values"})
STEP_OPTIONS = {"use_cache": True, "logits_to_keep": 1, "return_dict": True}


class _ThreadState(threading.local):
    decoder: "Decoder | None" = None
    """From the first of transformers' two questions to the second."""


_thread = _ThreadState()


def model_obstacle(model: Any) -> str | None:
    """Why no call of `generate` can be served."""
    config = model.config
    if type(model)._sample is not transformers.GenerationMixin._sample or config.get_text_config() is not config:
        return "it generates in its own way, or has parts other than text"
    if config.is_encoder_decoder or not (model._can_compile_fullgraph and model._supports_attention_backend):
        return "transformers does not say that it runs on a static cache with any attention"
    if asks_for_sdpa(type(model).__module__):
        return "its code may depend on which attention it has"
    return None if config._attn_implementation in IMPLEMENTATIONS else 'its attention is not "sdpa" or "kernary"'


@lru_cache
def asks_for_sdpa(module: str) -> bool:
    try:
        return '"sdpa"' in inspect.getsource(sys.modules[module])
    except (OSError, TypeError):
        return True


def is_unwatched(module: nn.Module) -> bool:
    """transformers' hooks for hidden states stay once they are set, and do nothing unless a call asks."""
    return (
        not (module.training or module._forward_pre_hooks)
        and all(origin(hook) == "transformers.utils.output_capturing" for hook in module._forward_hooks.values())
        and ("forward" not in vars(module) or is_own_forward(module, module.forward))
    )


def install(model: Any, disabled: frozenset[str]) -> Outcomes:
    """Nothing is said of a model that is not on a GPU."""
    if not issubclass(type(model), transformers.GenerationMixin):
        return {}
    for name in DECODE_METHODS:
        vars(model).pop(name, None)
    if "decode" not in disabled:
        vars(model).update(zip(DECODE_METHODS, [partial(has_own_step, model), partial(own_step, model)], strict=True))
    is_on_gpu = any(each.is_cuda for each in model.parameters())
    return {"decode": SWITCHED_OFF if "decode" in disabled else model_obstacle(model)} if is_on_gpu else {}


def has_own_step(model: Any, inputs: dict[str, Any], options: Any) -> bool:
    would_compile: bool = type(model)._valid_auto_compile_criteria(model, inputs, options)
    cache, device = inputs.get("past_key_values"), model.device
    is_served = (
        can_capture(device)
        and type(cache) in STEPS
        and not (getattr(cache, "offloading", False) or options.is_assistant or options.prefill_chunk_size)
        and options.compile_config is None
        and model._compiled_call_impl is None
        and not (every_module._global_forward_hooks or every_module._global_forward_pre_hooks)
        and model_obstacle(model) is None
        and all(map(is_unwatched, model.modules()))
        and all(is_plain(each) and each.device == device for each in model.parameters())
    )
    _thread.decoder = None
    if is_served:
        stock = type(model).get_compiled_call(model, None) if would_compile else model
        _thread.decoder = Decoder(model, stock, options.max_length)
    return is_served or would_compile


def own_step(model: Any, compile_config: Any) -> Any:
    decoder, _thread.decoder = _thread.decoder, None
    return decoder or type(model).get_compiled_call(model, compile_config)


def can_capture(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack()


class Decoder:
    """Stands for the model in one call of `generate`."""

    def __init__(self, model: Any, stock: Function, max_length: int) -> None:
        self.model, self.stock, self.max_length = model, stock, max_length
        self.step: Step | None = None
        self.has_given_up = False

    def __call__(self, **inputs: Any) -> Any:
        if not self.has_given_up and is_step(inputs):
            cache = inputs["past_key_values"]
            if self.step is None or not self.step.continues(inputs):
                # Its buffers can go as the new ones are made.
                self.step = None
                if type(cache) is StaticCache or self.max_length - cache.get_seq_length() >= FEWEST_TOKENS:
                    self.step = STEPS[type(cache)].start(self.model, inputs)
            if self.step is not None:
                logits: Any = self.step.run(inputs)
                return CausalLMOutputWithPast(logits=logits, past_key_values=cache)
        self.has_given_up, self.step = True, None
        return self.stock(**inputs)


def is_step(inputs: dict[str, Any]) -> bool:
    """Whether the call is for one more token of each sequence, and asks for nothing but logits."""
    tensors = inputs.get("input_ids"), inputs.get("position_ids")
    return (
        type(inputs.get("past_key_values")) in STEPS
        and all(type(each) is Tensor and each.shape[1:] == (1,) for each in tensors)
        and all(inputs.get(name, usual) is usual for name, usual in STEP_OPTIONS.items())
        and all(inputs[name] is None or inputs[name] is False for name in inputs.keys() - STEP_INPUTS - {*STEP_OPTIONS})
    )
