"""Calibrated rounding (GPTQ): each column's rounding error is made up for by the columns that are rounded after it."""

import sys
import time
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from kernary._ops import fp6
from kernary.nn._fp6 import Fp6Layer, is_conv1d

Batch = Tensor | Mapping[str, Any]
WINDOW = 512
DAMPING = 0.1
"""The share of itself and of its median by which a Hessian's diagonal grows. A few huge inputs would rule its mean."""
LONGEST_ROW = 4
"""In medians of a batch. A token that serves as a sink for attention can otherwise outweigh all the others."""
COLUMNS_AT_ONCE = 128
LEAST_BUDGET = 1 << 30
"""The Hessians of one pass take up to this many bytes, or a quarter of the model's if that is more."""


def batches_of(model: nn.Module, calibration: str | Iterable[Batch] | None, tokenizer: Any) -> list[Batch]:
    if isinstance(calibration, str) != (tokenizer is not None):
        raise ValueError("quantize: `calibration` must be a text with a `tokenizer`, or batches with none")
    if calibration is None:
        return []
    batches: list[Any]
    if isinstance(calibration, str):
        limit = getattr(getattr(model, "config", None), "max_position_embeddings", WINDOW)
        tokens = torch.tensor([tokenizer(calibration, verbose=False)["input_ids"]] if calibration.strip() else [[]])
        batches = [{"input_ids": each} for each in tokens.split(min(WINDOW, limit), 1) if each.numel()]
    else:
        batches = [calibration] if isinstance(calibration, Tensor | Mapping) else list(calibration)
    if not batches:
        raise ValueError("quantize: `calibration` is empty, but needs some text or a batch")
    for each in batches:
        if not isinstance(each, Tensor | Mapping):
            raise TypeError(
                f"quantize: `calibration` holds a {type(each).__name__}, but needs tensors or dicts of arguments"
            )
    return batches


def calibrate(model: nn.Module, replacements: dict[str, Fp6Layer], batches: list[Batch]) -> None:
    """Gives each of `replacements` new codes under its scales. `model` is only read."""
    progress, done = Progress(), 0
    for names in passes(model, replacements):
        hessians = hessians_of(model, names, progress.over(batches, f"{done} of {len(replacements)} layers rounded"))
        for name in names:
            progress.show(f"{done} of {len(replacements)} layers rounded")
            done += 1
            # A layer that the data never reaches, such as a rare expert, keeps its nearest codes.
            if (hessian := hessians.pop(name, None)) is None or not hessian.any():
                continue
            if not hessian.isfinite().all():
                raise ValueError(f"quantize: on `calibration`, the input of `{name}` is not finite")
            layer, new = model.get_submodule(name), replacements[name]
            weight = layer.get_parameter("weight").detach()
            new._store(rounded(weight.T if is_conv1d(layer) else weight, hessian, new.scales, new.format))


def passes(model: nn.Module, layers: dict[str, Fp6Layer]) -> Iterator[list[str]]:
    budget, held = max(LEAST_BUDGET, sum(each.nbytes for each in model.parameters()) // 4), 0
    names: list[str] = []
    for name, layer in layers.items():
        size = 4 * layer.in_features**2
        if names and held + size > budget:
            yield names
            names, held = [], 0
        names.append(name)
        held += size
    yield names


class Hessians:
    """Sums of `xᵀ·x`. Layers that get the same input in turn, as those of queries, keys and values do, share one."""

    def __init__(self) -> None:
        self._sums: dict[tuple[str, ...], Tensor] = {}
        self._rows = torch.empty(0)
        self._readers: tuple[str, ...] = ()
        """The layers that got `_rows`, which are in no sum yet."""

    def add(self, name: str, x: Tensor) -> None:
        if not x.numel():
            return
        rows = x.reshape(-1, x.shape[-1]).float()
        lengths = rows.norm(dim=1, keepdim=True)
        longest = LONGEST_ROW * lengths.where(lengths > 0, torch.nan).nanmedian()
        rows = rows * torch.where(lengths > longest, longest / lengths, 1)
        # By value, since a model may change a tensor in place between two layers.
        if rows.device != self._rows.device or not torch.equal(rows, self._rows):
            self._settle()
        self._rows, self._readers = rows, (*self._readers, name)

    def _settle(self) -> None:
        rows, readers, self._readers = self._rows, self._readers, ()
        if not readers:
            return
        if readers not in self._sums:
            self._sums[readers] = rows.new_zeros(rows.shape[1], rows.shape[1])
        self._sums[readers].addmm_(rows.T, rows)

    def by_layer(self) -> dict[str, Tensor]:
        self._settle()
        found: dict[str, Tensor] = {}
        for readers, total in self._sums.items():
            for name in readers:
                found[name] = found[name] + total if name in found else total
        return found


def hessians_of(model: nn.Module, names: list[str], batches: Iterable[Batch]) -> dict[str, Tensor]:
    """`xᵀ·x` over the inputs of each layer. Several may have the same tensor."""
    hessians = Hessians()

    def add(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        hessians.add(name, (*args, *kwargs.values())[0])

    device = next(model.parameters()).device
    with ExitStack() as undo, torch.no_grad():
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for name in names:
            hook = model.get_submodule(name).register_forward_pre_hook(partial(add, name), with_kwargs=True)
            undo.callback(hook.remove)
        for batch in batches:
            if isinstance(batch, Tensor):
                model(batch.to(device))
            else:
                model(**{key: each.to(device) if isinstance(each, Tensor) else each for key, each in batch.items()})
    return hessians.by_layer()


def rounded(weight: Tensor, hessian: Tensor, scales: Tensor, format: str) -> Tensor:
    """The codes. The columns that add most to the result go first, while there are most left to make up for them."""
    codes = torch.arange(32, dtype=torch.uint8, device=weight.device)
    levels = fp6.dequantize(codes[None], weight.new_ones(1, dtype=torch.float32), format)[0]
    ties = (levels[1:] + levels[:-1]) / 2
    order = (hessian.diagonal() * weight.float().square().sum(0)).argsort(descending=True, stable=True)
    code_of_one = codes[levels == 1].expand(weight.shape)
    # From here on a column is a row, and so is dense.
    units, left = fp6.dequantize(code_of_one, scales, format).T[order], weight.T[order].float()
    damped = hessian[order][:, order].double()
    squares = damped.diagonal()
    squares += DAMPING * (squares + squares[squares > 0].median())
    shares = torch.linalg.cholesky(torch.cholesky_inverse(torch.linalg.cholesky(damped)), upper=True)
    shares = (shares / shares.diagonal()[:, None]).float().contiguous()

    found = torch.empty_like(left, dtype=torch.uint8)
    for start in range(0, len(left), COLUMNS_AT_ONCE):
        end = min(start + COLUMNS_AT_ONCE, len(left))
        for at in range(start, end):
            column = left[at]
            nearest = torch.bucketize((column / units[at]).abs_(), ties)
            found[at] = nearest + 32 * column.signbit()
            column -= (levels[nearest] * units[at]).copysign_(column)
            left[at + 1 : end].addr_(shares[at, at + 1 : end], column, alpha=-1)
        left[end:].addmm_(shares[start:end, end:].T, left[start:end], alpha=-1)
    return found[order.argsort()].T.contiguous()


class Progress:
    """A line on stderr every few seconds."""

    SECONDS = 5

    def __init__(self) -> None:
        self.shown = time.monotonic()

    def show(self, state: str) -> None:
        if time.monotonic() - self.shown >= self.SECONDS:
            print(f"quantize: {state}", file=sys.stderr, flush=True)
            self.shown = time.monotonic()

    def over(self, batches: list[Batch], state: str) -> Iterator[Batch]:
        for number, batch in enumerate(batches, 1):
            self.show(f"{state}; reading batch {number} of {len(batches)}")
            yield batch
