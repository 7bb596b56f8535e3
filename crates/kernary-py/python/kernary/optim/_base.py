"""What the optimizers share: sorting parameters into calls, loss scaling, clipping and state dicts."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from kernary._backend import DEVICES
from kernary.optim import _layout, _partitions, _scaling, _sharding, _state, _state_dict
from kernary.optim._sharding import Sharding
from kernary.optim._state import Form, Group, State

_SEED_STRIDE = 0x9E3779B97F4A7C15
"""Gives each call of a step a seed of its own, since an op tells tensors apart only within its list."""

Slots = dict[str, Any]


class Update(NamedTuple):
    """A parameter that is to be stepped."""

    param: Tensor
    grad: Tensor
    copy: Tensor | None = None
    """Receives the new value in 16 bits."""
    grad_norm: float | None = None
    """The norm to clip by, if not that of all gradients."""


@dataclass
class Batch:
    """The updates of one call, which share a group, a device, a dtype and a sharding."""

    group: Group
    sharding: Sharding | None
    form: Form
    updates: list[Update] = field(default_factory=list)
    states: list[State] = field(default_factory=list)
    staged: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    """Tensors that the op cannot write, each with the copy that it writes instead."""


class FusedOptimizer(torch.optim.Optimizer):
    _op: ClassVar[str]
    _has_checked_ranks = False
    _enclosing: Callable[[], torch.optim.Optimizer | None] = staticmethod(lambda: None)
    _step_supports_amp_scaling = _scaling.TakesScaledGradients()

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        self._given, self._enclosing = _partitions.GivenParameters(), _partitions.enclosing_optimizer()
        super().__init__(params, defaults | {_state_dict.VERSION_KEY: _state_dict.VERSION})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if not hasattr(self, "_given"):
            self._given = _partitions.GivenParameters()
            for group in self.param_groups:
                self._given.add(group)
            if self.defaults[_state_dict.VERSION_KEY] == 1:
                _state_dict.upgrade_pickled(self._op, self)

    def _options(self, group: Group) -> Slots:
        """The slots that are particular to this optimizer."""
        raise NotImplementedError

    def _settings(self, group: Group) -> Slots:
        if not isinstance(option := group["stochastic_rounding"], int | None):
            raise ValueError(f"{self._op}: `stochastic_rounding` is {option!r}, but must be True, False or a seed")
        if group["master_weights"] and _state.rounding_seed(group) is not None:
            raise ValueError(f"{self._op}: `master_weights` and `stochastic_rounding` are both set, but bf16 takes one")
        beta1, beta2 = group["betas"]
        settings = {"beta1": beta1, "beta2": beta2, "eps": group["eps"], "weight_decay": group["weight_decay"]}
        limit = None if group["max_grad_norm"] in (0, math.inf) else group["max_grad_norm"]
        return settings | {"lr": group["lr"], "max_grad_norm": limit} | self._options(group)

    def _check(self, group: Group) -> None:
        """Has the op judge the settings, on an empty list."""
        settings, norm = self._settings(group), torch.zeros((), dtype=torch.float32, device="cpu")
        lists: Slots = {"params": [], "grads": [], "m": [], "v": []}
        DEVICES[norm.device].run(self._op, **lists, **settings, step=norm.long(), grad_norm=norm, skip_non_finite=True)

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check(self.defaults | param_group)
        super().add_param_group(param_group)
        self._given.add(self.param_groups[-1])

    @_disable_dynamo
    @torch.no_grad()
    def _run(self, updates: list[list[Update]], loss_scale: float = 1.0) -> list[tuple[Batch, Slots]]:
        """Takes a step with each group's updates, and returns the calls. A device's are all checked before any runs."""
        for group in self.param_groups:
            if self._op == "lamb" or self._settings(group)["max_grad_norm"] is not None:
                self._given.require_whole(self._op, group)
        batches = enumerate(self._batches(updates))
        calls = [(batch, self._slots(batch, number) | {"loss_scale": loss_scale}) for number, batch in batches]
        if calls and not self._has_checked_ranks:
            self._check_ranks(calls)
            self._has_checked_ranks = True
        self._scale_and_clip(calls)
        self._launch(calls)
        for batch, _ in calls:
            for tensor, copy in batch.staged:
                tensor.copy_(copy)
        written = [tensor for group in updates for u in group for tensor in (u.param, u.copy) if tensor is not None]
        torch.autograd.graph.increment_version(written)
        return calls

    def _check_ranks(self, calls: list[tuple[Batch, Slots]]) -> None:
        meshes: dict[Any, None] = {}
        facts = []
        for batch, _ in calls:
            params = [update.param for update in batch.updates]
            if batch.sharding is not None:
                meshes[batch.sharding.mesh] = None
                settings = self._settings(batch.group).items()
                facts += [f"{name}={value}" for name, value in settings if not isinstance(value, Tensor)]
                facts += [f"a parameter of {param.dtype}{list(param.shape)}" for param in params]
        if meshes:
            _sharding.require_agreement(self._op, meshes, facts)

    def _launch(self, calls: list[tuple[Batch, Slots]]) -> None:
        by_device = defaultdict(list)
        for batch, slots in calls:
            by_device[batch.updates[0].param.device].append(slots)
        for device, its_calls in by_device.items():
            DEVICES[device].run_all(self._op, its_calls)

    def _batches(self, updates: list[list[Update]]) -> list[Batch]:
        batches: dict[object, Batch] = {}
        ties = _layout.Ties(self._op)
        for group, its_updates in zip(self.param_groups, updates, strict=True):
            for update in its_updates:
                param = update.param
                self._require_dense(update.grad)
                sharding = _sharding.of(self._op, param)
                turn = ties.turn(param, group)
                key = (id(group), param.device, param.dtype, update.copy is None, update.grad_norm, sharding, turn)
                if (batch := batches.get(key)) is None:
                    batch = batches[key] = Batch(group, sharding, Form(group, param.dtype))
                batch.updates.append(update)
                batch.states.append(self._state_of(param, batch.form))
        return list(batches.values())

    def _state_of(self, param: Tensor, form: Form) -> State:
        state: State | None = self.state.get(param)
        if state is None or not _state.has_begun(state):
            self._require_no_capture(param, "take its first step")
            state = self.state[param] = (state or {}) | form.fresh(param)
        elif not form.fits(state, param):
            self._require_no_capture(param, "move its state to its parameter")
            form.require_same_amsgrad(self._op, state)
            fitted = form.copy_of(state, param, f"{self._op}: a parameter's state")
            state.clear()
            state.update(fitted)
        return state

    def _slots(self, batch: Batch, number: int) -> Slots:
        """Those of the step's call with this `number`."""
        params, grads, copies, _ = zip(*batch.updates, strict=True)
        first, slots = params[0], self._settings(batch.group)
        lists: _layout.Lists = {"params": params, "grads": grads}
        moments = {slot: key for slot, key in _state.MOMENTS.items() if key in batch.form.keys}
        lists |= {slot: [state[key] for state in batch.states] for slot, key in moments.items()}
        if copies[0] is not None:
            if first.dtype != torch.float32:
                raise ValueError(f"{self._op}: `output_params` needs parameters in float32, not {first.dtype}")
            lists["copies"] = copies
        elif batch.form.has_master:
            lists |= {"params": [state["master"] for state in batch.states], "synced_copies": params}
        if batch.sharding is not None:
            for slot, tensors in lists.items():
                lists[slot] = list(map(partial(_sharding.matching_part, self._op, slot), tensors, params))
        lists, batch.staged = _layout.contiguous(self._op, lists)

        if batch.form.dtype == torch.bfloat16 and (seed := _state.rounding_seed(batch.group)) is not None:
            slots |= {"stochastic_rounding": True, "seed": (seed + number * _SEED_STRIDE) % 2**63}
        if isinstance(slots["lr"], Tensor):
            if slots["lr"].is_cuda:
                slots |= {"lr": 1.0, "lr_factor": slots["lr"].to(first.device, torch.float32)}
            elif _is_capturing(first):
                raise RuntimeError(f"{self._op}: `lr` is a tensor on the host, but a graph needs one on {first.device}")
        # Nothing reads the call's own count, since each parameter has one.
        calls = torch.zeros((), dtype=torch.int64, device=first.device)
        return slots | lists | {"step": calls, "tensor_steps": [state["step"] for state in batch.states]}

    def _scale_and_clip(self, calls: list[tuple[Batch, Slots]]) -> None:
        scale, found_inf = getattr(self, "grad_scale", None), getattr(self, "found_inf", None)
        global_norm = None
        for batch, slots in calls:
            device, given = batch.updates[0].param.device, batch.updates[0].grad_norm
            if slots["max_grad_norm"] is not None and given is None:
                if global_norm is None:
                    global_norm = self._gradient_norm(calls)
                slots["grad_norm"] = global_norm.to(device)
            elif slots["max_grad_norm"] is not None or found_inf is not None:
                slots["grad_norm"] = torch.full((), given or 0.0, dtype=torch.float32, device=device)
            if scale is not None:
                slots["loss_scale_factor"] = scale.to(device, torch.float32)
            if found_inf is not None:
                # The kernel skips a step whose norm is not finite.
                slots["grad_norm"] = torch.where(found_inf.to(device) != 0, math.inf, slots["grad_norm"])
                slots["skip_non_finite"] = True

    def _gradient_norm(self, calls: list[tuple[Batch, Slots]]) -> Tensor:
        by_place: dict[tuple[torch.device, Sharding | None], list[Tensor]] = defaultdict(list)
        norms = []
        if (enclosing := self._enclosing()) is not None:
            # It shares out the parameters, but every rank has all of their gradients.
            for group in enclosing.param_groups:
                for update in with_gradients(group):
                    by_place[update.grad.device, None].append(update.grad)
        else:
            for batch, slots in calls:
                by_place[batch.updates[0].param.device, batch.sharding].extend(slots["grads"])
        for (device, sharding), grads in by_place.items():
            norm = torch.empty((), dtype=torch.float32, device=device)
            DEVICES[device].run("grad_norm", grads=grads, norm=norm)
            norms.append(norm if sharding is None else sharding.add_up(norm.square()).sqrt())
        return norms[0] if len(norms) == 1 else torch.stack([norm.to(norms[0].device) for norm in norms]).norm()

    def _require_dense(self, grad: Tensor) -> None:
        if grad.layout != torch.strided:
            raise ValueError(f"{self._op}: a gradient is {grad.layout}, but must be dense")

    def _require_no_capture(self, tensor: Tensor, what: str) -> None:
        if _is_capturing(tensor):
            raise RuntimeError(f"{type(self).__name__} cannot {what} during graph capture; take such a step before")

    def state_dict(self) -> dict[str, Any]:
        """torch's `AdamW` loads that of `FusedAdamW`. Reading the step counts waits for the device."""

        def export_counts(_: object, saved: dict[str, Any]) -> None:
            for key in _state_dict.all_keys(saved) & saved["state"].keys():
                saved["state"][key] = _state_dict.exported(saved["state"][key])

        with self.register_state_dict_post_hook(export_counts, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of torch's `AdamW` and DeepSpeed's `FusedLamb`. On an error, nothing changes.

        If both sides have `param_names`, parameters are matched by name, and otherwise by their order. The optimizer
        keeps the master weights or stochastic rounding that it has.
        """
        states: dict[Any, Any] = {}
        rates = [group["lr"] for group in self.param_groups]

        def take_states(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [[len(group["params"]) for group in of] for of in (saved["param_groups"], self.param_groups)]
            if sizes[0] != sizes[1]:
                raise ValueError(f"the state's groups have {sizes[0]} parameters, but the optimizer's have {sizes[1]}")
            groups = []
            for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
                settings = {key: own[key] for key in self.defaults if key in own}
                names = {"param_names": own["param_names"]} if "param_names" in own else {}
                groups.append(
                    _state_dict.with_rounding_of(own, settings | _state_dict.upgraded(self._op, group) | names)
                )
                self._check(groups[-1])
                for param, key in zip(own["params"], _state_dict.keys_of_params(own, group), strict=True):
                    if _state.has_begun(entry := saved["state"].get(key, {})):
                        states[param] = Form(groups[-1], param.dtype).copy_of(entry, param, f"parameter {key}'s state")
                    elif entry:
                        states[param] = dict(entry)
            keys = _state_dict.all_keys(saved)
            states.update((key, value) for key, value in saved["state"].items() if key not in keys)
            return {"state": {}, "param_groups": groups}

        def put_states(_: object) -> None:
            self.state.update(states)
            _state_dict.keep_rate_tensors(rates, self)

        # As the innermost hooks, so that the user's own see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)


def with_gradients(group: Group) -> list[Update]:
    return [Update(param, grad) for param in group["params"] if (grad := param.grad) is not None]


def _is_capturing(tensor: Tensor) -> bool:
    return tensor.is_cuda and torch.cuda.is_current_stream_capturing()
