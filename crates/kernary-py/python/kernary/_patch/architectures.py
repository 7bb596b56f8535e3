"""What differs between the supported architectures, as one row each."""

import sys
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Architecture:
    """Strings name attributes of transformers' modules or config. The defaults are Llama's."""

    name: str
    """The prefix of its classes, as in `LlamaMLP`."""

    norm_eps: str = "variance_epsilon"
    norm_offset: float = 0.0
    norm_casting: Literal["llama", "gemma"] = "llama"

    gate: str = "gate_proj"
    up: str | None = "up_proj"
    """None where `gate` gives both halves."""
    activation: str = "act_fn"

    # A block is two branches, each `x + multiplier * after(inner(before(x)))`.
    before_attention: str | None = "input_layernorm"
    after_attention: str | None = None
    before_mlp: str | None = "post_attention_layernorm"
    after_mlp: str | None = None
    residual_multiplier: str | None = None

    logit_divisor: str | None = None
    logit_softcap: str | None = None

    @property
    def source(self) -> str:
        """The Python module that defines its classes."""
        folder = self.name.lower()
        return f"transformers.models.{folder}.modeling_{folder}"

    def member(self, suffix: str) -> Any:
        """One of its classes."""
        return getattr(sys.modules[self.source], self.name + suffix)


ARCHITECTURES = (
    Architecture("Granite", residual_multiplier="residual_multiplier", logit_divisor="logits_scaling"),
    Architecture("Llama"),
    Architecture("Mistral"),
    Architecture("Qwen2"),
    Architecture("Qwen3"),
    Architecture(
        "Gemma2",
        norm_eps="eps",
        norm_offset=1.0,
        norm_casting="gemma",
        after_attention="post_attention_layernorm",
        before_mlp="pre_feedforward_layernorm",
        after_mlp="post_feedforward_layernorm",
        logit_softcap="final_logit_softcapping",
    ),
    Architecture(
        "Phi3",
        gate="gate_up_proj",
        up=None,
        activation="activation_fn",
        after_attention="resid_attn_dropout",
        after_mlp="resid_mlp_dropout",
    ),
    Architecture(
        "Olmo2",
        norm_casting="gemma",
        before_attention=None,
        after_attention="post_attention_layernorm",
        before_mlp=None,
        after_mlp="post_feedforward_layernorm",
    ),
)


def architecture_of(cls: type) -> Architecture:
    """The row of a model's class or of one of its bases."""
    sources = {base.__module__ for base in cls.__mro__}
    for architecture in ARCHITECTURES:
        if architecture.source in sources:
            return architecture
    known = ", ".join(architecture.name for architecture in ARCHITECTURES)
    raise ValueError(
        f"patch: `model` is a {cls.__module__}.{cls.__qualname__}, but needs to be one of transformers' own {known} "
        "models. Other models can call kernary.nn and kernary.functional."
    )
