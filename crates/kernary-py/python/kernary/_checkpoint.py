"""Reading the checkpoints of `kernary quantize` and AMD Quark into torch's tensors and modules."""

from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor

from kernary import _native
from kernary._quantize import is_replaceable, replace_layers
from kernary.nn._fp6 import Format, Fp6Linear

_DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "U16": torch.uint16,
    "U32": torch.uint32,
    "U64": torch.uint64,
    "I8": torch.int8,
    "I16": torch.int16,
    "I32": torch.int32,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}


class Fp6Entry(NamedTuple):
    shape: list[int]
    """`[N, K]`."""
    format: Format
    was_transposed: bool

    @property
    def original_shape(self) -> list[int]:
        return self.shape[::-1] if self.was_transposed else self.shape


class Checkpoint:
    """A file or folder whose headers are sound. Each tensor is read when it is asked for."""

    def __init__(self, path: str | PathLike[str], ignore_activations: bool) -> None:
        self._native = _native.Checkpoint(path, ignore_activations)
        self.fp6: dict[str, Fp6Entry] = {}
        self.plain: dict[str, tuple[torch.dtype, list[int]]] = {}
        for name, dtype, shape, format, was_transposed in self._native.entries():
            if format is not None:
                self.fp6[name] = Fp6Entry(shape, format, was_transposed)
            elif dtype in _DTYPES:
                self.plain[name] = _DTYPES[dtype], shape
            else:
                raise ValueError(f"{path}: `{name}` is {dtype}, but must be one of {', '.join(_DTYPES)}")

    def tensor(self, name: str) -> Tensor:
        dtype, shape = self.plain[name]
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self._native.read(name), dtype=dtype).view(shape)

    def layer(self, name: str, device: torch.device) -> Fp6Linear:
        """The FP6 weight `name` as a layer with no bias."""
        (shape, format, _), (code_bytes, scale_bytes, has_block_scales) = self.fp6[name], self._native.read_fp6(name)
        codes = torch.frombuffer(code_bytes, dtype=torch.uint8).view(shape)
        scales = torch.frombuffer(scale_bytes, dtype=torch.uint8)
        scales = scales.view(shape[0], -1) if has_block_scales else scales.view(torch.float32)
        return Fp6Linear._of_codes(codes.to(device), scales.to(device), format)


def load_checkpoint(
    model: torch.nn.Module, path: str | PathLike[str], *, ignore_activations: bool = False
) -> list[str]:
    """Loads a file or folder into `model`, whose state dict must have the same names and shapes.

    Each linear layer whose weight is stored in FP6 becomes an `nn.Fp6Linear`, and their names are returned. On an
    error, `model` is unchanged. `ignore_activations` takes a checkpoint that asks for quantized activations too.

    Here `folder` is what `kernary quantize` made of a Llama with one block:

    >>> from transformers import AutoConfig, LlamaForCausalLM
    >>> model = LlamaForCausalLM(AutoConfig.from_pretrained(folder))
    >>> kernary.load_checkpoint(model, folder)[0]
    'model.layers.0.mlp.down_proj'
    """
    checkpoint, state = Checkpoint(path, ignore_activations), model.state_dict(keep_vars=True)
    stored = {name: shape for name, (_, shape) in checkpoint.plain.items()}
    stored |= {name: entry.original_shape for name, entry in checkpoint.fp6.items()}
    _require_fit(path, state, stored)

    replacements = {}
    for name, entry in checkpoint.fp6.items():
        holder, _, attribute = name.rpartition(".")
        layer = model.get_submodule(holder)
        is_shared = sum(tensor is state[name] for tensor in state.values()) > 1
        is_linear = holder and attribute == "weight" and type(layer) is torch.nn.Linear and not entry.was_transposed
        if not is_linear or is_shared or not is_replaceable(model, holder):
            raise ValueError(f"{path}: `{name}` is in FP6, so it must be the unshared weight of a plain linear layer")
        replacements[holder] = checkpoint.layer(name, state[name].device)._in_place_of(layer)
    model.load_state_dict({name: checkpoint.tensor(name) for name in checkpoint.plain}, strict=False)
    return replace_layers(model, replacements)


def _require_fit(path: str | PathLike[str], state: dict[str, Tensor], stored: dict[str, list[int]]) -> None:
    for name, shape in stored.items():
        if name not in state:
            raise ValueError(f"{path}: has `{name}`, but the model does not")
        if shape != list(state[name].shape):
            raise ValueError(f"{path}: `{name}` has shape {shape}, but the model needs {list(state[name].shape)}")
        if state[name].is_meta:
            raise ValueError(f"load_checkpoint: the model's `{name}` is on the meta device; call `to_empty` first")
    # A file holds one name of a tied tensor.
    loaded = {id(state[name]) for name in stored}
    for name, tensor in state.items():
        if id(tensor) not in loaded:
            raise ValueError(f"{path}: has no `{name}`, which the model needs")
