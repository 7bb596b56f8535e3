"""What the optimizers share: settings, sorting parameters by place, and state dicts."""

import math
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo
from torch.optim.optimizer import ParamsT

from kernary._backend import DEVICES
from kernary.optim import _partitions, _scaling, _sharding, _state, _state_dict, _step, _ties
from kernary.optim._state import Group, State
from kernary.optim._step import Batch, Place, Slots

Update = tuple[Tensor, Tensor, Tensor | None, float | None]
"""A parameter, its gradient, what receives its new value in 16 bits, and the norm to clip by if not that of all."""

_PLAIN = (Tensor, torch.nn.Parameter)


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
    def _run(self, updates: list[list[Update]], loss_scale: float = 1.0) -> list[Place]:
        """Takes a step with each group's updates."""
        places = self._places(updates, loss_scale)
        if places and not self._has_checked_ranks:
            self._check_ranks(places)
            self._has_checked_ranks = True
        all_grads = None
        if (enclosing := self._enclosing()) is not None:
            # It shares out the parameters, but every rank has all of their gradients.
            all_grads = (grad for group in enclosing.param_groups for _, grad, _, _ in with_gradients(group))
        _step.run(self._op, places, self._refit, getattr(self, "found_inf", None), all_grads)
        written = [param for place in places for param in place.ordered]
        copies = [copy for its_updates in updates for _, _, copy, _ in its_updates if copy is not None]
        torch.autograd.graph.increment_version(written + copies)
        return places

    def _places(self, updates: list[list[Update]], loss_scale: float) -> list[Place]:
        op, states = self._op, self.state
        places: dict[object, Place] = {}
        turns = _ties.turns(op, self.param_groups, [[update[0] for update in its_updates] for its_updates in updates])
        for group, its_updates, its_turns in zip(self.param_groups, updates, turns, strict=True):
            settings = self._settings(group) | {"loss_scale": loss_scale}
            if op == "lamb" or settings["max_grad_norm"] is not None:
                self._given.require_whole(op, group)
            batches: dict[object, Batch] = {}
            for (param, grad, copy, norm), turn in zip(its_updates, its_turns, strict=True):
                if grad.layout is not torch.strided:
                    raise ValueError(f"{op}: a gradient is {grad.layout}, but must be dense")
                device, sharding = param.device, None if type(param) in _PLAIN else _sharding.of(op, param)
                if (batch := batches.get(key := (device, sharding, copy is None, norm, turn))) is None:
                    place = places.setdefault((device, sharding), Place(device, sharding))
                    place.batches.append(batch := Batch(group, self._slots(settings, place, norm)))
                    batches[key] = batch
                batch.params.append(param)
                state = states.get(param)
                if sharding is not None:
                    grad, state = (
                        _sharding.matching_part(op, "grads", grad, param),
                        state and _state.local(op, state, param),
                    )
                    copy = None if copy is None else _sharding.matching_part(op, "copies", copy, param)
                    param = _sharding.local(param)
                batch.entries.append((param, grad, state, copy))
        return list(places.values())

    def _slots(self, settings: Slots, place: Place, norm: float | None) -> Slots:
        """A group's `settings` with the tensors among them on the place's device."""
        slots, rate = dict(settings), settings["lr"]
        if isinstance(rate, Tensor):
            if rate.is_cuda:
                slots |= {"lr": 1.0, "lr_factor": rate.to(place.device, torch.float32)}
            elif _is_capturing(place.device):
                raise RuntimeError(f"{self._op}: `lr` is a tensor on the host, but a graph needs one on {place.device}")
        if norm is not None and settings["max_grad_norm"] is not None:
            slots["grad_norm"] = place.floats((), norm)
        if (scale := getattr(self, "grad_scale", None)) is not None:
            slots["loss_scale_factor"] = scale.to(place.device, torch.float32)
        return slots | {"skip_non_finite": getattr(self, "found_inf", None) is not None}

    def _check_ranks(self, places: list[Place]) -> None:
        meshes: dict[Any, None] = {}
        facts = []
        for place in places:
            if place.sharding is not None:
                meshes[place.sharding.mesh] = None
                for batch in place.batches:
                    settings = self._settings(batch.group).items()
                    facts += [f"{name}={value}" for name, value in settings if not isinstance(value, Tensor)]
                    facts += [f"a parameter of {param.dtype}{list(param.shape)}" for param in batch.params]
        if meshes:
            _sharding.require_agreement(self._op, meshes, facts)

    def _refit(self, param: Tensor, group: Group) -> State:
        """The state of `param`, which is missing or which the kernels do not take as it is."""
        state: State = self.state.get(param, {})
        if _is_capturing(param.device):
            what = "move its state to its parameter" if _state.has_begun(state) else "take its first step"
            raise RuntimeError(f"{type(self).__name__} cannot {what} during graph capture; take such a step before")
        if _state.has_begun(state) and (is_set := bool(group["amsgrad"])) != (_state.MAXIMUM in state):
            raise ValueError(f"{self._op}: `amsgrad` is {is_set}, but must stay {not is_set}, as in the first step")
        fitted = _state.fitted(state, param, group, f"{self._op}: a parameter's state")
        state.clear()
        state.update(fitted)
        self.state[param] = state
        return state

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
                        states[param] = _state.fitted(entry, param, groups[-1], f"parameter {key}'s state")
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
    return [(param, grad, None, None) for param in group["params"] if (grad := param.grad) is not None]


def _is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
