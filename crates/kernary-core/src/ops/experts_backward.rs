//! [`ExpertsBackward`] and its slots.

use super::experts::check;
use super::{Activation, GateLayout};
use crate::compose::experts::backward as program;
use crate::op;

/// The gradients of [`Experts`](super::Experts), which takes the same options.
///
/// It makes the routing and the activations again. Each factor of a product, and each choice's part of `dx`, is rounded to
/// T. A gradient that is left out costs no product, and an expert that no token chose gets zeros.
#[op("experts_backward", program, check)]
pub struct ExpertsBackward {
    /// The tokens, `[tokens, H]` of T.
    #[slot(floats, rank(2))]
    x: Input,
    /// The experts that each token chose, `[tokens, K]` of i32 or i64.
    #[slot(
        dtypes(I32, I64),
        rank(2),
        shape(Leading(x), Last(top_k_index)),
        because("a row for each of `x`")
    )]
    top_k_index: Input,
    /// The weight of each choice, `[tokens, K]` of f32.
    #[slot(dtypes(F32), shape(All(top_k_index)))]
    top_k_weights: Input,
    /// The first layers, `[E, 2I, H]` of T, or `[E, I, H]` with no gate. It may be a transposed view.
    #[slot(
        dtype_of(x),
        rank(3),
        shape(Leading(gate_up_proj), Last(x)),
        because("with rows as long as those of `x`")
    )]
    gate_up_proj: Input,
    /// The second layers, `[E, H, I]` of T. It may be a transposed view.
    #[slot(dtype_of(x), rank(3))]
    down_proj: Input,
    /// What the forward pass left in its `hidden`.
    #[slot(
        dtype_of(x),
        shape(All(top_k_index), Axis(gate_up_proj, 1)),
        because("the first layer's outputs for each choice")
    )]
    hidden: Input,
    /// The gradient of the output, like `x`.
    #[slot(like(x), needs(dx, dtop_k_weights, dgate_up_proj, ddown_proj, dgate_up_bias, ddown_bias))]
    dy: Input,
    /// The second layers' biases, `[E, H]` of T.
    #[slot(dtype_of(x), shape(Leading(down_proj)))]
    down_bias: Option<Input>,
    /// Receives the gradient of `x`.
    #[slot(like(x))]
    dx: Option<Output>,
    /// Receives the gradient of `top_k_weights`.
    #[slot(like(top_k_weights))]
    dtop_k_weights: Option<Output>,
    /// Receives the gradient of `gate_up_proj`, in T or f32. It may be a transposed view.
    #[slot(like(gate_up_proj), dtypes(F32))]
    dgate_up_proj: Option<Output>,
    /// Receives the gradient of `down_proj`, likewise.
    #[slot(like(down_proj), dtypes(F32))]
    ddown_proj: Option<Output>,
    /// Receives the gradient of the first layers' biases, in T or f32.
    #[slot(dtype_of(x), dtypes(F32), shape(Leading(gate_up_proj)))]
    dgate_up_bias: Option<Output>,
    /// Receives the gradient of `down_bias`, in T or f32.
    #[slot(like(down_bias), dtypes(F32), needs(down_bias))]
    ddown_bias: Option<Output>,
    /// Which of a first layer's outputs are the gate; [`GateLayout::Halves`] by default.
    gate: GateLayout,
    /// The function `act`; [`Activation::Silu`] by default.
    activation: Activation,
    /// The bound of the clamps; none by default.
    #[slot(default(f64::INFINITY, Limit))]
    limit: f64,
    /// How steep the activation is: 1 by default, 1.702 for gpt-oss.
    #[slot(default(1.0, Positive))]
    alpha: f64,
    /// Added to what the activation multiplies: 0 by default, 1 for gpt-oss.
    #[slot(default(0.0, Finite))]
    up_offset: f64,
    /// Bounds the activation by `limit`, and not its input.
    #[slot(needs(limit))]
    clamp_activation: bool,
}
