"""A linear layer whose weight takes six bits an element."""

import sys
from abc import ABC
from collections.abc import Callable
from types import MethodType
from typing import Any, ClassVar, Literal, Self, get_args

import torch
from torch import Tensor

from kernary import _backend, _dtypes
from kernary._ops import fp6
from kernary._trainable import Frozen
from kernary.nn._frozen import FrozenWeight, refuse_write

Format = Literal["e3m2", "e2m3"]
Scales = Literal["channel", "block"]
ScaleRule = Literal["even", "floor"]
Activations = tuple[Literal["e2m3", "e3m2", "e4m3", "e5m2"], ScaleRule]

_VERSION = 1
TAGS: dict[Format, list[int]] = {format: [_VERSION, *fp6.FORMATS[format]] for format in get_args(Format)}
"""A state dict's `format`."""
STATE_ENTRIES = ("codes", "scales", "format")
"""Those that stand for the weight."""


def check_scheme(op: str, format: Format, scales: Scales, scale_rule: ScaleRule | None = None) -> None:
    for name, found, known in [
        ("format", format, get_args(Format)),
        ("scales", scales, get_args(Scales)),
        ("scale_rule", scale_rule, (*get_args(ScaleRule), None)),
    ]:
        if found not in known:
            raise ValueError(f"{op}: `{name}` is {found!r}, but must be one of {list(known)}")
    if scale_rule is not None and scales != "block":
        raise ValueError(f"{op}: `scale_rule` is for block scales, so `scales` must be 'block', not {scales!r}")


def conv1d_class() -> Any:
    """GPT-2's linear layer, whose weight is `[K, N]`. Until transformers is imported, there is none."""
    return getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ())


def is_conv1d(layer: torch.nn.Module) -> bool:
    return isinstance(layer, conv1d_class())


def change_class(module: torch.nn.Module, kind: type[torch.nn.Module]) -> None:
    """accelerate's hooks keep the forward that they found, also once they are removed, so that changes too."""
    for name, held in vars(module).items():
        if isinstance(held, MethodType) and held.__func__ is type(module).forward:
            vars(module)[name] = MethodType(kind.forward, module)
    module.__class__ = kind


class Fp6Layer(torch.nn.Module):
    """All of `Fp6Linear` but the class of the layer that it passes for."""

    _dense_class: ClassVar[type[torch.nn.Module]] = torch.nn.Linear
    _is_transposed: ClassVar[bool] = False

    packed: Tensor
    """The codes in the arrangement of the device's kernels, or as they are on a device that has none."""
    scales: Tensor
    bias: torch.nn.Parameter | None
    round_activations = False
    """Lets a product round `x` to 8 bits where that is faster. Checkpoints do not store it."""
    activations: Activations | None = None
    """The MX format and the scale rule to which `x` is always rounded. A state dict does not store it."""
    _trained = True
    """Whether the weight would have trained when the model's parameters were as in `_frozen_then`."""
    _frozen_then = Frozen()

    def __new__(cls, *_: Any, **__: Any) -> Self:
        from kernary._transformers import watch_saving

        watch_saving()
        return super().__new__(cls)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        *,
        format: Format = "e2m3",
        scales: Scales = "block",
    ) -> None:
        # The dense class would make a weight.
        torch.nn.Module.__init__(self)
        check_scheme("Fp6Linear", format, scales)
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.register_buffer("packed", None, persistent=False)
        self.register_buffer("scales", fp6.unit_scales(out_features, in_features, scales == "block", device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self._dtype = zeros.dtype
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)
        self._store(self.scales.new_zeros(out_features, in_features, dtype=torch.uint8))

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A pickle of 0.1.0 has no dtype but its bias's.
        dtype = getattr(state["_parameters"]["bias"], "dtype", torch.float32)
        super().__setstate__({"_dtype": dtype} | state)  # type: ignore[no-untyped-call]

    @classmethod
    def from_linear(
        cls,
        linear: Any,
        *,
        format: Format = "e2m3",
        scales: Scales = "block",
        scale_rule: ScaleRule | None = None,
    ) -> Self:
        """Rounds the weight of `linear`, on its device, and shares its bias. Blocks' default rule is `"even"`."""
        check_scheme("Fp6Linear", format, scales, scale_rule)
        rule = (scale_rule or "even") if scales == "block" else None
        weight = linear.weight.compute() if isinstance(linear.weight, FrozenWeight) else linear.weight.detach()
        weight = weight.T.contiguous() if is_conv1d(linear) else weight
        return cls._of_codes(*fp6.quantize(weight, format, rule), format)._in_place_of(linear)

    @classmethod
    def _of_codes(cls, codes: Tensor, scales: Tensor, format: Format) -> Self:
        layer = cls(codes.shape[1], codes.shape[0], bias=False, device="meta", format=format)
        layer.scales = scales
        layer._store(codes)
        return layer

    def _in_place_of(self, linear: Any) -> Self:
        self.bias, self._dtype = linear.bias, linear.weight.dtype
        if isinstance(linear, Fp6Layer):
            self._trained, self._frozen_then = linear._trained, linear._frozen_then
        else:
            self._trained = linear.weight.requires_grad
        # Such as Conv1D's sizes, and the marks that models leave on their layers.
        vars(self).update({name: value for name, value in vars(linear).items() if not hasattr(self, name)})
        return self.train(linear.training)

    def _become_dense(self, weight: torch.nn.Parameter) -> None:
        """In place, so that hooks and every reference to the layer hold. A shallow copy shares the old tables."""
        for name in ("format", "round_activations", "activations", "_packing", "_dtype", "_trained", "_frozen_then"):
            vars(self).pop(name, None)
        self._buffers = {name: each for name, each in self._buffers.items() if name not in ("packed", "scales")}
        change_class(self, self._dense_class)
        self._parameters = {"weight": weight, **self._parameters}

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """For the bias, and for the weight once it is dequantized."""
        self._trained = requires_grad
        return super().requires_grad_(requires_grad)

    @property
    def weight(self) -> Tensor:
        """The weight in the layer's dtype, for code that reads it. Each op on it computes it, and none may write."""
        if torch.compiler.is_compiling():
            return self._dense_weight()
        shape = (self.out_features, self.in_features)
        like = torch.empty(shape[::-1] if self._is_transposed else shape, dtype=self._dtype, device="meta")
        weight = FrozenWeight(self._dense_weight, like, self.packed.device)
        weight.on_freeze = lambda: setattr(self, "_trained", False)
        return weight

    def _dense_weight(self) -> Tensor:
        weight = self._values(self._dtype)
        return (weight.T if self._is_transposed else weight).contiguous()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # As PEFT unloads an adapter, it gives the layer its own weight.
        elif not (isinstance(value, FrozenWeight) and value.compute == self._dense_weight):
            refuse_write()

    @property
    def has_block_scales(self) -> bool:
        """Whether this is MXFP6."""
        return fp6.are_block_scales(self.scales)

    def forward(self, x: Tensor) -> Tensor:
        if (dtype := _dtypes.of_autocast(x)) is not None:
            x = x.to(dtype)
        bias = _dtypes.beside(x, self.bias)
        return fp6.fp6_gemm(x, self.packed, self.scales, bias, **self._rounding(), **self._description())

    def _rounding(self) -> dict[str, object]:
        """The options of `fp6_gemm` for `x`."""
        format, rule = self.activations or (None, None)
        return {"rounds": self.round_activations, "activation_format": format, "activation_scale_rule": rule}

    def codes(self) -> Tensor:
        """The weight's codes, `[out_features, in_features]` of uint8."""
        return fp6.fp6_unpack(self.packed, **self._description()) if self._packing else self.packed

    def dequantize(self) -> Tensor:
        """The weight that the codes and scales stand for, in f32."""
        return self._values(torch.float32)

    def _values(self, dtype: torch.dtype) -> Tensor:
        if not self._packing:
            return fp6.dequantize(self.packed, self.scales, self.format).to(dtype)
        served = dtype if dtype in _dtypes.HALVES else torch.float32
        return fp6.fp6_dequantize(self.packed, self.scales, dtype=served, **self._description()).to(dtype)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        scales = "block" if self.has_block_scales else "channel"
        activations = f", activations={self.activations}" if self.activations else ""
        return f"{sizes}, bias={self.bias is not None}, format={self.format}, scales={scales}{activations}"

    def _description(self) -> dict[str, object]:
        return {"format": self.format, "shape": [self.out_features, self.in_features], "packing": self._packing}

    def _store(self, codes: Tensor) -> None:
        is_served = _backend.refusal(codes.device, torch.float32) is None
        self.packed, self._packing = fp6.pack(codes, self.scales, self.format) if is_served else (codes, "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and its like. `fn` may cast any tensor, so it is only asked where and what a weight would be."""
        probe = fn(torch.zeros(1, dtype=self._dtype, device=self.packed.device))
        if probe.device != self.packed.device and self.packed.is_meta:
            self.scales = fp6.unit_scales(self.out_features, self.in_features, self.has_block_scales, probe.device)
            self._store(self.scales.new_zeros(self.out_features, self.in_features, dtype=torch.uint8))
        elif probe.device != self.packed.device:
            # Another device has its own arrangement.
            codes, self.scales = self.codes().to(probe.device), self.scales.to(probe.device)
            self._store(codes)
        packed, scales, self._dtype = self.packed, self.scales, probe.dtype
        if probe.is_cpu and probe.is_shared():
            packed, scales = packed.share_memory_(), scales.share_memory_()
        self._buffers.update(packed=None, scales=None)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self.packed, self.scales = packed, scales
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}codes"] = self.codes()
        destination[f"{prefix}format"] = torch.tensor(TAGS[self.format], dtype=torch.uint8, device="cpu")

    def _load_from_state_dict(
        self,
        state_dict: dict[str, Any],
        prefix: str,
        local_metadata: dict[str, Any],
        strict: bool,
        missing_keys: list[str],
        unexpected_keys: list[str],
        error_msgs: list[str],
    ) -> None:
        state_dict = dict(state_dict)
        names = ("codes", "format", "weight", "weight_scale")
        codes, tag, weight, weight_scale = (state_dict.pop(prefix + name, None) for name in names)
        if weight is not None or weight_scale is not None:
            if problem := self._difference(weight, weight_scale):
                error_msgs.append(f"{prefix}{problem}")
                return
            state_dict.setdefault(f"{prefix}scales", self.scales)
        elif codes is None:
            missing_keys.append(f"{prefix}codes")
            if self.has_block_scales and f"{prefix}scales" in state_dict:
                error_msgs.append(f"{prefix}scales are packed with the codes, so they must come with them")
                return
        if codes is not None and (problem := self._misfit(codes, tag, state_dict.get(f"{prefix}scales"))):
            error_msgs.append(f"{prefix}{problem}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if codes is not None:
            self.scales = self.scales if self.has_block_scales else self.scales.float()
            self._store(codes.to(self.scales.device))

    def _difference(self, weight: Tensor | None, scales: Tensor | None) -> str | None:
        """Trainer resumes from a checkpoint's tensors, a shard at a time. Those do not tell their format, so they can
        only be checked against the layer's, which training has not changed."""
        if weight is not None and weight.is_floating_point():
            return f"weight is {weight.dtype}, but the layer is in FP6; load it before quantizing"
        is_same = scales is None or torch.equal(scales.cpu(), self.scales.cpu())
        if weight is not None:
            is_same &= self.in_features % 4 == 0 and torch.equal(weight.cpu(), fp6.as_in_files(self.codes()).cpu())
        way_out = "load its checkpoint with `kernary.from_pretrained` or `kernary.load_checkpoint`"
        return None if is_same else f"weight is another FP6 weight than the layer's; {way_out}"

    def _misfit(self, codes: Tensor, tag: Tensor | None, scales: Tensor | None) -> str | None:
        found, shape = None if tag is None else tag.tolist(), [self.out_features, self.in_features]
        if found != TAGS[self.format]:
            return f"format is {found}, but must be {TAGS[self.format]}: version {_VERSION} of {self.format}"
        if codes.dtype != torch.uint8 or list(codes.shape) != shape:
            return f"codes is {codes.dtype} of shape {list(codes.shape)}, but must be torch.uint8 of shape {shape}"
        if not codes.is_meta and codes.numel() and codes.max() > 63:
            return f"codes holds {codes.max()}, but a code must be below 64"
        needed = f"{self.scales.dtype} of shape {list(self.scales.shape)}"
        if scales is None:
            return f"scales must come with the codes, as {needed}"
        if scales.shape != self.scales.shape or fp6.are_block_scales(scales) != self.has_block_scales:
            return f"scales is {scales.dtype} of shape {list(scales.shape)}, but must be {needed}"
        if self.has_block_scales and not scales.is_meta and (scales == fp6.NAN_SCALE).any():
            return f"scales holds {fp6.NAN_SCALE}, which means NaN, but must be finite"
        return None


class Fp6Linear(Fp6Layer, torch.nn.Linear, ABC):  # type: ignore[misc, override]
    """`x @ weight.T + bias` for a frozen weight in FP6. `x` and `bias` get gradients.

    It is a `torch.nn.Linear` whose `weight` is computed whenever an op reads it, and cannot be written. A cast changes
    that weight's dtype and leaves the codes alone. `.to` another device packs them anew for it.

    With `scales="channel"` each row has an f32 scale. With `"block"` it is MXFP6: a power of two for each 32 weights.
    A new layer holds zeros: use `from_linear`, or load a state dict. That has `codes` (one in each byte), `scales`,
    `bias` and `format` (a version, then the bits of exponent and of mantissa), and loads on any device.
    Setting `round_activations` lets a product round `x` to 8 bits where that is faster.

    With `activations`, such as `("e2m3", "even")`, `x` is always rounded to that MX format by that scale rule, and its
    gradient passes straight through. Loading sets it where a checkpoint's config asks, and `dequantize` drops it.

    >>> linear = torch.nn.Linear(2, 2, bias=False)
    >>> linear.weight.data = torch.tensor([[7.0, -1.0], [0.5, 3.3]])
    >>> layer = Fp6Linear.from_linear(linear)
    >>> layer.dequantize().tolist(), layer(torch.tensor([1.0, 2.0])).tolist()
    ([[7.0, -1.0], [0.5, 3.25]], [5.0, 7.0])
    """
