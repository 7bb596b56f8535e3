//! The matrix engine.

use super::{Kernel, Node, expect, single};
use crate::abi::Status;
use crate::array::{Form, from_floats, walk};
use crate::dtype::DType::F32;
use crate::refusal::{Result, require};
use crate::settings::Settings;

/// `synGEMMParams`. Untransposed, the sizes are `[k, m]`, `[n, k]` and `[n, m]`. The output may be any float.
pub fn gemm(node: Node<'_>, settings: &Settings) -> Result<Kernel> {
    let (([a, b], [c]), params) = (node.operands()?, node.params(&[2])?);
    require!(
        a.dtype == b.dtype && a.dtype.is_float() && c.dtype.is_float(),
        "it needs inputs of one float dtype"
    );
    if a.dtype == F32 && settings.fp32_limited {
        return Err(Status::Fail.mishap("this card has no f32 product"));
    }
    let ([k, m], a_strides) = matrix(a, params.bool(0)?)?;
    let ([depth, n], b_strides) = matrix(b, !params.bool(1)?)?;
    require!(k == depth, "its inputs have {k} and {depth} along the common axis");
    expect("output", c, &Form::new(c.dtype, &[n, m]))?;
    let dtype = c.dtype;
    single(move |inputs| {
        let rows = walk(&inputs[0].floats(), 0, &[k, m], &a_strides);
        let columns = walk(&inputs[1].floats(), 0, &[k, n], &b_strides);
        from_floats(dtype, rows.chunks(k).flat_map(|row| columns.chunks(k).map(|column| dot(row, column))))
    })
}

/// The sizes and strides of a matrix, as it is or with its axes swapped.
fn matrix(form: &Form, is_swapped: bool) -> Result<([usize; 2], [usize; 2])> {
    let [fast, slow] = form.sizes[..] else { return Err(Status::Fail.misuse("an input is not a matrix")) };
    Ok(if is_swapped { ([slow, fast], [fast, 1]) } else { ([fast, slow], [1, fast]) })
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    // Separate sums let the compiler use vectors.
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<8>(), b.as_chunks::<8>());
    let mut sums = [0.0; 8];
    for (a, b) in a.iter().zip(b) {
        (0..8).for_each(|i| sums[i] += a[i] * b[i]);
    }
    sums.into_iter().chain(a_rest.iter().zip(b_rest).map(|(a, b)| a * b)).sum()
}
