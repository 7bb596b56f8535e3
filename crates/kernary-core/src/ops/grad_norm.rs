//! The slots of [`GradNorm`].

use super::rules;
use crate::backend::{Access, OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// Tensors of any shapes and float dtypes.
pub const GRADS: Slot = Slot::list(0, "grads", Access::Read);
/// The norm: one f32.
pub const NORM: Slot = Slot::output(1, "norm");

/// The op's definition.
pub static OP: OpDef = OpDef::new("grad_norm", &[GRADS, NORM], check);

builder! {
    /// The L2 norm of all the elements of a list of tensors.
    ///
    /// It is infinite or NaN if any element is, and may be infinite if the sum of squares exceeds f32's range.
    GradNorm
}

impl<'a> GradNorm<'a> {
    /// Writes the norm of `grads` to `norm`.
    pub fn new(grads: impl IntoIterator<Item: Into<Input<'a>>>, norm: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).inputs(GRADS, grads).output(NORM, norm))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, GRADS, DType::FLOATS)?;
    rules::single(p, NORM, DType::F32)
}
