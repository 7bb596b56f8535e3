from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any, Literal, final

import torch

__all__ = [
    "Checkpoint",
    "Device",
    "FaultError",
    "Program",
    "Slot",
    "Step",
    "UnsupportedError",
    "__version__",
    "lamb_presets",
    "needs_master",
    "slots_of",
]
__version__: str

class UnsupportedError(NotImplementedError): ...
class FaultError(ValueError): ...

@final
class Checkpoint:
    def __new__(cls, path: str | PathLike[str], ignore_activations: bool) -> Checkpoint: ...
    @staticmethod
    def describe(
        format: Literal["e3m2", "e2m3"],
        scale_rule: Literal["even", "floor"] | None,
        left: list[str],
        activations: tuple[str, str] | None = None,
    ) -> str: ...
    def activations(
        self, name: str
    ) -> tuple[Literal["e2m3", "e3m2", "e4m3", "e5m2"], Literal["even", "floor"]] | None: ...
    @property
    def has_adapter(self) -> bool: ...
    def files(self) -> list[Path]: ...
    def entries(self) -> list[tuple[str, str, list[int], Literal["e3m2", "e2m3"] | None, bool]]: ...
    def read(self, name: str) -> bytearray: ...
    def read_fp6(self, name: str) -> tuple[bytearray, bytearray, bool]: ...

@final
class Device:
    def __new__(
        cls,
        name: str,
        torch_device: torch.device,
        current_stream: Callable[[], int] | None,
        is_capturing: Callable[[], bool] | None,
    ) -> Device: ...
    @property
    def torch_device(self) -> torch.device: ...
    def run(self, op: str, /, **slots: object) -> None: ...
    def run_program(self, program: Program, inputs: Sequence[object], outputs: Sequence[object]) -> None: ...
    def query(self, op: str, /, **slots: object) -> dict[str, Any]: ...
    def refusal(self, dtype: torch.dtype) -> str | None: ...
    def check_faults(self) -> None: ...
    def fp6_packing(self, format: str, shape: tuple[int, int], has_block_scales: bool) -> tuple[str, int]: ...

@final
class Program:
    def __new__(
        cls, temporaries: Sequence[tuple[torch.dtype, Sequence[int]]], steps: Sequence[tuple[str, dict[str, Any]]]
    ) -> Program: ...

@final
class Step:
    def __new__(
        cls,
        owner: Device,
        op: str,
        batches: Sequence[object],
        earlier_batches: int,
        totals: object,
        refit: Callable[[int, int], dict[str, object]],
    ) -> Step: ...
    def order(self) -> list[int]: ...
    def prepare(self) -> None: ...
    def measure(self) -> None: ...
    def update(self) -> None: ...

def needs_master(dtype: torch.dtype, is_pure_bf16: bool) -> bool: ...

@final
class Slot:
    name: str
    schema_type: str
    is_written: bool
    shape: list[tuple[str, int | None, int | None]] | None
    reduction: str | None
    dtype_of: str | None

def slots_of(op: str) -> list[Slot]: ...
def lamb_presets() -> dict[str, dict[str, object]]: ...
