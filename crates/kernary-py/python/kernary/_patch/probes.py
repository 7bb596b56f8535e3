"""Runs some code and a fused op on small inputs, to see that they compute the same.

Values alone would miss a clamp that they do not reach, so the code's aten ops are traced too. If all are smooth,
agreeing on random inputs of every magnitude is agreeing everywhere. The trace also names the constants to try.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from itertools import product
from math import inf
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

from kernary._dtypes import HALVES

from .guards import Function
from .reading import Reading, Unrecognized, read

SMOOTH = {
    *("add", "sub", "rsub", "mul", "div", "neg", "addcmul", "reciprocal", "pow", "sqrt", "rsqrt"),
    *(
        "sigmoid",
        "silu",
        "gelu",
        "tanh",
        "erf",
        "mean",
        "sum",
        "var",
        "var_mean",
        "native_layer_norm",
        "_fused_rms_norm",
    ),
    *("_to_copy", "_unsafe_view", "clone", "cat", "stack", "repeat", "complex"),
}
CLAMPS = {"clamp", "clamp_min", "clamp_max"}
# The magnitudes of a probe's rows. Any eps shows in the least, and a limit up to half the greatest is crossed.
SCALES = (1.0, 1e-7, 1e-3, 0.1, 2.0, 6.0, 30.0, 1e3)
SOMETHING_ELSE = "no fused op computes what it does"

Form = TypeVar("Form")
Dtypes = dict[tuple[torch.dtype, ...], torch.dtype]
"""For each combination of the inputs' dtypes that was proved, the dtype of the code's result."""


@dataclass(frozen=True, eq=False)
class Known(Generic[Form]):
    """Code of which `reading` holds computes `form`."""

    reading: Reading
    form: Form


VERDICTS: dict[object, Known[Any] | str] = {}


def recognized(find: Callable[..., Form], callee: Any, *details: object, method: str = "forward") -> Known[Form]:
    """`find(reading, callee, *details)` probes for the form, once for all layers. Raises `Unrecognized`."""
    reading = read(callee, method)
    key = find, reading, details
    if key not in VERDICTS:
        try:
            with probing():
                VERDICTS[key] = Known(reading, find(reading, callee, *details))
        except Unrecognized as error:
            VERDICTS[key] = str(error)
    if isinstance(verdict := VERDICTS[key], str):
        raise Unrecognized(verdict)
    return verdict


@contextmanager
def probing() -> Iterator[None]:
    """A model may be patched or copied under any of torch's modes, and its code may raise anything."""
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.device("cpu"),
            _disable_current_modes(),
            # A checkpoint would count what a probe saves.
            torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved),
            warnings.catch_warnings(action="ignore"),
        ):
            yield
    except Unrecognized:
        raise
    except Exception as error:
        raise Unrecognized(f"its probe raised {error!r}") from None


class Trace(TorchDispatchMode):
    """It stops at any other op before that runs, so a probe draws no random number and sends no message."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.names: set[str] = set()
        self.terms: dict[float, None] = {}
        self.factors: dict[float, None] = {}
        self.limits: set[float] = set()

    def __torch_dispatch__(self, op: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        name = op.overloadpacket.__name__.rstrip("_")
        numbers = [float(each) for each in args if type(each) in (int, float)]
        self.names.add(name)
        if name in CLAMPS and numbers:
            self.limits |= {abs(each) for each in numbers} - {inf}
        elif name == "relu":
            self.limits.add(0.0)
        elif name not in SMOOTH and not op.is_view:
            raise Unrecognized(f"it runs aten.{name}")
        elif name == "mul":
            self.factors |= dict.fromkeys(numbers)
        elif name in ("add", "native_layer_norm", "_fused_rms_norm"):
            self.terms |= dict.fromkeys(numbers)
        return op(*args, **(kwargs or {}))


def sample(*shape: int, seed: int = 0) -> Tensor:
    """It leaves the user's random numbers alone."""
    return torch.randn(shape, dtype=torch.float32, generator=torch.Generator().manual_seed(seed))


def as_tuple(result: Any) -> tuple[Tensor, ...]:
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def are_close(expected: Sequence[Tensor], found: Sequence[Tensor], share: float, floor: float) -> bool:
    """Row by row, since the rows differ in magnitude."""
    return len(expected) == len(found) and all(
        a.shape == b.shape and bool(((a - b).abs() <= share * a.abs().amax(-1, keepdim=True).clamp(min=floor)).all())
        for a, b in zip(expected, found, strict=True)
    )


class Probe:
    """What `stock` gives for random tensors: `data` with rows of every magnitude, then `weights`, then `tables`.

    All but the tables have gradients.
    """

    def __init__(
        self,
        stock: Function,
        data: Sequence[Sequence[int]],
        weights: Sequence[Sequence[int]] = (),
        tables: Sequence[Sequence[int]] = (),
        is_traced: bool = True,
    ) -> None:
        self.stock, self.data, self.differentiated = stock, len(data), len(data) + len(weights)
        self.samples = [sample(*shape, seed=seed + 1) for seed, shape in enumerate((*data, *weights, *tables))]
        self.trace = Trace()
        inputs = self.inputs()
        with self.trace if is_traced else nullcontext():
            self.outputs = as_tuple(stock(*inputs))
        self.gradients = self.gradients_of(self.outputs, inputs)

    def inputs(self, dtypes: Sequence[torch.dtype] | None = None) -> list[Tensor]:
        scales = torch.tensor(SCALES, dtype=torch.float32)
        # Within the range of f16.
        scales = scales if dtypes is None else scales.clamp(1e-2, 30)
        inputs = [each.clone() for each in self.samples]
        for each in inputs[: self.data]:
            rows = each.view(-1, each.shape[-1])
            rows *= scales[torch.arange(len(rows)) % len(scales), None]
        if dtypes is not None:
            return [each.to(dtype) for each, dtype in zip(inputs, dtypes, strict=True)]
        return [each.requires_grad_(index < self.differentiated) for index, each in enumerate(inputs)]

    def gradients_of(self, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> Sequence[Tensor]:
        upstream = [sample(*each.shape, seed=100 + seed) for seed, each in enumerate(outputs)]
        return torch.autograd.grad(outputs, inputs[: self.differentiated], upstream)

    def agrees(self, fused: Function, limits: Sequence[float] = (), floor: float = 1e-3) -> bool:
        """Whether `fused`, which has kinks at `limits` alone, gives the same values and gradients in f32.

        A row of gradients counts as at least `floor` in magnitude.
        """
        if self.trace.limits != set(limits) or max(limits, default=0) > SCALES[-1] / 2:
            return False
        inputs = self.inputs()
        outputs = as_tuple(fused(*inputs))
        return are_close(self.outputs, outputs, 2e-5, 1e-30) and are_close(
            self.gradients, self.gradients_of(outputs, inputs), 2e-5, floor
        )

    def dtypes(self, fused: Function, groups: Sequence[int]) -> Dtypes:
        """The code may branch on dtypes, so each combination is proved. Inputs of one group share their dtype."""
        proved: Dtypes = {}
        for half in HALVES:
            for key in product((half, torch.float32), repeat=max(groups) + 1):
                dtypes = [key[group] for group in groups]
                # torch's ops refuse some.
                with suppress(RuntimeError, Unrecognized):
                    inputs = self.inputs(dtypes)
                    with Trace() as trace:
                        expected = as_tuple(self.stock(*inputs))
                    found, limits = as_tuple(fused(*self.inputs(dtypes))), torch.finfo(half)
                    is_alike = trace.limits == self.trace.limits and len({each.dtype for each in expected}) == 1
                    if is_alike and are_close(expected, found, 4 * limits.eps, limits.tiny):
                        proved[key] = expected[0].dtype
        return proved

    def mismatches(self, fused: Function) -> int:
        """The elements that round differently in bf16."""
        inputs = self.inputs([torch.bfloat16] * len(self.samples))
        return int((self.stock(*inputs) != fused(*inputs)).sum())


def may_give(given: Tensor, wanted: torch.dtype | None) -> bool:
    """Whether a result in the dtype of `given` will do. Under autocast, the next product would round one in f32."""
    return wanted == given.dtype or (wanted == torch.float32 and torch.is_autocast_enabled(given.device.type))
