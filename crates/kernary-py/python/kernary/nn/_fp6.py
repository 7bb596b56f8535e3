"""A linear layer whose weight takes six bits an element."""

from collections.abc import Callable
from typing import Any, Literal, Self

import torch
from torch import Tensor

from kernary import _backend, _dtypes
from kernary._ops import fp6

Format = Literal["e3m2", "e2m3"]

_VERSION = 1


class Fp6Linear(torch.nn.Module):
    """`x @ weight.T + bias` for a frozen weight in FP6 with a scale for each row. `x` and `bias` get gradients.

    A new layer holds zeros: use `from_linear`, or load a state dict. That has `codes` (one in each byte), `scales`,
    `bias` and `format` (a version, then the bits of exponent and of mantissa), and loads on any device.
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
        format: Format = "e3m2",
    ) -> None:
        super().__init__()
        if format not in fp6.FORMATS:
            raise ValueError(f"Fp6Linear: `format` is {format!r}, but must be one of {list(fp6.FORMATS)}")
        self.in_features, self.out_features, self.format = in_features, out_features, format
        self.register_buffer("packed", None, persistent=False)
        self.register_buffer("scales", torch.ones(out_features, dtype=torch.float32, device=device))
        zeros = torch.zeros(out_features, dtype=dtype, device=device)
        self.register_parameter("bias", torch.nn.Parameter(zeros) if bias else None)
        self._store(self.scales.new_zeros(out_features, in_features, dtype=torch.uint8))

    @classmethod
    def from_linear(cls, linear: torch.nn.Linear, *, format: Format = "e3m2") -> Self:
        """Rounds the weight of `linear`, on its device, and shares its bias."""
        layer = cls(linear.in_features, linear.out_features, bias=False, device="meta", format=format)
        codes, layer.scales = fp6.quantize(linear.weight.detach(), format)
        layer._store(codes)
        layer.bias = linear.bias
        return layer.train(linear.training)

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
        return f"{sizes}, bias={self.bias is not None}, format={self.format}"

    def _description(self) -> dict[str, object]:
        return {"format": self.format, "shape": [self.out_features, self.in_features], "packing": self._packing}

    def _store(self, codes: Tensor) -> None:
        is_served = _backend.refusal(codes.device, torch.float32) is None
        self.packed, self._packing = fp6.pack(codes, self.format) if is_served else (codes, "")

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Behind `to` and its like. Scales stay in f32, and another device gets its own arrangement."""
        scales = fn(self.scales.view(torch.int32)).view(torch.float32)
        if scales.device != self.packed.device:
            # The mask changes no code, but makes codes of what `to_empty` leaves.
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
        elif problem := self._misfit(codes, tag, state_dict.get(f"{prefix}scales")):
            error_msgs.append(f"{prefix}{problem}")
            return
        super()._load_from_state_dict(
            state_dict, prefix, local_metadata, strict, missing_keys, unexpected_keys, error_msgs
        )
        if codes is not None:
            self.scales = self.scales.float()
            self._store(codes.to(self.scales.device))

    def _misfit(self, codes: Tensor, tag: Tensor | None, scales: Tensor | None) -> str | None:
        found, shape = None if tag is None else tag.tolist(), [self.out_features, self.in_features]
        if found != self._tag():
            return f"format is {found}, but must be {self._tag()}: version {_VERSION} of {self.format}"
        if codes.dtype != torch.uint8 or list(codes.shape) != shape:
            return f"codes is {codes.dtype} of shape {list(codes.shape)}, but must be torch.uint8 of shape {shape}"
        if not codes.is_meta and codes.numel() and codes.max() > 63:
            return f"codes holds {codes.max()}, but a code must be below 64"
        if scales is None or list(scales.shape) != shape[:1]:
            return f"scales must come with the codes, in shape {shape[:1]}"
        return None
