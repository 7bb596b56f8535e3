//! [`Fp6GroupedGemm`] and its slots.

use super::{CopyInto, Fp6Dequantize, GroupedGemm, fp6_dequantize, fp6_gemm, grouped_gemm, rules};
use crate::backend::Problem;
use crate::compose::Variable;
use crate::{DType, Program, Refusal, Result, op};

/// A [`GroupedGemm`] with FP6 weights: `c[r] = (a[a_rows[r]] · weight[g]ᵀ) · scales[g] + bias[g]` for each row `r` of group `g`.
///
/// Codes are decoded exactly, products are summed in f32, and the result is rounded once. The kernel `composed` widens the
/// whole weight in scratch memory, so each code times its scale must be 0 or a normal f32.
#[op("fp6_grouped_gemm", check, program)]
pub struct Fp6GroupedGemm {
    grouped_gemm: slots![a],
    /// The groups' `[N, K]` matrices one below another, packed as one of `[G·N, K]`.
    #[slot(packed)]
    weight: Input,
    grouped_outer: slots![ends],
    /// The result, `[S, N]` of T.
    #[slot(dtype_of(a), rank(2))]
    c: Output,
    /// A scale for each row of `weight`, `[G·N]` of f32. Unset if, and only if, that holds block scales.
    scales: Option<Input>,
    grouped_gemm: slots![a_rows],
    /// A row to add for each group, `[G, N]` of T.
    #[slot(dtype_of(a), shape(All(ends), Last(c)), because("a row like those of `c` for each group"))]
    bias: Option<Input>,
}

fn check(p: &Problem) -> Result<()> {
    let ([_, k], [_, n], groups) = (rules::dims(p, A)?, rules::dims(p, C)?, p.layout(ENDS).len());
    let why = format_args!("the columns of {C} by those of {A} for each of the {groups} in {ENDS}");
    rules::shape(p, WEIGHT, &[groups.saturating_mul(n), k], why)?;
    let rows = rules::gathered_rows(p, A, A_ROWS)?;
    rules::shape(p, C, &[rows, n], format_args!("a row for each that is taken from {A}"))?;
    fp6_gemm::check_scales(p, SCALES, WEIGHT)
}

/// For backends: the dtype that the program multiplies in. f16 lacks the range of block scales, and bf16 the bits of others.
pub fn widened_dtype(p: &Problem) -> DType {
    if p.dtype(A) == Some(DType::Bf16) && !p.has(SCALES) { DType::Bf16 } else { DType::F32 }
}

/// For backends: refuses unless each group's matrix starts a tile of the packed weight, which has so many `rows`.
pub fn require_whole_tiles(p: &Problem, rows: usize) -> Result<(), Refusal> {
    match p.layout(C).shape()[1] {
        n if n.is_multiple_of(rows) => Ok(()),
        n => Err(Refusal::new(format!("needs the columns of {C} to be a multiple of {rows}, got {n}"))),
    }
}

fn program(p: &mut Program<'_>) -> Result<()> {
    let ([a, weight, ends, c], dtype) = (p.tensors([A, WEIGHT, ENDS, C])?, widened_dtype(p.problem()));
    let stand_in = |p: &mut Program<'_>, tensor: Variable| match tensor.dtype() == dtype {
        true => Ok(None),
        false => p.temporary("in f32", dtype, tensor.shape()).map(Some),
    };
    let cast = |p: &mut Program<'_>, input: Variable| -> Result<Variable> {
        Ok(stand_in(p, input)?.inspect(|&copy| _ = p.step(CopyInto::new(input, copy))).unwrap_or(input))
    };
    let widened = p.temporary("widened", dtype, weight.shape())?;
    p.step(Fp6Dequantize::new(weight, widened)).pass(fp6_dequantize::SCALES, SCALES);
    let b = widened.reshape(&[ends.shape()[0], c.shape()[1], a.shape()[1]])?.transpose(1, 2)?;
    let (a, sums) = (cast(p, a)?, stand_in(p, c)?);
    let bias = p.optional(BIAS)?.map(|bias| cast(p, bias)).transpose()?;
    p.step(GroupedGemm::new(a, b, ends, sums.unwrap_or(c)))
        .pass(grouped_gemm::A_ROWS, A_ROWS)
        .set(grouped_gemm::BIAS, bias);
    if let Some(sums) = sums {
        p.step(CopyInto::new(sums, c));
    }
    Ok(())
}
