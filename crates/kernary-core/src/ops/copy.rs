//! The slots of [`CopyInto`].

use super::rules;
use crate::backend::{OpDef, Problem, Slot};
use crate::{Call, DType, Input, Output, Result};

/// The source. It may broadcast.
pub const SRC: Slot = Slot::input(0, "src");
/// The destination.
pub const DST: Slot = Slot::output(1, "dst");

/// The op's definition.
pub static OP: OpDef = OpDef::new("copy", &[SRC, DST], check);

builder! {
    /// Copies between any two layouts of one shape, and casts between float dtypes.
    ///
    /// With equal dtypes, of any kind, the bits are kept. A cast beyond the range of f16 gives an infinity.
    CopyInto
}

impl<'a> CopyInto<'a> {
    /// Copies `src` into `dst`.
    pub fn new(src: impl Into<Input<'a>>, dst: impl Into<Output<'a>>) -> Self {
        Self(Call::new(&OP).input(SRC, src).output(DST, dst))
    }
}

fn check(p: &Problem) -> Result<()> {
    let src = p.layout(SRC);
    let same = [src.dtype()];
    rules::dtype(p, SRC, &same)?;
    rules::dtype(p, DST, if DType::FLOATS.contains(&src.dtype()) { DType::FLOATS } else { &same })?;
    rules::shape(p, DST, src.shape(), "like `src`")
}
