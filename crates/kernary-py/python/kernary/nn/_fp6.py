"""A linear layer whose weight takes six bits an element."""

from collections.abc import Callable
from typing import Any, Literal, Self, get_args

import torch
from torch import Tensor

from kernary import _backend, _dtypes
from kernary._ops import fp6

Format = Literal["e3m2", "e2m3"]
Scales = Literal["channel", "block"]
ScaleRule = Literal["even", "floor"]

_VERSION = 1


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


class Fp6Linear(torch.nn.Module):
    """`x @ weight.T + bias` for a frozen weight in FP6. `x` and `bias` get gradients.

    With `scales="channel"` each row has an f32 scale. With `"block"` it is MXFP6: a power of two for each 32 weights.
    A new layer holds zeros: use `from_linear`, or load a state dict. That has `codes` (one in each byte), `scales`,
    `bias` and `format` (a version, then the bits of exponent and of mantissa), and loads on any device.

    >>> linear = torch.nn.Linear(2, 2, bias=False)
    >>> linear.weight.data = torch.tensor([[7.0, -1.0], [0.5, 3.3]])
    >>> layer = Fp6Linear.from_linear(linear)
    >>> layer.dequantize().tolist(), layer(torch.tensor([1.0, 2.0])).tolist()
    ([[7.0, -1.0], [0.5, 3.25]], [5.0, 7.0])
    """

    packed: Tensor
    """The codes in the arrangement of the device's kernels, or as they are on a device that has none."""
    scales: Tensor
    bias: torch.nn.Parameter | None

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
        super().__init__()
        check_scheme("Fp6Linear", format, scales)
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.register_buffer("packed", None, persistent=False)
        self.register_buffer("scales", fp6.unit_scales(out_features, in_features, scales == "block", device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)
        self._store(self.scales.new_zeros(out_features, in_features, dtype=torch.uint8))

    @classmethod
    def from_linear(
        cls,
        linear: torch.nn.Linear,
        *,
        format: Format = "e2m3",
        scales: Scales = "block",
        scale_rule: ScaleRule | None = None,
    ) -> Self:
        """Rounds the weight of `linear`, on its device, and shares its bias. Blocks' default rule is `"even"`."""
        check_scheme("Fp6Linear", format, scales, scale_rule)
        rule = (scale_rule or "even") if scales == "block" else None
        return cls._of_codes(*fp6.quantize(linear.weight.detach(), format, rule), format)._in_place_of(linear)

    @classmethod
    def _of_codes(cls, codes: Tensor, scales: Tensor, format: Format) -> Self:
        layer = cls(codes.shape[1], codes.shape[0], bias=False, device="meta", format=format)
        layer.scales = scales
        layer._store(codes)
        return layer

    def _in_place_of(self, linear: Any) -> Self:
        self.bias = linear.bias
        return self.train(linear.training)

    @property
    def has_block_scales(self) -> bool:
        """Whether this is MXFP6."""
        return fp6.are_block_scales(self.scales)

    def forward(self, x: Tensor) -> Tensor:
        if (dtype := _dtypes.of_autocast(x)) is not None:
            x = x.to(dtype)
        return fp6.fp6_gemm(x, self.packed, self.scales, _dtypes.beside(x, self.bias), **self._description())

    def codes(self) -> Tensor:
        """The weight's codes, `[out_features, in_features]` of uint8."""
        return fp6.fp6_unpack(self.packed, **self._description()) if self._packing else self.packed

    def dequantize(self) -> Tensor:
        """The weight that the codes and scales stand for, in f32."""
        return fp6.dequantize(self.codes(), self.scales, self.format)

    def extra_repr(self) -> str:
        sizes = f"in_features={self.in_features}, out_features={self.out_features}"
        scales = "block" if self.has_block_scales else "channel"
        return f"{sizes}, bias={self.bias is not None}, format={self.format}, scales={scales}"

    def _description(self) -> dict[str, object]:
        return {"format": self.format, "shape": [self.out_features, self.in_features], "packing": self._packing}

    def _store(self, codes: Tensor) -> None:
        is_served = _backend.refusal(codes.device, torch.float32) is None
        self.packed, self._packing = fp6.pack(codes, self.scales, self.format) if is_served else (codes, "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and its like. Scales keep their dtype, and another device gets its own arrangement."""
        scales = fn(self.scales) if self.has_block_scales else fn(self.scales.view(torch.int32)).view(torch.float32)
        if scales.device != self.packed.device:
            # The bounds change no code or scale, but make such of what `to_empty` leaves.
            self.scales = scales = scales.clamp_max(fp6.NAN_SCALE - 1) if self.has_block_scales else scales
            self._store(fn(self.codes()) & 63)
        packed = self.packed
        self._buffers.update(packed=None, scales=None)
        try:
            super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        finally:
            self.packed, self.scales = packed, scales
        return self

    def _tag(self) -> list[int]:
        return [_VERSION, *fp6.FORMATS[self.format]]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}codes"] = self.codes()
        destination[f"{prefix}format"] = torch.tensor(self._tag(), dtype=torch.uint8, device="cpu")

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
        codes, tag = (state_dict.pop(prefix + name, None) for name in ("codes", "format"))
        if codes is None:
            missing_keys.append(f"{prefix}codes")
            if self.has_block_scales and f"{prefix}scales" in state_dict:
                error_msgs.append(f"{prefix}scales are packed with the codes, so they must come with them")
                return
        elif problem := self._misfit(codes, tag, state_dict.get(f"{prefix}scales")):
            error_msgs.append(f"{prefix}{problem}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if codes is not None:
            self.scales = self.scales if self.has_block_scales else self.scales.float()
            self._store(codes.to(self.scales.device))

    def _misfit(self, codes: Tensor, tag: Tensor | None, scales: Tensor | None) -> str | None:
        found, shape = None if tag is None else tag.tolist(), [self.out_features, self.in_features]
        if found != self._tag():
            return f"format is {found}, but must be {self._tag()}: version {_VERSION} of {self.format}"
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
