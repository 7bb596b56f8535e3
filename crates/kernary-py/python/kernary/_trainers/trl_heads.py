"""kernary's heads in TRL's trainers.

TRL runs a model's decoder and then an autograd function of its own on the head's weight, and has no hook for that.
Only those two functions are stood in for. Masks, scales, losses and metrics remain TRL's code.
"""

import inspect
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.deepspeed import is_deepspeed_zero3_enabled
from trl.trainer.utils import maybe_gather_lm_head_ctx

from kernary import _dtypes, functional
from kernary._patch.guards import is_served, is_transformed
from kernary._patch.marks import fuses_head
from kernary._patch.partitions import is_partitioned

from .agreement import disagreement

Results = tuple[Tensor | None, ...]
Probe = tuple[Callable[..., Results], Sequence[tuple[int, ...]]]
"""A function of a head and of tensors, and the shapes of those."""

STATISTICS = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1")


@dataclass(frozen=True)
class StandIn:
    name: str
    """The global through which TRL calls its function."""
    caller: tuple[str, str]
    """The function of TRL that has the model at hand, and its variable. A gathered weight does not show its model."""
    fused: Callable[..., Results | None]
    """It takes the arguments of TRL's `forward` by name, and gives None for a call that it does not serve."""
    probes: Callable[[], Iterator[Probe]]

    def install(self, module: ModuleType) -> None:
        if (stock := getattr(module, self.name, None)) is None:
            return

        @torch.compiler.disable  # type: ignore[untyped-decorator]
        def apply(*args: Any) -> Any:
            if fuses_head(self.calling_model()) and not is_transformed() and is_proved():
                tensors = (each for each in args if isinstance(each, Tensor) and each.is_floating_point())
                if all(map(is_served, tensors)) and (results := self.answer(stock, *args)) is not None:
                    return results
            return stock.apply(*args)

        @cache
        def is_proved() -> bool:
            if (flaw := self.flaw_in(stock)) is not None:
                warnings.warn(f"kernary leaves this release of TRL its own {stock.__name__}: {flaw}", stacklevel=2)
            return flaw is None

        setattr(module, self.name, type(stock.__name__, (stock,), {"apply": staticmethod(apply)}))

    def calling_model(self) -> Any:
        function, variable = self.caller
        frames = (frame for frame, _ in traceback.walk_stack(None) if frame.f_code.co_name == function)
        return next((frame.f_locals.get(variable) for frame in frames), None)

    def answer(self, stock: Any, *args: Any) -> Results | None:
        """An argument that `fused` does not know must have its default, as it has in the probes."""
        signature, known = signature_of(stock.forward), signature_of(self.fused).parameters
        call = signature.bind(None, *args)
        call.apply_defaults()
        _, *arguments = call.arguments.items()
        if any(name not in known and value is not signature.parameters[name].default for name, value in arguments):
            return None
        return self.fused(**{name: value for name, value in arguments if name in known})

    def flaw_in(self, stock: Any) -> str | None:
        def compared(head: Callable[..., Any], probe: Callable[..., Results], *tensors: Tensor) -> tuple[Tensor, ...]:
            results = probe(head, *map(as_gathered, tensors))
            # A probe differentiates every result, so each gets a place in the graph.
            anchor = 0 * tensors[0].sum()
            return tuple(anchor if each is None else anchor + each for each in results)

        theirs, ours = partial(compared, stock.apply), partial(compared, partial(self.answer, stock))
        flaws = (disagreement(partial(theirs, probe), partial(ours, probe), shapes) for probe, shapes in self.probes())
        return next(filter(None, flaws), None)


signature_of = cache(inspect.signature)


def as_gathered(tensor: Any) -> Tensor:
    """Under ZeRO-3, TRL asks every weight for its status."""
    if is_deepspeed_zero3_enabled():  # type: ignore[no-untyped-call]
        from deepspeed.runtime.zero.partition_parameters import ZeroParamStatus

        tensor.ds_status = ZeroParamStatus.AVAILABLE
    return tensor  # type: ignore[no-any-return]


def head_for(hidden: Tensor, weight: Tensor, bias: Tensor | None, classes: int | None) -> tuple[Any, Any]:
    """The weight and bias as TRL multiplies by them: their first `classes` rows, in the dtype of `hidden`."""

    def prepared(tensor: Tensor) -> Tensor:
        dtype = tensor.dtype if _dtypes.of_autocast(hidden) else hidden.dtype
        # ZeRO-3 frees what it has gathered. A copy lasts until the backward pass, where TRL would gather again.
        return (tensor if classes is None else tensor[:classes]).to(dtype, copy=is_partitioned(tensor))

    with maybe_gather_lm_head_ctx(weight, bias):
        return prepared(weight), None if bias is None else prepared(bias)


def log_probs(
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None,
    logit_scale: float,
    outputs: Sequence[str],
    vocab_size: int | None,
) -> Results | None:
    """`chunk_size` sizes TRL's tiles, and changes no result."""
    if not {"log_probs", *STATISTICS}.issuperset(outputs):
        return None
    weight, bias = head_for(hidden, weight, bias, vocab_size)
    scores = functional.linear_log_probs(
        hidden, weight, targets, bias, temperature=temperature, logit_scale=logit_scale, softcap=final_logit_softcapping
    )
    values = (scores.entropy, scores.log_collision, scores.mean_logit, scores.top_token == targets)
    wanted = (value if name in outputs else None for name, value in zip(STATISTICS, values, strict=True))
    return scores.log_probs, *wanted, None


def log_probs_probes() -> Iterator[Probe]:
    def plain(head: Any, hidden: Tensor, weight: Tensor) -> Any:
        return head(hidden / 2, weight, None, torch.arange(6) % 5, 1.0, 4, None, 1.0, ("log_probs",))

    def with_every_option(head: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Any:
        return head(hidden / 2, weight, bias, torch.arange(6) % 3, 0.7, 4, 3.0, 0.5, STATISTICS, None, None, 3)

    yield plain, [(6, 4), (5, 4)]
    yield with_every_option, [(6, 4), (5, 4), (5,)]


def divergence(
    student_hidden: Tensor,
    student_weight: Tensor,
    student_bias: Tensor | None,
    teacher_hidden: Tensor,
    teacher_weight: Tensor,
    teacher_bias: Tensor | None,
    beta: float,
    temperature: float,
    student_logit_scale: float,
    student_final_logit_softcapping: float | None,
    teacher_logit_scale: float,
    teacher_final_logit_softcapping: float | None,
    vocab_size: int | None,
) -> Any:
    weight, bias = head_for(student_hidden, student_weight, student_bias, vocab_size)
    teacher_weight, teacher_bias = head_for(teacher_hidden, teacher_weight, teacher_bias, vocab_size)
    # TRL does not freeze a teacher, but gives it no gradient.
    return functional.linear_jsd(
        student_hidden,
        weight,
        teacher_hidden.detach(),
        teacher_weight.detach(),
        bias=bias,
        teacher_bias=None if teacher_bias is None else teacher_bias.detach(),
        beta=beta,
        temperature=temperature,
        logit_scale=student_logit_scale,
        softcap=student_final_logit_softcapping,
        teacher_logit_scale=teacher_logit_scale,
        teacher_softcap=teacher_final_logit_softcapping,
        reduction="none",
        return_entropy=True,
    )


def divergence_probes() -> Iterator[Probe]:
    def probe(beta: float, options: Sequence[object], head: Any, hidden: Tensor, weight: Tensor, bias: Tensor) -> Any:
        teacher = (as_gathered(each.detach().cos()) for each in (hidden[:, :3], weight[:, :3], bias))
        return head(hidden / 2, weight, bias, *teacher, beta, *options)

    for beta, options in ((0.0, ()), (1.0, ()), (0.3, (0.7, 0.5, 3.0, 2.0, 4.0, 4))):
        yield partial(probe, beta, options), [(6, 4), (5, 4), (5,)]


LOG_PROBS = StandIn("_ChunkedLogProbFunction", ("_fused_forward", "self"), log_probs, log_probs_probes)
DIVERGENCE = StandIn("ChunkedDivergenceFunction", ("_compute_loss", "unwrapped_student"), divergence, divergence_probes)
