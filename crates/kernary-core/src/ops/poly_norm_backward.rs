//! [`PolyNormBackward`] and its slots.

use super::norm_formulas::Powers;
use crate::op;

/// The gradients of [`PolyNorm`](super::PolyNorm), which takes the same `eps`.
///
/// For each power `u = xᵏ`, with `ρ = 1 / √(mean(u²) + eps)` and its weight `w`, `dx` gains
/// `w · k·xᵏ⁻¹ · ρ · (dy − u·ρ² · mean(dy·u))`, and `dweight` has `Σ dy·u·ρ` over all elements. `dbias = Σ dy`.
#[op("poly_norm_backward", formula)]
pub struct PolyNormBackward {
    poly_norm: slots![x, weight],
    /// The gradient of the result, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    /// Receives the gradient of the weight, `[3]` of T or f32.
    #[slot(vector(3), dtype_of(x))]
    dweight: Option<Output>,
    /// Receives the gradient of the bias: one element of T or f32.
    #[slot(single, dtype_of(x))]
    dbias: Option<Output>,
    poly_norm: slots![eps],
}

fn formula(op: Terms<'_>) {
    let Powers { scaled: x, scale, rho } = Powers::new(op.x, op.eps);
    let (powers, slopes) = ([x.square() * x, x.square(), x], [3.0 * x.square(), 2.0 * x, x.constant(1.0)]);
    let [cube, square, linear] = std::array::from_fn(|k| {
        let unit = powers[k] * rho[k];
        op.dweight[k].set((op.dy * unit).total());
        slopes[k] * (op.weight[k] * rho[k] * scale) * (op.dy - unit * (op.dy * unit).row_mean())
    });
    op.dx.set(cube + square + linear);
    op.dbias.set(op.dy.total());
}
