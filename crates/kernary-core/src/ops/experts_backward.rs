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
    experts: slots![x, top_k_index, top_k_weights, gate_up_proj, down_proj],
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
    experts: slots![down_bias],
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
    experts: slots![gate, activation, limit, alpha, up_offset, clamp_activation],
}
