"""From a torch device to kernary's.

Importing torch loads its NVRTC and cuBLASLt, so kernary finds them by name. hipRTC lies beside torch's HIP runtime.
"""

import threading
from functools import cache, partial

import torch

from kernary import _native


class _ThreadState(threading.local):
    cpu: _native.Device | None = None


class _Devices(dict[torch.device, _native.Device]):
    """Holds the GPUs. Each thread has its own CPU, since threads that shared one would get each other's faults."""

    _thread = _ThreadState()

    def __missing__(self, device: torch.device) -> _native.Device:
        if device.type == "cpu":
            self._thread.cpu = opened = self._thread.cpu or _native.Device("cpu", torch.device("cpu"), None, None)
            return opened
        if device.type != "cuda":
            raise _native.UnsupportedError(f"kernary serves torch's cpu and cuda devices, not {device.type}")
        if not torch.cuda.is_available():
            raise _native.UnsupportedError(f"torch cannot use {device} on this machine")
        if device.index is None:
            # Not remembered, since the current device may change.
            return self[torch.device("cuda", torch.cuda.current_device())]
        name = f"{'rocm' if torch.version.hip else 'cuda'}:{device.index}"
        # What torch's own compiled code calls: `current_stream` would take microseconds to build a `Stream`.
        current_stream = partial(torch._C._cuda_getCurrentRawStream, device.index)
        opened = _native.Device(name, device, current_stream, torch.cuda.is_current_stream_capturing)
        return self.setdefault(device, opened)


DEVICES = _Devices()
"""Opens each device on first use, or raises `UnsupportedError`."""


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the ops cannot run on `device` with data of `dtype`, or `None` if they can."""
    try:
        return _verdict(DEVICES[device].torch_device, dtype)
    except RuntimeError as error:
        return str(error)


@cache
def _verdict(device: torch.device, dtype: torch.dtype) -> str | None:
    """A patched model asks before every op, and the query takes almost half as long as a call."""
    return DEVICES[device].refusal(dtype)


def synchronize(device: torch.device | str | None = None) -> None:
    """Waits for `device`, or for every GPU in use, and raises `FaultError` if a kernel there has met bad data.

    >>> labels = torch.tensor([9], device="cuda" if torch.cuda.is_available() else "cpu")
    >>> try:
    ...     loss = kernary.functional.cross_entropy(torch.zeros(1, 2, device=labels.device), labels)
    ...     kernary.synchronize()
    ... except kernary.FaultError as error:
    ...     print(error)
    cross_entropy: `labels` holds 9 at position 0, but a label must be in 0..2 or equal `ignore_index`
    """
    for opened in list(DEVICES.values()) if device is None else [DEVICES[torch.device(device)]]:
        if opened.torch_device.type == "cuda":
            torch.cuda.synchronize(opened.torch_device)
        opened.check_faults()
