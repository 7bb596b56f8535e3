//! [`BatchedGemm`] and its slots.

use super::{Gemm, gemm, rules};
use crate::backend::Problem;
use crate::{Program, Result, op};

/// A [`Gemm`] for each matrix of a batch: `c[i] = alpha · a[i]·b[i] + beta · c[i]`.
///
/// ```
/// let dev = kernary::best()?;
/// let (a, b) = (dev.upload(&[1.0f32, 2.0], &[2, 1, 1])?, dev.upload(&[3.0f32, 4.0], &[2, 1, 1])?);
/// let [c] = dev.eval(kernary::ops::BatchedGemm::new(&a, &b, kernary::Output::NEW))?;
/// assert_eq!(dev.download::<f32>(&c)?, [3.0, 8.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[op("batched_gemm", check, program)]
pub struct BatchedGemm {
    /// The left matrices, `[batch, M, K]` of T.
    #[slot(floats, rank(3))]
    a: Input,
    /// The right matrices, `[batch, K, N]` of T.
    #[slot(dtype_of(a), rank(3))]
    b: Input,
    /// The results, `[batch, M, N]` of T or f32.
    #[slot(
        dtype_of(a),
        dtypes(F32),
        shape(Leading(a), Last(b)),
        because("the rows of `a` by the columns of `b`"),
        read_if(beta)
    )]
    c: Update,
    gemm: slots![alpha, beta],
}

/// The most matrices where each takes a step of its own.
const MOST_STEPS: usize = 1 << 16;

fn check(p: &Problem) -> Result<()> {
    let ([batch, _, k], [_, _, n]) = (rules::dims(p, A)?, rules::dims(p, B)?);
    rules::shape(
        p,
        B,
        &[batch, k, n],
        format_args!("with a matrix for each of {A}, and a row for each of its columns"),
    )
}

fn program(p: &mut Program<'_>) -> Result<()> {
    let stacks = p.tensors([A, B, C])?;
    let batch = stacks[0].shape()[0];
    if batch > MOST_STEPS {
        return Err(crate::Refusal::new(format!("takes up to {MOST_STEPS} matrices, got {batch}")).into());
    }
    // An empty batch still has a step, to be passed the scalars.
    for index in 0..batch.max(1) {
        let [a, b, c] =
            stacks.map(|stack| if batch == 0 { stack.reshape(&[0, 0]) } else { stack.select(0, index) });
        p.step(Gemm::new(a?, b?, c?)).pass(gemm::ALPHA, ALPHA).pass(gemm::BETA, BETA);
    }
    Ok(())
}
