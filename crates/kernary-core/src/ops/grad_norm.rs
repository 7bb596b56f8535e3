//! [`GradNorm`] and its slots.

use crate::op;

/// The L2 norm of all the elements of a list of tensors.
///
/// It is infinite or NaN if any element is, and may be infinite if the sum of squares exceeds f32's range.
#[op("grad_norm")]
pub struct GradNorm {
    /// Tensors of any shapes and float dtypes.
    #[slot(floats)]
    grads: Vec<Input>,
    /// The norm: one f32.
    #[slot(single)]
    norm: Output,
}
