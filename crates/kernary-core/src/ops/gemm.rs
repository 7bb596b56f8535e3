//! [`Gemm`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Result, op};

/// What any kernel may use for bookkeeping.
pub const LEAST_SCRATCH_LIMIT: i64 = 512;

/// A dense matrix product: `c = alpha · a·b + beta · c`.
///
/// For a transposed operand, pass a [transposed view](crate::View::transpose); nothing is copied. With `beta`
/// 0, `c` is not read. f32 inputs keep their full precision: no backend substitutes TF32.
#[op("gemm", check)]
pub struct Gemm {
    /// The left matrix, `[M, K]` of T.
    #[slot(floats, rank(2))]
    a: Input,
    /// The right matrix, `[K, N]` of T.
    #[slot(dtype_of(a), rank(2), shape(Last(a), Last(b)), because("a row for each column of `a`"))]
    b: Input,
    /// The result, `[M, N]` of T or f32.
    #[slot(
        dtype_of(a),
        dtypes(F32),
        shape(Leading(a), Last(b)),
        because("the rows of `a` by the columns of `b`"),
        read_if(beta)
    )]
    c: Update,
    /// Multiplies the product; 1 by default.
    #[slot(default(1.0, Finite))]
    alpha: f64,
    /// Multiplies what `c` held: 0 by default, 1 to accumulate.
    #[slot(default(0.0, Finite))]
    beta: f64,
    /// Stands in for `alpha`: one f32 on the device.
    #[slot(single)]
    device_alpha: Option<Input>,
    /// The most scratch that the kernel may use, in bytes: no limit by default, and at least [`LEAST_SCRATCH_LIMIT`].
    #[slot(default(i64::MAX), at_least(LEAST_SCRATCH_LIMIT), no_method)]
    scratch_limit: i64,
}

fn check(p: &Problem) -> Result<()> {
    if p.has(DEVICE_ALPHA) {
        rules::either(p, ALPHA, DEVICE_ALPHA)?;
    }
    Ok(())
}
