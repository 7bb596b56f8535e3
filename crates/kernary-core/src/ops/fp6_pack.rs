//! The slots of [`Fp6Pack`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Layout, Output, Result, Target};

/// The codes, `[N, K]` of e3m2 or e2m3.
pub const CODES: Slot = Slot::input(0, "codes");
/// The result, with the layout from [`Fp6Pack::layout`]. Unset only while that is being asked for.
pub const PACKED: Slot = Slot::output(1, "packed").optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new("fp6_pack", &[CODES, PACKED], check);

builder! {
    /// Arranges FP6 codes, six bits each, as the device's [`Fp6Gemm`](super::Fp6Gemm) reads them.
    ///
    /// The arrangement is private to the backend and may change, so save codes, not packed tensors. It depends
    /// on the weight and the device, never on the batch size. Every byte of `packed` is written.
    /// A byte above 63 in `codes` is a [`Fault`](crate::Fault), and its low six bits are packed. Of several such
    /// bytes, any may be named.
    Fp6Pack
}

impl<'a> Fp6Pack<'a> {
    /// Packs `codes` into `packed`.
    pub fn new(codes: impl Into<Input<'a>>, packed: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(CODES, codes).output(PACKED, packed))
    }

    /// The layout that `target` packs contiguous codes of this dtype and shape into.
    pub fn layout(target: &Target, codes: Layout) -> Result<Layout> {
        target.packed_layout(&Call::new(&OP).input(CODES, codes))
    }
}

fn check(p: &Problem) -> Result<()> {
    rules::dtype(p, CODES, DType::FP6)?;
    let shape: [usize; 2] = rules::dims(p, CODES)?;
    if let Some(packed) = p.optional(PACKED) {
        rules::packed_fp6(p, PACKED)?;
        rules::dtype(p, CODES, &[packed.dtype()])?;
    }
    rules::shape(p, PACKED, &shape, "like `codes`")
}
