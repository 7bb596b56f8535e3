"""LAMB."""

from collections.abc import Callable, Iterable
from typing import Any, Literal

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from kernary import _native
from kernary.optim._base import FusedOptimizer, Update, with_gradients
from kernary.optim._state import Group
from kernary.optim._step import Slots

_PRESETS = _native.lamb_presets()
_Tensors = Iterable[Tensor | None] | Iterable[list[Tensor | None] | None]

_Norms = Iterable[float | list[float] | None]


class FusedLamb(FusedOptimizer):
    """DeepSpeed's `FusedLamb`, with its arguments and results, or the LAMB that `preset` names.

    It also has DeepSpeed's `get_lamb_coeffs` and the arguments of its `step`. An argument left at `None` takes the
    preset's value. The Rust documentation of `kernary::optim::Lamb` compares the presets in full.

        preset      eps   weight_decay  max_grad_norm  min_coeff  max_coeff  always_adapt
        deepspeed   1e-8  0             0              0.01       10         True
        apex, timm  1e-6  0.01          1              0          inf        False
        optax       1e-6  0             0              0          inf        True

    `max_grad_norm` clips by the norm of all groups' gradients, and 0 turns that off. `kernary.optim` describes steps,
    state dicts and sharding.

    A step is smaller than bf16 can hold, so 16-bit parameters are stepped through master weights in f32. For bf16,
    `stochastic_rounding`, which is `True` or a seed, trains in a third of that state. With neither, by
    `master_weights=False`, most weights never move.

    >>> param = torch.tensor([3.0, 4.0], requires_grad=True)
    >>> optimizer = FusedLamb([param], lr=0.1, preset="optax")
    >>> param.grad = torch.tensor([0.6, 0.8])
    >>> optimizer.step()
    >>> param.data
    tensor([2.6464, 3.6464])
    """

    _op = "lamb"
    _ratios: Iterable[tuple[list[Tensor], Tensor]] = ()

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        bias_correction: bool = True,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float | None = None,
        eps_inside_sqrt: bool = False,
        weight_decay: float | None = None,
        max_grad_norm: float | None = None,
        max_coeff: float | None = None,
        min_coeff: float | None = None,
        amsgrad: bool = False,
        *,
        preset: Literal["deepspeed", "apex", "timm", "optax"] = "deepspeed",
        always_adapt: bool | None = None,
        grad_averaging: bool = True,
        master_weights: bool | None = None,
        stochastic_rounding: bool | int = False,
    ) -> None:
        if preset not in _PRESETS:
            raise ValueError(f"lamb: `preset` is {preset!r}, but must be one of {list(_PRESETS)}")
        given = {
            "lr": lr,
            "bias_correction": bias_correction,
            "betas": betas,
            "eps": eps,
            "eps_inside_sqrt": eps_inside_sqrt,
            "weight_decay": weight_decay,
            "max_grad_norm": max_grad_norm,
            "max_coeff": max_coeff,
            "min_coeff": min_coeff,
            "amsgrad": amsgrad,
            "always_adapt": always_adapt,
            "grad_averaging": grad_averaging,
        }
        settings = _PRESETS[preset] | {key: value for key, value in given.items() if value is not None}
        rounding = {"master_weights": master_weights, "stochastic_rounding": stochastic_rounding}
        super().__init__(params, settings | rounding | {"preset": preset})

    def add_param_group(self, param_group: Group) -> None:
        # ZeroRedundancyOptimizer repeats the optimizer's arguments in each group.
        if isinstance(param_group, dict) and param_group.get("preset") not in (None, self.defaults.get("preset")):
            raise ValueError("lamb: a group has a `preset` of its own, but only the whole optimizer can")
        super().add_param_group(param_group)

    def _options(self, group: Group) -> Slots:
        if group["amsgrad"]:
            raise ValueError("lamb: `amsgrad` is set, but LAMB has no such variant")
        correction = "moments" if group["corrects_moments"] else "step_size"
        return {
            "clip_eps": group["clip_eps"],
            "min_trust": group["min_coeff"],
            "max_trust": group["max_coeff"],
            "bias_correction": correction if group["bias_correction"] else "none",
            "eps_inside_sqrt": group["eps_inside_sqrt"],
            "adapt_only_with_decay": not group["always_adapt"],
            "no_grad_averaging": not group["grad_averaging"],
        }

    def step(
        self,
        closure: Callable[[], Any] | None = None,
        grads: _Tensors | None = None,
        output_params: _Tensors | None = None,
        scale: float = 1.0,
        grad_norms: _Norms | None = None,
    ) -> Any:
        """Steps each parameter that has a gradient, and returns what `closure` does.

        The other arguments are DeepSpeed's, with a list for each group, or one list if there is one group. `grads` take
        the place of `.grad`, and are divided by `scale`. `output_params` receive the new values in 16 bits.
        `grad_norms` are the norms to clip by, before that division: one for a group, or one for each of its parameters.
        """
        with torch.enable_grad():
            loss = closure and closure()
        if grads is None and output_params is None and grad_norms is None:
            updates = [with_gradients(group) for group in self.param_groups]
        else:
            updates = self._given_updates(grads, output_params, grad_norms)
        # Not the places themselves, which would keep the gradients alive.
        self._ratios = [
            (at.ordered, at.trust_ratios) for at in self._run(updates, scale) if at.trust_ratios is not None
        ]
        return loss

    def _given_updates(
        self, grads: _Tensors | None, copies: _Tensors | None, norms: _Norms | None
    ) -> list[list[Update]]:
        if norms is not None:
            pairs = zip(self._for_each_group("grad_norms", list(norms)), self.param_groups, strict=True)
            norms = [norm if isinstance(norm, list | None) else [norm] * len(g["params"]) for norm, g in pairs]
        arguments = {"grads": grads, "output_params": copies, "grad_norms": norms}
        columns = [self._for_each_param(name, values) for name, values in arguments.items()]
        updates: list[list[Update]] = []
        for group, *its_columns in zip(self.param_groups, *columns, strict=True):
            updates.append([])
            for param, given, copy, norm in zip(group["params"], *its_columns, strict=True):
                if (grad := param.grad if given is None else given) is None:
                    continue
                if copy is not None and param.dtype != torch.float32:
                    raise ValueError(f"lamb: `output_params` needs parameters in float32, not {param.dtype}")
                updates[-1].append((param, grad, copy, None if norm is None else float(norm)))
        return updates

    def get_lamb_coeffs(self) -> list[float]:
        """The trust ratio of each parameter in the last step. It waits for the device."""
        ratios = {p: ratio for params, values in self._ratios for p, ratio in zip(params, values.tolist(), strict=True)}
        return [ratios[param] for group in self.param_groups for param in group["params"] if param in ratios]

    def _for_each_group(self, name: str, values: list[Any]) -> list[Any]:
        if len(values) != len(self.param_groups):
            raise ValueError(f"lamb: `{name}` is for {len(values)} groups, but there are {len(self.param_groups)}")
        return values

    def _for_each_param(self, name: str, values: Iterable[Any] | None) -> list[list[Any]]:
        lists: list[Any] = [None] * len(self.param_groups) if values is None else list(values)
        if any(isinstance(entry, Tensor) for entry in lists):
            lists = [lists]
        sizes = [len(group["params"]) for group in self.param_groups]
        pairs = zip(self._for_each_group(name, lists), sizes, strict=True)
        lists = [[None] * size if entries is None else entries for entries, size in pairs]
        if (found := [len(entries) for entries in lists]) != sizes:
            raise ValueError(f"lamb: `{name}` has lists of {found} entries, but the groups have {sizes} parameters")
        return lists
