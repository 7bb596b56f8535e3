"""Fused ops with gradients. The Rust documentation of `kernary::ops` has each one's formula and rounding.

Data is f32, f16 or bf16, and stays on its device. Inputs are never written. A view is copied only if no kernel takes
its layout, which usually means that its last dimension is not dense or that its rows are not evenly spaced.

Dtypes: two data tensors are promoted as in torch. A norm's weight and RoPE's tables may be f32 beside 16-bit data, and
the result then has the data's dtype. Losses are f32, and a mean over no tokens is 0, where torch gives NaN.

Autocast: the `linear_` functions, `attention`, `experts` and `nn.Fp6Linear` multiply in autocast's dtype, and the
functions give an f32 parameter its gradient straight from the product. On a GPU, `layer_norm`, `group_norm` and the
softmaxes run in f32, as torch's do. The rest keep their data's dtype.

Gradients: a backward pass may be repeated with `retain_graph`. A second derivative is an error, except of `rope`, `add`
and `nn.Fp6Linear`. So are forward mode, `torch.func.grad`, and a target, teacher, table or class weight that requires a
gradient. In f16, `linear_cross_entropy` holds its gradients in f32 until the loss scale has been applied, and
`linear_jsd` leaves them to the backward pass.

`torch.compile` traces every function with no graph break. The operators in `torch.ops.kernary` pass `opcheck`, but
their schemas are private. Before capturing a CUDA graph, run the same shapes once. After that nothing compiles or
waits.

On the CPU the ops use `torch.get_num_threads()` threads, unless the policy sets `threads`. Results do not depend on the
number.
"""

from kernary._preference import cpo_loss, dpo_loss, grpo_loss, kto_loss, orpo_loss, simpo_loss
from kernary.functional._activations import (
    activation,
    add,
    gated_activation,
    geglu,
    gelu,
    log_softmax,
    multiply,
    softmax,
    squared_relu,
    swiglu,
)
from kernary.functional._arguments import Activation as Activation
from kernary.functional._arguments import Casting as Casting
from kernary.functional._arguments import KlReduction as KlReduction
from kernary.functional._arguments import Reduction as Reduction
from kernary.functional._attention import attention
from kernary.functional._experts import experts
from kernary.functional._heads import TokenScores as TokenScores
from kernary.functional._heads import linear_cross_entropy, linear_jsd, linear_kl_div, linear_log_probs
from kernary.functional._losses import cross_entropy, jsd, kl_div, tvd
from kernary.functional._norms import (
    add_layer_norm,
    add_rms_norm,
    dyt,
    gated_rms_norm,
    group_norm,
    layer_norm,
    poly_norm,
    rms_norm,
)
from kernary.functional._rotary import rope

__all__ = [
    "activation",
    "add",
    "add_layer_norm",
    "add_rms_norm",
    "attention",
    "cpo_loss",
    "cross_entropy",
    "dpo_loss",
    "dyt",
    "experts",
    "gated_activation",
    "gated_rms_norm",
    "geglu",
    "gelu",
    "group_norm",
    "grpo_loss",
    "jsd",
    "kl_div",
    "kto_loss",
    "layer_norm",
    "linear_cross_entropy",
    "linear_jsd",
    "linear_kl_div",
    "linear_log_probs",
    "log_softmax",
    "multiply",
    "orpo_loss",
    "poly_norm",
    "rms_norm",
    "rope",
    "simpo_loss",
    "softmax",
    "squared_relu",
    "swiglu",
    "tvd",
]
