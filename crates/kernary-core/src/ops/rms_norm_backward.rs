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
    rms_norm: slots![x],
    /// The gradient of the output, like `x`.
    #[slot(like(x))]
    dy: Input,
    /// The gradient of `x`, like `x`.
    #[slot(like(x))]
    dx: Output,
    rms_norm: slots![weight],
    /// Receives the gradient of the weight, `[n]` of T or f32.
    #[slot(per_column(x), needs(weight))]
    dweight: Option<Output>,
    rms_norm: slots![eps, offset, casting],
}

fn formula(op: Terms<'_>) {
    op.dx.set(
        Rms::new(op.x, op.eps, op.weight, op.offset, op.casting, op.x.dtype()).gradient(op.dy, op.dweight),
    );
}
