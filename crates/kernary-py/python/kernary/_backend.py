"""From a torch device to kernary's.

Importing torch loads its NVRTC and cuBLASLt, so kernary finds them by name. hipRTC lies beside torch's HIP runtime.
"""

from functools import cache, partial

import torch

from kernary import _native


class _Devices(dict[torch.device, _native.Device]):
    def __missing__(self, device: torch.device) -> _native.Device:
        if device.type == "cpu":
            opened = _native.Device("cpu", torch.device("cpu"), None)
        elif device.type != "cuda":
            raise _native.UnsupportedError(f"kernary serves torch's cpu and cuda devices, not {device.type}")
        elif not torch.cuda.is_available():
            raise _native.UnsupportedError(f"torch cannot use {device} on this machine")
        elif device.index is None:
            # Not remembered, since the current device may change.
            return self[torch.device("cuda", torch.cuda.current_device())]
        else:
            name = f"{'rocm' if torch.version.hip else 'cuda'}:{device.index}"
            # What torch's own compiled code calls: `current_stream` would take microseconds to build a `Stream`.
            opened = _native.Device(name, device, partial(torch._C._cuda_getCurrentRawStream, device.index))
        return self.setdefault(device, opened)


DEVICES = _Devices()
"""Opens each device on first use, or raises `UnsupportedError`."""


def refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the ops cannot run on `device` with data of `dtype`, or `None` if they can."""
    try:
        return _verdict(DEVICES[device], dtype)
    except RuntimeError as error:
        return str(error)


@cache
def _verdict(opened: _native.Device, dtype: torch.dtype) -> str | None:
    """A patched model asks before every op, and the query takes almost half as long as a call."""
    return opened.refusal(dtype)


def synchronize(device: torch.device | str | None = None) -> None:
    """Waits for `device`, or for every one in use, and raises `FaultError` if a kernel there has met bad data."""
    for opened in list(DEVICES.values()) if device is None else [DEVICES[torch.device(device)]]:
        if opened.torch_device.type == "cuda":
            torch.cuda.synchronize(opened.torch_device)
        opened.check_faults()
