//! The slots of [`Fp6Gemm`].

use super::{fp6_pack, rules};
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The activations, `[.., K]` of T.
pub const X: Slot = Slot::input(0, "x");
/// The result of [`Fp6Pack`](super::Fp6Pack) on this device, `[N, K]`.
pub const WEIGHT: Slot = Slot::input(1, "weight");
/// A scale for each output channel, `[N]` of f32. Unset if, and only if, `weight` holds block scales.
pub const SCALES: Slot = Slot::input(2, "scales").optional();
/// The result, `[.., N]` of T.
pub const Y: Slot = Slot::output(3, "y");
/// A bias for each output channel, `[N]` of T or f32.
pub const BIAS: Slot = Slot::input(4, "bias").optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new("fp6_gemm", &[X, WEIGHT, SCALES, Y, BIAS], check);

builder! {
    /// A linear layer with FP6 weights: `y = (x · weightᵀ) · scales + bias`, for any `N` and `K`.
    ///
    /// Codes are decoded exactly, products are summed in f32, and the result is rounded once. A weight that
    /// was packed with block scales takes no `scales`: each block's products are multiplied by its own.
    Fp6Gemm
}

impl<'a> Fp6Gemm<'a> {
    /// Writes the product to `y`.
    pub fn new(
        x: impl Into<Input<'a>>,
        weight: impl Into<Input<'a>>,
        scales: impl Into<Input<'a>>,
        y: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(WEIGHT, weight).input(SCALES, scales).output(Y, y))
    }

    /// The same for a weight that holds [`block_scales`](super::Fp6Pack::block_scales).
    pub fn block_scaled(
        x: impl Into<Input<'a>>,
        weight: impl Into<Input<'a>>,
        y: impl Into<Output<'a>>,
    ) -> Self {
        Self(Call::new(&OP).input(X, x).input(WEIGHT, weight).output(Y, y))
    }

    /// A bias for each output channel, `[N]` of T or f32.
    pub fn bias(self, bias: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(BIAS, bias))
    }
}

fn check(p: &Problem) -> Result<()> {
    let x = rules::float_rows(p, X)?;
    let [n, k] = rules::packed_fp6(p, WEIGHT)?;
    rules::shape(p, X, &[x.leading(), &[k]].concat(), "with rows as long as those of `weight`")?;
    rules::dtype(p, Y, &[x.dtype()])?;
    rules::shape(p, Y, &[x.leading(), &[n]].concat(), "a value for each row of `x` and each of `weight`")?;
    match (fp6_pack::has_block_scales(p.layout(WEIGHT)), p.has(SCALES)) {
        (true, true) => {
            Err(p.invalid(format!("{SCALES} is set, but {WEIGHT} holds block scales and takes no others")))
        }
        (false, false) => {
            Err(p
                .invalid(format!("{SCALES} is missing, but is needed, since {WEIGHT} holds no block scales")))
        }
        _ => Ok(()),
    }?;
    rules::dtype(p, SCALES, &[DType::F32])?;
    rules::shape(p, SCALES, &[n], "one value for each row of `weight`")?;
    rules::float_rows(p, Y)?.per_column(p, &[BIAS])
}
