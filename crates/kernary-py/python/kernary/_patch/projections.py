"""Linear layers that a block may compute in their place: torch's, and PEFT's LoRA around one."""

from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from kernary._backend import DEVICES
from kernary._native import UnsupportedError

from .guards import Function, is_own_forward, is_plain, origin
from .probes import probing, sample
from .reading import Unrecognized
from .stand_ins import StandIn

FP8_MARK = "_kernary_fp8"
"""An attribute of the layers that multiply in FP8."""
CALL, LINEAR, DROPOUT, IDENTITY = nn.Module.__call__, nn.Linear.forward, nn.Dropout.forward, nn.Identity.forward


Adapter = tuple[Tensor, Tensor, float, float]
"""A, B, the scaling of their term, and the share that dropout takes of their input."""
Projection = tuple[Tensor, Tensor | None, bool, Adapter | None]
"""The weight, the bias, whether it multiplies in FP8, and the adapter."""


def blocks_of(model: nn.Module) -> list[nn.Module]:
    return [each for stack in model.modules() if isinstance(stack, nn.ModuleList) for each in stack]


def is_bare(module: nn.Module) -> bool:
    """Whether a call of `module` runs its forward and nothing else, global hooks aside."""
    state = module.__dict__
    return not (
        state["_forward_hooks"]
        or state["_forward_pre_hooks"]
        or state["_backward_hooks"]
        or state["_backward_pre_hooks"]
        or state.get("_compiled_call_impl")
        or type(module).__call__ is not CALL
        or ("forward" in state and not is_own_forward(module, state["forward"]))
    )


def projection_of(module: nn.Module, may_bypass: Function) -> Projection | None:
    """What `module` multiplies by now. Nothing is remembered, so merging, loading and casting need no care."""
    forward, state = type(module).forward, module.__dict__
    if forward is not LINEAR:
        return adapted(module, may_bypass) if "lora_variant" in state and is_lora(forward) else None
    # FSDP1 sets views of its flat parameter as plain attributes.
    held: Any = state if "weight" in state else state["_parameters"]
    weight, bias = held.get("weight"), state.get("bias", state["_parameters"].get("bias", NotImplemented))
    if not is_plain(weight) or weight.dim() != 2 or not (bias is None or is_plain(bias)):
        return None
    return weight, bias, FP8_MARK in state, None


def dropout_of(module: nn.Module) -> float | None:
    """The share of its input that `module` now drops, if that is all it does."""
    forward = type(module).forward
    if forward is IDENTITY or (forward is DROPOUT and not (module.training and module.p)):
        return 0.0
    share: Any = module.p if forward is DROPOUT and not module.inplace else None
    return share if type(share) is float and 0 < share < 1 else None


def adapted(module: Any, may_bypass: Function) -> Projection | None:
    children = module.__dict__["_modules"]
    if not may_bypass(children["base_layer"]) or (base := projection_of(children["base_layer"], may_bypass)) is None:
        return None
    is_disabled, is_merged = module.disable_adapters, module.merged
    if base[3] is not None or (is_disabled and is_merged):
        return None
    firsts, seconds, dropouts = (
        children["lora_A"]._modules,
        children["lora_B"]._modules,
        children["lora_dropout"]._modules,
    )
    names = [] if is_disabled or is_merged else [each for each in module.active_adapters if each in firsts]
    if len(names) != 1:
        return None if names else base
    (name,) = names
    first, second, dropout, scaling = firsts[name], seconds[name], dropouts[name], module.scaling[name]
    if name in module.lora_variant or not (may_bypass(first) and may_bypass(second) and may_bypass(dropout)):
        return None
    match projection_of(first, may_bypass), projection_of(second, may_bypass), dropout_of(dropout):
        case (a, None, _, None), (b, None, _, None), float(share) if (
            type(scaling) in (int, float) and a.dtype is b.dtype
        ):
            (rank, width), (count, other_rank) = a.shape, b.shape
            return (
                (*base[:3], (a, b, scaling, share)) if (count, width) == base[0].shape and rank == other_rank else None
            )
    return None


@cache
def is_lora(forward: Function) -> bool:
    """Whether this is PEFT's forward, and on a probe does in each state what `adapted` takes it to."""
    if (origin(forward), forward.__qualname__) != ("peft.tuners.lora.layer", "Linear.forward"):
        return False

    def linear(weight: Tensor) -> StandIn:
        return Factor(None, {"weight": weight})

    try:
        with probing():
            x, weight, a, b = (sample(*shape, seed=seed) for seed, shape in enumerate([(3, 5), (4, 5), (2, 5), (4, 2)]))
            parts = {"lora_A": linear(a), "lora_B": linear(b), "lora_dropout": torch.tanh, "scaling": 3.0}
            state: dict[str, Any] = {name: {"own": part, "other": None} for name, part in parts.items()}
            state |= {"base_layer": linear(weight), "active_adapters": ["own", "absent"], "lora_variant": {}}
            state |= {"_check_forward_args": lambda _: None, "_cast_input_dtype": Tensor.to}
            term = 3 * x.tanh() @ a.T @ b.T
            return all(
                torch.allclose(
                    forward(StandIn(None, state | {"disable_adapters": is_disabled, "merged": is_merged}), x),
                    x @ weight.T + (0 if is_disabled or is_merged else term),
                    atol=1e-4,
                )
                for is_disabled, is_merged in [(False, False), (True, False), (False, True)]
            )
    except Unrecognized:
        return False


class Factor(StandIn):
    def __call__(self, x: Tensor) -> Any:
        return x @ self.weight.T


@cache
def product_refusal(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why `device` has no product of its own for factors of `dtype`, with a bias and a sum in the same kernel."""
    try:
        factor = torch.empty(64, 64, dtype=dtype, device=device)
        result = torch.empty(64, 64, dtype=dtype if dtype.itemsize > 1 else torch.bfloat16, device=device)
        answer = DEVICES[device].query("linear", x=factor, weight=factor, y=result)
    except (RuntimeError, ValueError) as error:
        return str(error)
    if answer["kernel"] not in (None, "linear/composed"):
        return None
    return "; ".join(answer["refusals"]) or f"{device} has no kernel of its own for `linear`"


def require_fp8(device: torch.device) -> None:
    """The CPU multiplies the codes exactly, which is slow but shows what FP8 does to a model."""
    if device.type != "cpu" and (reason := product_refusal(device, torch.float8_e4m3fn)):
        raise UnsupportedError(f'patch: `precision` is "fp8", but {device} has no FP8 products: {reason}')
