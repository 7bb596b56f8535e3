//! The slots of [`Gemm`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The left matrix, `[M, K]` of T.
pub const A: Slot = Slot::input(0, "a");
/// The right matrix, `[K, N]` of T.
pub const B: Slot = Slot::input(1, "b");
/// The result, `[M, N]` of T or f32.
pub const C: Slot = Slot::updated(2, "c");
/// Multiplies the product; 1 by default.
pub const ALPHA: Slot = Slot::scalar(3, "alpha", 1.0, Domain::Finite);
/// Multiplies what `c` held: 0 by default, 1 to accumulate.
pub const BETA: Slot = Slot::scalar(4, "beta", 0.0, Domain::Finite);
/// Stands in for `alpha`: one f32 on the device.
pub const DEVICE_ALPHA: Slot = Slot::input(5, "device_alpha").optional();
/// The most scratch that the kernel may use, in bytes: no limit by default, and at least [`LEAST_SCRATCH_LIMIT`].
pub const SCRATCH_LIMIT: Slot = Slot::integer(6, "scratch_limit", i64::MAX);

/// What any kernel may use for bookkeeping.
pub const LEAST_SCRATCH_LIMIT: i64 = 512;

/// The op's definition.
pub static OP: OpDef = OpDef::new("gemm", &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT], check);

builder! {
    /// A dense matrix product: `c = alpha · a·b + beta · c`.
    ///
    /// For a transposed operand, pass a [transposed view](crate::View::transpose); nothing is copied. With `beta`
    /// 0, `c` is not read. f32 inputs keep their full precision: no backend substitutes TF32.
    Gemm
}

impl<'a> Gemm<'a> {
    /// Writes the product to `c`.
    pub fn new(a: impl Into<Input<'a>>, b: impl Into<Input<'a>>, c: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(A, a).input(B, b).output(C, c))
    }

    /// Multiplies the product; 1 by default.
    pub fn alpha(self, alpha: f64) -> Self {
        Self(self.0.scalar(ALPHA, alpha))
    }

    /// Multiplies what `c` held: 0 by default, 1 to accumulate.
    pub fn beta(self, beta: f64) -> Self {
        Self(self.0.scalar(BETA, beta))
    }

    /// Stands in for `alpha`: one f32 on the device.
    pub fn device_alpha(self, device_alpha: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(DEVICE_ALPHA, device_alpha))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, A, DType::FLOATS)?;
    rules::at_least(p, SCRATCH_LIMIT, LEAST_SCRATCH_LIMIT)?;
    rules::single(p, DEVICE_ALPHA, DType::F32)?;
    if p.has(DEVICE_ALPHA) {
        rules::either(p, ALPHA, DEVICE_ALPHA)?;
    }
    let dtype = p.layout(A).dtype();
    rules::dtype(p, B, &[dtype])?;
    rules::dtype(p, C, &[dtype, DType::F32])?;
    let ([m, k], [_, n]) = (rules::dims(p, A)?, rules::dims(p, B)?);
    rules::shape(p, B, &[k, n], "a row for each column of `a`")?;
    rules::shape(p, C, &[m, n], "the rows of `a` by the columns of `b`")
}
