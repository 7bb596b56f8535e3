"""The loss of a language model, causal or masked, fused with its head where the logits are not wanted at once."""

import inspect
import sys
from dataclasses import is_dataclass
from functools import cache
from types import FrameType
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.loss import loss_utils
from transformers.utils.generic import ModelOutput

from .calls import Call, Caller, is_capturing
from .checkpointing import as_in_forward_pass
from .decorators import redecorated
from .forward import positional_names
from .guards import Function, bypass_obstacle, is_plain, origin
from .logits import Recipe
from .outputs import deferring_classes
from .partitions import is_managed_by_fsdp, is_partitioned
from .reading import Unrecognized
from .rehearsal import losses_agree, rehearse
from .report import SWITCHED_OFF, Outcomes
from .rewriting import RewrittenForward
from .source import at

Bindings = tuple[tuple[Any, str, tuple[str, ...]], ...]
"""Functions that a fused loss does not call, by owner and name, with the Python modules that may define them."""
OF_LOSS: Bindings = (
    (loss_utils, "ForCausalLMLoss", (loss_utils.__name__,)),
    (loss_utils, "ForMaskedLMLoss", (loss_utils.__name__,)),
    (loss_utils, "fixed_cross_entropy", (loss_utils.__name__,)),
    (nn.functional, "cross_entropy", ("torch.nn.functional",)),
)
OF_HEAD: Bindings = (
    (nn.Linear, "forward", ("torch.nn.modules.linear",)),
    (nn.Linear, "__call__", ("torch.nn.modules.module",)),
    # DeepSpeed puts a `linear` of its own into torch when it builds a partitioned model.
    (nn.functional, "linear", ("deepspeed.runtime.zero.linear",)),
)


def replaced_among(bindings: Bindings) -> str | None:
    for owner, name, homes in bindings:
        if not is_own(getattr(owner, name), homes):
            return f"{owner.__name__}.{name} was replaced"
    return None


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_own(function: object, homes: tuple[str, ...]) -> bool:
    return function is torch._C._nn.linear or origin(function) in homes


@cache
def on_stand_in(decorated: Function, code: Function) -> Function:
    """The decorators still get the model, since one looks up by its class which outputs to record."""
    return redecorated(decorated, lambda _, *args, _kernary_self, **kwargs: code(_kernary_self, *args, **kwargs))


def records_outputs(module: nn.Module) -> bool:
    def is_recorder(function: Function) -> bool:
        return origin(function) == "transformers.utils.output_capturing"

    return is_recorder(inspect.unwrap(type(module).forward, stop=is_recorder))


def path_to_head(model: nn.Module) -> tuple[str, ...]:
    if not isinstance(model, PreTrainedModel) or "labels" not in positional_names(type(model).forward):
        raise Unrecognized("it takes no labels")
    try:
        head = model.get_output_embeddings()  # type: ignore[no-untyped-call]
    except (AttributeError, NotImplementedError):
        head = None
    names = [name for name, module in model.named_modules() if module is head and name]
    if not names:
        raise Unrecognized("it has no output embeddings")
    return tuple(names[0].split("."))


class FusedLoss(RewrittenForward):
    def __init__(self, module: nn.Module, disabled: frozenset[str]) -> None:
        self.path = path_to_head(module)
        super().__init__(module, disabled)
        code = self.inner.__code__
        self.has_loss_function = "loss_function" in code.co_names
        self.loss_flaw = replaced_among(OF_LOSS) or (None if losses_agree() else "its loss differs on a probe")
        if self.inner is not self.body or "__class__" in code.co_freevars:
            self.loss_flaw = f"the forward of {type(module).__name__} calls another forward"
        self.head_flaw = self.loss_flaw or rehearse(module, self.path)
        if any(records_outputs(at(module, self.path[:end])) for end in range(1, len(self.path))):
            self.head_flaw = "the head is within another model, which records its outputs"
        named = (self.inner.__globals__.get(name) for name in code.co_names)
        self.output_classes = {each: deferring_classes(each) for each in named if holds_logits(each)}

    def adopt(self, stock: Function) -> None:
        super().adopt(stock)
        self.forward_on = on_stand_in(stock, self.code)

    def run(self, *args: Any, skip_logits: bool | None = None, **kwargs: Any) -> Any:
        model, names = self.module, self.names[: len(args)]
        if 1 < len(args) == len(names) and kwargs.keys().isdisjoint(names):
            args, kwargs = (), {**dict(zip(names, args, strict=True)), **kwargs}
        forward = self.current_forward()
        is_possible = kwargs.get("labels") is not None and self.fuses()
        if not (is_possible and as_in_forward_pass((model, "loss"), self.loss_obstacle() is None)):
            return forward(model, *args, **kwargs)

        return_dict = kwargs.get("return_dict")
        return_dict = model.config.return_dict if return_dict is None else return_dict
        if skip_logits is None:
            # A tuple cannot defer its logits, evaluation usually wants them, and DataParallel gathers them.
            is_for_loss = model.training or is_evaluating_loss_alone()
            skip_logits = is_for_loss and return_dict and not getattr(model, "_is_replica", False)
        # A graph's replay runs no Python.
        call = Call(keeps_logits=return_dict and not is_capturing())
        is_causal = self.is_causal()
        # Within compiled code, torch's own loss modules take only tensors.
        skip_logits = skip_logits and (is_causal or not torch.compiler.is_compiling())
        if not (skip_logits and as_in_forward_pass((model, "head"), self.head_obstacle() is None)):
            if is_causal and "cross_entropy" not in self.disabled:
                stand_in = Caller(model, {"loss_function": call.causal_loss})
                return self.forward_on(model, *args, _kernary_self=stand_in, **kwargs)
            return forward(model, *args, **kwargs)

        overrides: dict[str, Any] = {self.path[0]: call.toward_head(getattr(model, self.path[0]), self.path[1:])}
        if is_causal:
            overrides["loss_function"] = call.causal_loss
        labels = kwargs.get("shift_labels")
        call.count_early(kwargs["labels"] if labels is None else labels, kwargs.get("ignore_index", -100))
        inputs = kwargs if return_dict else {**kwargs, "return_dict": True}
        output = self.forward_on(model, *args, _kernary_self=Caller(model, overrides), **inputs)
        if not isinstance(output, ModelOutput):
            return call.settled(output)
        output = self.rebuilt(output, call)
        return output if return_dict else output.to_tuple()

    def rebuilt(self, output: ModelOutput, call: Call) -> Any:
        values, cls = {name: call.settled(value) for name, value in output.items()}, type(output)
        classes = self.output_classes.get(cls)
        if classes is not None and call.keeps_logits:
            return classes[1 if call.is_sharded else 0](**values)
        return cls(**{name: each.tensor() if isinstance(each, Recipe) else each for name, each in values.items()})

    def is_causal(self) -> bool:
        return self.has_loss_function and self.module.loss_function is loss_utils.ForCausalLMLoss

    def loss_obstacle(self) -> str | None:
        if (
            self.has_loss_function
            and not self.is_causal()
            and self.module.loss_function is not loss_utils.ForMaskedLMLoss
        ):
            return "its loss_function is not transformers' own"
        return replaced_among(OF_LOSS) or self.loss_flaw

    def head_obstacle(self) -> str | None:
        if "linear_cross_entropy" in self.disabled:
            return SWITCHED_OFF
        module = self.module
        for index, name in enumerate(self.path, 1):
            module, is_head = getattr(module, name), index == len(self.path)
            if reason := bypass_obstacle(module, but_fsdp=is_head):
                return f"{name}: {reason}"
            # ZeRO is not asked to gather them. A bias there is the head's own, by a second name.
            if not is_head and is_partitioned(module) and any(each != "bias" for each in module._parameters):
                return f"{name} has weights of its own"
        cls = type(module)
        if (
            not isinstance(module, nn.Linear)
            or cls.forward is not nn.Linear.forward
            or cls.__call__ is not nn.Linear.__call__
        ):
            return f"{self.path[-1]} is a {cls.__module__}.{cls.__name__}"
        # ZeRO would gather the weight for a look at it, and FSDP may show only a shard of it until the head is called.
        if not (is_partitioned(module) or is_managed_by_fsdp(module) or is_plain(module.weight)):
            return f"the weight of {self.path[-1]} is a {type(module.weight).__name__}"
        return replaced_among(OF_HEAD) or self.head_flaw

    def outcomes(self) -> Outcomes:
        reason = self.loss_obstacle()
        found = self.outcome("linear_cross_entropy", reason or self.head_obstacle())
        if reason is None and any(found.values()) and self.is_causal():
            found |= self.outcome("cross_entropy", None)
        return super().outcomes() | found


def holds_logits(cls: Any) -> bool:
    is_output = isinstance(cls, type) and issubclass(cls, ModelOutput) and is_dataclass(cls)
    return is_output and "logits" in cls.__dataclass_fields__


def is_evaluating_loss_alone() -> bool:
    """Trainer tells a model this only with `use_liger_kernel`. After a wrong answer the logits still come when read."""
    frame: FrameType | None = None if torch.compiler.is_compiling() else sys._getframe()
    while frame is not None and frame.f_code.co_name != "prediction_step":
        frame = frame.f_back
    return frame is not None and frame.f_locals.get("prediction_loss_only") is True
