//! Arithmetic that takes and gives zero for a subnormal f32 or bf16. Those of f16 are normal in f32, and stay.

use std::borrow::Cow;

use super::Kernel;
use crate::array::{Array, Form};
use crate::dtype::DType::{self, BF16, F32};

/// Whether a vector kernel computes. In Intel's model, conversions keep subnormal numbers. No source says what
/// comparisons do, so here they tell one from the zero that arithmetic takes it for.
pub fn is_arithmetic(stem: &str) -> bool {
    !["cast_", "constant", "gather", "where", "equal", "less"].iter().any(|name| stem.starts_with(name))
}

pub fn flushing(kernel: Kernel, outputs: &[&Form]) -> Kernel {
    let dtypes: Vec<_> = outputs.iter().map(|form| form.dtype).collect();
    Box::new(move |inputs| {
        let flushed: Vec<_> =
            inputs.iter().map(|input| flush(input.form.dtype, input.bytes.into())).collect();
        let inputs: Vec<_> =
            inputs.iter().zip(&flushed).map(|(&input, bytes)| Array { bytes, ..input }).collect();
        let results = kernel(&inputs)?.into_iter().zip(&dtypes);
        Ok(results.map(|(bytes, &dtype)| flush(dtype, bytes.into()).into_owned()).collect())
    })
}

fn flush(dtype: DType, bytes: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    match dtype {
        F32 => flush_elements::<4>(bytes),
        BF16 => flush_elements::<2>(bytes),
        DType::F16 | DType::I8 | DType::U8 | DType::I32 => bytes,
    }
}

fn flush_elements<const N: usize>(mut bytes: Cow<'_, [u8]>) -> Cow<'_, [u8]> {
    let widened = |element: &[u8; N]| {
        let mut wide = [0; 4];
        wide[4 - N..].copy_from_slice(element);
        f32::from_le_bytes(wide)
    };
    // With no early exit, the search runs in vectors.
    if bytes.as_chunks().0.iter().fold(false, |found, element| found | widened(element).is_subnormal()) {
        for element in bytes.to_mut().as_chunks_mut().0.iter_mut().filter(|at| widened(at).is_subnormal()) {
            element[..N - 1].fill(0);
        }
    }
    bytes
}
