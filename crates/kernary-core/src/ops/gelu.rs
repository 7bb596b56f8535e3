//! [`Gelu`] and its slots.

use super::Approximate;
use crate::op;

/// The Gaussian error linear unit: `y = x · Φ(x)`.
#[op("gelu", formula)]
pub struct Gelu {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// Which GELU; [`Approximate::None`], the exact one, by default.
    approximate: Approximate,
}

fn formula(op: Terms<'_>) {
    let [value, _] = op.x.gelu(op.approximate);
    op.y.set(value);
}
