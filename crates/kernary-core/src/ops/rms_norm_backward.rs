//! [`RmsNormBackward`] and its slots.

use super::Casting;
use super::norm_formulas::Rms;
use crate::op;

/// The gradients of [`RmsNorm`](super::RmsNorm), which takes the same options.
///
/// With `ρ = 1 / √(mean(x²) + eps)`, `x̂ = x·ρ` and `a = dy · (offset + weight)`:
/// `dx = ρ · (a − x̂ · mean(a·x̂))` and `dweight = Σ dy·x̂` over the rows, which is 0 if there are none.
/// `ρ` is computed again from the row already in hand, so the forward pass saves nothing.
#[op("rms_norm_backward", formula)]
pub struct RmsNormBackward {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The gradient of the output, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
    /// Receives the gradient of the weight, `[n]` of T or f32.
    #[slot(per_column(x), needs(weight))]
    dweight: Option<Output>,
    /// Added to the mean square; 1e-6 by default.
    #[slot(default(1e-6, NonNegative))]
    eps: f64,
    /// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
    #[slot(default(0.0, Finite), needs(weight))]
    offset: f64,
    /// Where 16-bit data is rounded; [`Casting::Llama`] by default.
    casting: Casting,
}

fn formula(op: Terms<'_>) {
    op.dx.set(
        Rms::new(op.x, op.eps, op.weight, op.offset, op.casting, op.x.dtype()).gradient(op.dy, op.dweight),
    );
}
