//! The slots of [`Fp6Unpack`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// A packed weight, `[N, K]`.
pub const PACKED: Slot = Slot::input(0, "packed");
/// The codes, with the same dtype and shape.
pub const CODES: Slot = Slot::output(1, "codes");

/// The op's definition.
pub static OP: OpDef = OpDef::new("fp6_unpack", &[PACKED, CODES], check);

builder! {
    /// The exact inverse of [`Fp6Pack`](super::Fp6Pack).
    Fp6Unpack
}

impl<'a> Fp6Unpack<'a> {
    /// Unpacks `packed` into `codes`.
    pub fn new(packed: impl Into<Input<'a>>, codes: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(PACKED, packed).output(CODES, codes))
    }
}

fn check(p: &Problem) -> Result<()> {
    let shape = rules::packed_fp6(p, PACKED)?;
    rules::dtype(p, CODES, &[p.layout(PACKED).dtype()])?;
    rules::shape(p, CODES, &shape, "like `packed`")
}
