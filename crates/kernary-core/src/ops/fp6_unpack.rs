//! The slots of [`Fp6Unpack`].

use super::{fp6_pack, rules};
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, Input, Output, Result};

/// A packed weight, `[N, K]`.
pub const PACKED: Slot = Slot::input(0, "packed");
/// The codes, with the same dtype and shape.
pub const CODES: Slot = Slot::output(1, "codes");
/// Receives the block scales of a weight that holds them, `[N, ⌈K / 32⌉]` of u8.
pub const BLOCK_SCALES: Slot = Slot::output(2, "block_scales").optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new("fp6_unpack", &[PACKED, CODES, BLOCK_SCALES], check);

builder! {
    /// The exact inverse of [`Fp6Pack`](super::Fp6Pack).
    Fp6Unpack
}

impl<'a> Fp6Unpack<'a> {
    /// Unpacks `packed` into `codes`.
    pub fn new(packed: impl Into<Input<'a>>, codes: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(PACKED, packed).output(CODES, codes))
    }

    /// Unpacks the block scales too, into `[N, ⌈K / 32⌉]` of u8.
    pub fn block_scales(self, block_scales: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(BLOCK_SCALES, block_scales))
    }
}

fn check(p: &Problem) -> Result<()> {
    let shape = rules::packed_fp6(p, PACKED)?;
    if p.has(BLOCK_SCALES) && !fp6_pack::has_block_scales(p.layout(PACKED)) {
        return Err(p.invalid(format!("{BLOCK_SCALES} is set, but {PACKED} was packed without any")));
    }
    rules::block_scales(p, BLOCK_SCALES, PACKED)?;
    rules::dtype(p, CODES, &[p.layout(PACKED).dtype()])?;
    rules::shape(p, CODES, &shape, "like `packed`")
}
