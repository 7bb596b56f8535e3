//! [`RmsNorm`] and its slots.

use super::norm_formulas::Rms;
use crate::op;

/// Root-mean-square normalization of each row.
///
/// `y = x̂ · (offset + weight)`, where `x̂ = x / √(mean(x²) + eps)`.
#[op("rms_norm", formula)]
pub struct RmsNorm {
    /// The input, `[.., n]` of T.
    #[slot(rows)]
    x: Input,
    /// The result, like `x`.
    #[slot(like(x))]
    y: Output,
    /// A weight for each column, `[n]` of T or f32. Absent means ones.
    #[slot(per_column(x))]
    weight: Option<Input>,
    /// Added to the mean square; 1e-6 by default.
    #[slot(default(1e-6, NonNegative))]
    eps: f64,
    /// Added to `weight`: 0 by default, 1 for Gemma 1 to 3.
    #[slot(default(0.0, Finite), needs(weight))]
    offset: f64,
    /// Where 16-bit data is rounded; [`Casting::Llama`] by default.
    casting: Casting,
}

choices! {
    /// Where RMSNorm rounds 16-bit data. The two agree in f32.
    pub enum Casting {
        /// `x̂` is rounded to T before it meets the weight, and before it meets `dy` in the weight's gradient.
        Llama = "llama",
        /// Only the result is rounded.
        Gemma = "gemma",
    }
}

fn formula(op: Terms<'_>) {
    op.y.set(Rms::new(op.x, op.eps, op.weight, op.offset, op.casting, op.x.dtype()).result());
}
