//! The slots of [`Fill`].

use super::rules;
use crate::backend::{Domain, OpDef, Problem, Slot};
use crate::{Call, DType, Output, Result};

/// A tensor of T, in any layout.
pub const DST: Slot = Slot::output(0, "dst");
/// The value.
pub const VALUE: Slot = Slot::scalar(1, "value", 0.0, Domain::Finite);

/// The op's definition.
pub static OP: OpDef = OpDef::new("fill", &[DST, VALUE], check);

builder! {
    /// Sets every element to one value, rounded to f32 and then to the dtype.
    Fill
}

impl<'a> Fill<'a> {
    /// Fills `dst` with `value`.
    pub fn new(dst: impl Into<Output<'a>>, value: f64) -> Self {
        Self(Call::new(&OP).output(DST, dst).scalar(VALUE, value))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, DST, DType::FLOATS)
}
