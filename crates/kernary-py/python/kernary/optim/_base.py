"""What the optimizers share: sorting parameters into calls, loss scaling, clipping and state dicts."""

import math
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from kernary._backend import DEVICES
from kernary.optim import _sharding, _state
from kernary.optim._sharding import Sharding
from kernary.optim._state import Group, State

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
    """The updates of one call, which share a group, a step count, a device, a dtype and a sharding."""

    group: Group
    sharding: Sharding | None
    updates: list[Update]
    states: list[State]


class FusedOptimizer(torch.optim.Optimizer):
    _op: ClassVar[str]
    _has_checked_ranks = False
    # GradScaler then leaves `grad_scale` and `found_inf` on the optimizer, in place of reading them on the host.
    _step_supports_amp_scaling = True

    def __init__(self, params: ParamsT, defaults: Group) -> None:
        super().__init__(params, defaults | {_state.VERSION_KEY: _state.VERSION})

    def _options(self, group: Group) -> Slots:
        """The slots that are particular to this optimizer."""
        raise NotImplementedError

    def _settings(self, group: Group) -> Slots:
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

    @_disable_dynamo
    @torch.no_grad()
    def _run(self, updates: list[list[Update]], loss_scale: float = 1.0) -> list[tuple[Batch, Slots]]:
        """Takes a step with each group's updates, and returns the calls. A device's are all checked before any runs."""
        batches = self._batches(updates)
        calls = [(batch, self._slots(batch) | {"loss_scale": loss_scale}) for batch in batches]
        if calls and not self._has_checked_ranks:
            self._check_ranks(calls)
            self._has_checked_ranks = True
        self._scale_and_clip(calls)
        self._launch(calls)
        written = [tensor for group in updates for u in group for tensor in (u.param, u.copy) if tensor is not None]
        torch.autograd.graph.increment_version(written)
        self._versions = {id(param): param._version for param in written}
        return calls

    def _check_ranks(self, calls: list[tuple[Batch, Slots]]) -> None:
        meshes: dict[Any, None] = {}
        facts = []
        for batch, slots in calls:
            params = [update.param for update in batch.updates]
            needs_norms = self._op == "lamb" or slots["max_grad_norm"] is not None
            if needs_norms and any(getattr(param, "_fsdp_flattened", False) for param in params):
                raise ValueError(f"{self._op}: a parameter is FSDP1's, whose whole norm is unknown; use fully_shard")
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
        counts, versions = _state.Counts(), getattr(self, "_versions", {})
        for group, its_updates in zip(self.param_groups, updates, strict=True):
            for update in its_updates:
                param, state = update.param, self.state.get(update.param)
                self._require_dense(update.grad)
                sharding = _sharding.of(self._op, param)
                if not state:
                    self._require_no_capture(param, "take its first step")
                    state = self.state[param] = _state.fresh(param, group, counts.of(param, 0))
                elif "master" in state and versions.get(id(param)) != param._version:
                    _state.follow_edits(param, state["master"])
                key = (id(group), id(state["step"]), param.dtype, update.copy is None, update.grad_norm, sharding)
                if key not in batches:
                    batches[key] = Batch(group, sharding, [], [])
                batches[key].updates.append(update)
                batches[key].states.append(state)
        self._separate_counts(list(batches.values()))
        return list(batches.values())

    def _separate_counts(self, batches: list[Batch]) -> None:
        """Gives a batch its own step count if it shares one with another, or with a parameter that is left out."""
        stepping = {id(state) for batch in batches for state in batch.states}
        taken = {id(state["step"]) for state in self.state.values() if state and id(state) not in stepping}
        for batch in batches:
            step = batch.states[0]["step"]
            if id(step) in taken:
                self._require_no_capture(step, "step other parameters than the last time")
                step = step.clone()
                for state in batch.states:
                    state["step"] = step
            taken.add(id(step))

    def _slots(self, batch: Batch) -> Slots:
        params, grads, copies, _ = zip(*batch.updates, strict=True)
        first, slots = batch.states[0], self._settings(batch.group)
        _state.require_unchanged(self._op, params[0], batch.group, first)
        lists: Slots = {"params": params, "grads": grads}
        lists |= {slot: [state[key] for state in batch.states] for slot, key in _state.MOMENTS.items() if key in first}
        if copies[0] is not None:
            if params[0].dtype != torch.float32:
                raise ValueError(f"{self._op}: `output_params` needs parameters in float32, not {params[0].dtype}")
            lists["copies"] = copies
        elif "master" in first:
            lists |= {"params": [state["master"] for state in batch.states], "copies": params}
        if batch.sharding is not None:
            for slot, tensors in lists.items():
                lists[slot] = list(map(partial(_sharding.matching_part, self._op, slot), tensors, params))
            params = lists["params"]
        if not all(map(Tensor.is_contiguous, params)):
            lists = {slot: list(map(_in_memory_order, tensors, params)) for slot, tensors in lists.items()}
        if isinstance(slots["lr"], Tensor) and slots["lr"].is_cuda:
            slots |= {"lr": 1.0, "lr_factor": slots["lr"].to(params[0].device, torch.float32)}
        return slots | lists | {"step": first["step"]}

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
        by_place, norms = defaultdict(list), []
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
        if tensor.is_cuda and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(f"{type(self).__name__} cannot {what} during graph capture; take such a step before")

    def state_dict(self) -> dict[str, Any]:
        """torch's `AdamW` loads that of `FusedAdamW`. Reading the step counts waits for the device."""

        def separate_counts(_: object, saved: dict[str, Any]) -> None:
            saved["state"] = {key: _state.exported(state) for key, state in saved["state"].items()}

        with self.register_state_dict_post_hook(separate_counts, prepend=True):
            return super().state_dict()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Also takes the state of torch's `AdamW` and DeepSpeed's `FusedLamb`. On an error, nothing changes."""
        states: dict[Tensor, State] = {}

        def take_states(_: object, saved: dict[str, Any]) -> dict[str, Any]:
            sizes = [[len(group["params"]) for group in of] for of in (saved["param_groups"], self.param_groups)]
            if sizes[0] != sizes[1]:
                raise ValueError(f"the state's groups have {sizes[0]} parameters, but the optimizer's have {sizes[1]}")
            groups, counts = [], _state.Counts()
            for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
                version = group.get(_state.VERSION_KEY, _state.VERSION)
                if version != _state.VERSION:
                    raise ValueError(f"the state has version {version}, but this kernary reads {_state.VERSION}")
                groups.append({key: own[key] for key in self.defaults if key in own} | group)
                self._check(groups[-1])
                for param, index in zip(own["params"], group["params"], strict=True):
                    if entry := saved["state"].get(index):
                        states[param] = _state.restored(entry, param, groups[-1], counts, f"parameter {index}'s state")
            return {"state": {}, "param_groups": groups}

        def put_states(_: object) -> None:
            self.state.update(states)
            self._versions = {}

        # As the innermost hooks, so that the user's own see the whole state.
        with (
            self.register_load_state_dict_pre_hook(take_states),
            self.register_load_state_dict_post_hook(put_states, prepend=True),
        ):
            super().load_state_dict(state_dict)


def with_gradients(group: Group) -> list[Update]:
    return [Update(param, grad) for param in group["params"] if (grad := param.grad) is not None]


def _in_memory_order(tensor: Tensor, param: Tensor) -> Tensor:
    """`tensor` with its dimensions in the order that makes `param` contiguous, as for one in channels-last."""
    if tensor.dim() != param.dim():
        return tensor
    return tensor.permute(sorted(range(param.dim()), key=param.stride, reverse=True))
