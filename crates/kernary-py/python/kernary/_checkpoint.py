"""Reading the checkpoints of `kernary quantize` and AMD Quark into torch's tensors and modules."""

from collections import Counter
from collections.abc import Iterable
from os import PathLike
from typing import NamedTuple

import torch
from torch import Tensor

from kernary import _native
from kernary._ops.fp6 import are_block_scales
from kernary._quantize import class_for, count_uses, obstacle, replace_layers
from kernary._stacks import layer_at, stacks_of
from kernary.nn._fp6 import STATE_ENTRIES, TAGS, Activations, Format, Fp6Layer, Fp6Linear, is_conv1d
from kernary.nn._frozen import FrozenWeight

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
    was_transposed: bool | None
    """`None` for the entries of a state dict, which do not say."""
    codes: str
    """The tensor that holds the codes."""
    activations: Activations | None = None
    """What the layer must round its input to."""


class Checkpoint:
    """A file or folder whose headers are sound. Each tensor is read when it is asked for."""

    def __init__(self, path: str | PathLike[str], ignore_activations: bool) -> None:
        self.path, self._native = path, _native.Checkpoint(path, ignore_activations)
        self.has_adapter = self._native.has_adapter
        self.files = self._native.files()
        self.fp6: dict[str, Fp6Entry] = {}
        self._unpacked: dict[str, tuple[torch.dtype, list[int]]] = {}
        for name, dtype, shape, format, was_transposed in self._native.entries():
            if format is not None:
                self.fp6[name] = Fp6Entry(shape, format, was_transposed, name, self._native.activations(name))
            elif dtype in _DTYPES:
                self._unpacked[name] = _DTYPES[dtype], shape
            else:
                raise ValueError(f"{path}: `{name}` is {dtype}, but must be one of {', '.join(_DTYPES)}")
        self.plain = {name: shape for name, (_, shape) in self._unpacked.items()}
        for name, description in self._unpacked.items():
            if name.endswith(".format") and description == (torch.uint8, [3]):
                self._take_state_dict(name.removesuffix("format"))

    def _take_state_dict(self, prefix: str) -> None:
        codes, scales, tag = (prefix + name for name in STATE_ENTRIES)
        if len(self.plain.get(codes, ())) == 2 and scales in self.plain:
            found = self.tensor(tag).tolist()
            format = next((format for format, known in TAGS.items() if known == found), None)
            if format is None:
                raise ValueError(f"{self.path}: `{tag}` is {found}, but must be one of {list(TAGS.values())}")
            self.fp6[f"{prefix}weight"] = Fp6Entry(self.plain.pop(codes), format, None, codes)
            del self.plain[scales], self.plain[tag]

    def tensor(self, name: str) -> Tensor:
        dtype, shape = self._unpacked[name]
        if 0 in shape:
            return torch.empty(shape, dtype=dtype, device="cpu")
        return torch.frombuffer(self._native.read(name), dtype=dtype).view(shape)

    def layer(self, name: str, device: torch.device, replaced: torch.nn.Module | None = None, *below: str) -> Fp6Layer:
        """The FP6 weight `name`, and any `below` it, as a layer with the bias of the one that it is to replace."""
        entry = self.fp6[name]
        codes, scales = self._read_packed(entry) if entry.codes == name else self._read_state_dict(entry)
        if below:
            parts = [(codes, scales), *(self._read_packed(self.fp6[each]) for each in below)]
            codes, scales = map(torch.cat, zip(*parts, strict=True))
        kind = Fp6Linear if replaced is None else class_for(replaced)
        layer = kind._of_codes(codes.to(device), scales.to(device), entry.format)
        layer.activations = entry.activations
        return layer if replaced is None else layer._in_place_of(replaced)

    def require_plain_inputs(self, names: Iterable[str]) -> None:
        """For FP6 weights whose layers cannot round their input."""
        if unserved := [name for name in names if self.fp6[name].activations]:
            raise ValueError(
                f"{self.path}: the config asks for quantized activations for `{min(unserved)}`, but that is not the "
                "weight of a plain linear layer; to take the weights alone, pass `ignore_activations=True` to "
                "`kernary.from_pretrained` or `kernary.load_checkpoint`"
            )

    def _read_packed(self, entry: Fp6Entry) -> tuple[Tensor, Tensor]:
        code_bytes, scale_bytes, has_block_scales = self._native.read_fp6(entry.codes)
        codes = torch.frombuffer(code_bytes, dtype=torch.uint8).view(entry.shape)
        scales = torch.frombuffer(scale_bytes, dtype=torch.uint8)
        return codes, scales.view(entry.shape[0], -1) if has_block_scales else scales.view(torch.float32)

    def _read_state_dict(self, entry: Fp6Entry) -> tuple[Tensor, Tensor]:
        prefix, (rows, columns) = entry.codes.removesuffix("codes"), entry.shape
        codes, scales, tag = (self.tensor(prefix + name) for name in STATE_ENTRIES)
        in_blocks = are_block_scales(scales)
        blank = Fp6Linear(columns, rows, device="meta", format=entry.format, scales="block" if in_blocks else "channel")
        if problem := blank._misfit(codes, tag, scales):
            raise ValueError(f"{self.path}: {prefix}{problem}")
        return codes, scales if in_blocks else scales.float()

    def misfit(self, name: str, model: torch.nn.Module, target: str, uses: Counter[int]) -> str | None:
        """Why the FP6 weight `name` cannot stay in FP6 as the `target` of `model`, if it cannot."""
        entry, (holder, _, attribute) = self.fp6[name], target.rpartition(".")
        if not holder or attribute != "weight":
            return "it is not the weight of a layer within the model"
        if reason := obstacle(model, holder, uses):
            return reason
        layer = layer_at(model, holder)
        if entry.was_transposed not in (None, is_conv1d(layer)):
            return f"it is not stored the way round of a {type(layer).__name__}"
        needed = list(layer.weight.shape)[:: -1 if is_conv1d(layer) else 1]
        return None if entry.shape == needed else f"it has shape {entry.shape}, but the model needs {needed}"


def load_checkpoint(
    model: torch.nn.Module, path: str | PathLike[str], *, ignore_activations: bool = False
) -> list[str]:
    """Loads a file or folder into `model`, whose state dict must have the same names and shapes.

    Each linear layer whose weight is stored in FP6 becomes an `nn.Fp6Linear`, and their names are returned. On an
    error, `model` is unchanged. `ignore_activations` is as in `from_pretrained`.

    Here `folder` is what `kernary quantize` made of a Llama with one block:

    >>> from transformers import AutoConfig, LlamaForCausalLM
    >>> model = LlamaForCausalLM(AutoConfig.from_pretrained(folder))
    >>> kernary.load_checkpoint(model, folder)[0]
    'model.layers.0.mlp.down_proj'
    """
    checkpoint, state, uses = Checkpoint(path, ignore_activations), _state_with_weights(model), count_uses(model)
    if checkpoint.has_adapter:
        raise ValueError(f"{path}: has an adapter, which `from_pretrained` applies; use that, or move the adapter out")
    for pair in stacks_of(model).values():
        if any(f"{stack}.weight" in checkpoint.fp6 for stack in pair):
            checkpoint.require_plain_inputs(checkpoint.fp6.keys() & {f"{stack}.weight" for stack in pair})
            state |= {f"{stack}.weight": state.pop(stack) for stack in pair}
    _require_fit(checkpoint, state)

    replacements = {}
    for name in checkpoint.fp6:
        if reason := checkpoint.misfit(name, model, name, uses):
            raise ValueError(f"{path}: `{name}` is in FP6, so it must be a plain linear layer's weight, but {reason}")
        holder = name.removesuffix(".weight")
        replacements[holder] = checkpoint.layer(name, state[name].device, layer_at(model, holder))
    tensors = {name: checkpoint.tensor(name) for name in checkpoint.plain}
    # `load_state_dict` sifts all that it is given for each child, so it gets only what a module must take itself.
    held = {id(tensor) for tensor in (*model.parameters(), *model.buffers())}
    model.load_state_dict({name: tensor for name, tensor in tensors.items() if id(state[name]) not in held}, False)
    with torch.no_grad():
        for name in (name for name in tensors if id(state[name]) in held):
            state[name].copy_(tensors[name])
    return replace_layers(model, replacements)


def _state_with_weights(model: torch.nn.Module) -> dict[str, Tensor]:
    """The state dict, with a `weight` for each FP6 layer within `model`."""
    state = model.state_dict(keep_vars=True)
    for name, layer in model.named_modules(remove_duplicate=False):
        if name and isinstance(layer, Fp6Layer):
            for entry in STATE_ENTRIES:
                del state[f"{name}.{entry}"]
            state[f"{name}.weight"] = layer.weight
    return state


def _require_fit(checkpoint: Checkpoint, state: dict[str, Tensor]) -> None:
    path, stored = checkpoint.path, [*checkpoint.plain, *checkpoint.fp6]
    for name in stored:
        if name not in state:
            raise ValueError(f"{path}: has `{name}`, but the model does not")
        needed = list(state[name].shape)
        if (shape := checkpoint.plain.get(name, needed)) != needed:
            raise ValueError(f"{path}: `{name}` has shape {shape}, but the model needs {needed}")
        if name in checkpoint.plain and isinstance(state[name], FrozenWeight):
            raise ValueError(f"{path}: `{name}` is not in FP6, but the model's is; load before quantizing")
        if state[name].is_meta:
            raise ValueError(f"load_checkpoint: the model's `{name}` is on the meta device; call `to_empty` first")
    # A file holds one name of a tied tensor.
    loaded = {id(state[name]) for name in stored}
    for name, tensor in state.items():
        if id(tensor) not in loaded:
            raise ValueError(f"{path}: has no `{name}`, which the model needs")
