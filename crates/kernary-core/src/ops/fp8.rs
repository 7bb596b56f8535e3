//! What the ops that make FP8 tensors share.

use super::rules;
use crate::backend::{Problem, Slot};
use crate::{DType, Layout, Result};

/// The last of each run of so many rows is sampled for a first guess at a scale.
pub const SAMPLE_STEP: usize = 256;
/// The rows of a transposed result are padded to a multiple of this, as the vendors' products need.
pub const ROW_MULTIPLE: usize = 16;
/// The exponent of the least scale. The product of two is still a normal f32.
pub const LEAST_SCALE_EXPONENT: i32 = -60;

/// The binades that a scale leaves above the sampled rows' greatest magnitude. E5M2 has many more to spare.
pub fn headroom(format: DType) -> u32 {
    if format == DType::E5m2 { 6 } else { 2 }
}

/// The shape of the transposed codes of a matrix with `shape`.
pub fn transposed_shape([rows, width]: [usize; 2]) -> [usize; 2] {
    [width, rows.next_multiple_of(ROW_MULTIPLE)]
}

pub(super) fn require_transposed(p: &Problem, slot: Slot, of: Slot) -> Result<()> {
    rules::list_length(p, slot, of)?;
    let shape_of = |layout: Layout| transposed_shape([layout.shape()[0], layout.shape()[1]]);
    for (found, source) in p.operands(slot).iter().zip(p.operands(of)) {
        let (found, needed) = (found.layout.shape(), shape_of(source.layout));
        if found != needed {
            return Err(p.invalid(format!(
                "{slot} has shape {found:?}, but must have shape {needed:?}, the transpose of {of} with rows padded to a multiple of {ROW_MULTIPLE}"
            )));
        }
    }
    Ok(())
}
