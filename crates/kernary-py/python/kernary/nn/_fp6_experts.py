"""transformers' experts with their weights in FP6.

Each of their two 3-D parameters, a *stack*, becomes an FP6 layer of the same name, with the experts' matrices one below
another. So it is moved, saved and loaded like any other.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from kernary import _dtypes
from kernary._ops.fp6_experts import LAYERS, fp6_experts
from kernary.nn._fp6 import Fp6Layer, change_class


class DenseStack(torch.nn.Module):
    """A stack as the linear layer that an `Fp6Stack` takes the place of."""

    def __init__(self, experts: Any, name: str) -> None:
        super().__init__()
        stack = experts.get_parameter(name)
        matrices = stack.detach().mT if experts.is_transposed else stack.detach()
        self.weight, self.bias = torch.nn.Parameter(matrices.flatten(0, 1), stack.requires_grad), None
        self.train(experts.training)


class Fp6Stack(Fp6Layer):
    """It is no `Linear`, since an adapter around it would never be called."""

    _dense_class = DenseStack

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "activations" and value is not None:
            raise ValueError(f"FP6 experts: `activations` is {value!r}, but must be None, since they cannot round")
        super().__setattr__(name, value)


class Form(NamedTuple):
    """What the experts were when they were quantized."""

    dense_class: type[torch.nn.Module]
    parameters: tuple[str, ...]
    """The names of all, in their order."""
    stacks: tuple[str, ...]
    biases: tuple[str, ...]
    experts: int
    options: dict[str, Any]
    """Those of the gate."""


class Fp6Experts(torch.nn.Module):
    """The class that a module of experts has while it is in FP6, whichever implementation its model has chosen."""

    _form: Form
    is_transposed: bool

    @classmethod
    def adopt(cls, experts: Any, form: Form, stacks: list[Fp6Layer]) -> None:
        """In place, so that hooks and every reference to the module hold."""
        experts._parameters = {name: each for name, each in experts._parameters.items() if name not in form.stacks}
        experts._modules = experts._modules | dict(zip(form.stacks, stacks, strict=True))
        experts._form = form
        change_class(experts, cls)

    def _become_dense(self) -> None:
        """Its stacks have already."""
        form, parameters = vars(self).pop("_form"), dict(self._parameters)
        for name in form.stacks:
            weight = self.get_parameter(f"{name}.weight")
            delattr(self, name)
            stack = torch.unflatten(weight.detach(), 0, (form.experts, -1))
            stack = stack.mT.contiguous() if self.is_transposed else stack
            parameters[name] = torch.nn.Parameter(stack, weight.requires_grad)
        self._parameters = {name: parameters[name] for name in form.parameters} | parameters
        change_class(self, form.dense_class)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.to(_dtypes.of_autocast(hidden_states) or hidden_states.dtype)
        stacks = [getattr(self, name) for name in self._form.stacks]
        biases = [getattr(self, name).to(x.dtype) for name in self._form.biases]
        descriptions = {
            f"{layer}_{name}": value
            for layer, stack in zip(LAYERS, stacks, strict=True)
            for name, value in stack._description().items()
        }
        y, _ = fp6_experts(
            x,
            top_k_index,
            top_k_weights.float(),
            *(stack.packed for stack in stacks),
            *(stack.scales for stack in stacks),
            *(biases or (None, None)),
            keeps_hidden=torch.is_grad_enabled() and any(each.requires_grad for each in (x, top_k_weights, *biases)),
            **descriptions,
            **self._form.options,
        )
        return y.to(hidden_states.dtype)
