//! [`PolyNorm`] and its slots.

use super::norm_formulas::Powers;
use crate::op;

/// A polynomial of normalized powers of each row.
///
/// `y = weight[0]·N(x³) + weight[1]·N(x²) + weight[2]·N(x) + bias`, where `N(u) = u / √(mean(u²) + eps)`.
#[op("poly_norm", formula)]
pub struct PolyNorm {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The factors of the cube, the square and `x` itself: `[3]` of T or f32.
    #[slot(vector(3), dtype_of(x))]
    weight: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// One element of T or f32. Absent means 0.
    #[slot(single, dtype_of(x))]
    bias: Option<Input>,
    /// Added to each mean square; 1e-6 by default.
    #[slot(default(1e-6, NonNegative))]
    eps: f64,
}

fn formula(op: Terms<'_>) {
    let Powers { scaled: x, rho: [r3, r2, r1], .. } = Powers::new(op.x, op.eps);
    let [w3, w2, w1] = op.weight;
    let y = ((w3 * r3 * x + w2 * r2) * x + w1 * r1) * x;
    op.y.set(op.bias.map_or(y, |bias| y + bias));
}
