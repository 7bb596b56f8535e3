//! [`CopyInto`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{DType, Result, op};

/// Copies between any two layouts of one shape, and casts between float dtypes.
///
/// With equal dtypes, of any kind, the bits are kept. A cast beyond the range of f16 gives an infinity.
#[op("copy", check)]
pub struct CopyInto {
    /// The source. It may broadcast.
    src: Input,
    /// The destination.
    #[slot(like(src), floats)]
    dst: Output,
}

fn check(p: &Problem) -> Result<()> {
    let same = [p.layout(SRC).dtype()];
    rules::dtype(p, SRC, &same)?;
    rules::dtype(p, DST, if DType::FLOATS.contains(&same[0]) { DType::FLOATS } else { &same })
}
