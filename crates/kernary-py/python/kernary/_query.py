"""Which kernel would run a call, and how well."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.utils._pytree import tree_leaves

from kernary._backend import DEVICES


@dataclass(frozen=True)
class Support:
    """The answer of `query`, as in its example."""

    kernel: str | None
    """The one that would run, or `None` if all refuse."""
    grade: Literal["tuned", "portable", "last-resort"] | None
    advice: list[str]
    """Unless the kernel is tuned: what holds it back, and what each better kernel needs."""
    seconds: float | None
    """An estimate of the device's time, where its rates are known and the kernel is no last resort."""
    evidence: Literal["hardware", "stand-in", "compiled"]
    """The most that has been seen of the kernel on this architecture."""
    steps: list[str]
    """The kernel of each step, if the op is made of others."""
    refusals: list[str]


def query(op: str, /, **arguments: object) -> Support:
    """Says what would run a call on the device of its tensors, without compiling or running it.

    `op` and `arguments` have the names of the op and its slots in Rust. An output that the op requires may be left out.

    >>> support = kernary.query("rms_norm", x=torch.empty(8, 4096), weight=torch.empty(4096), eps=1e-5)
    >>> support.kernel
    'rms_norm/rows'
    """
    tensors = [each for each in tree_leaves(arguments) if isinstance(each, torch.Tensor)]
    if not tensors:
        raise ValueError(f"query: {op} was given no tensor, but needs its inputs, by name")
    return Support(**DEVICES[tensors[0].device].query(op, **arguments))
