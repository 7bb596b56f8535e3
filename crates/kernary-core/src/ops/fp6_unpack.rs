//! [`Fp6Unpack`] and its slots.

use super::{fp6_pack, rules};
use crate::backend::Problem;
use crate::{Result, op};

/// The exact inverse of [`Fp6Pack`](super::Fp6Pack).
#[op("fp6_unpack", check)]
pub struct Fp6Unpack {
    /// A packed weight, `[N, K]`.
    #[slot(packed)]
    packed: Input,
    /// The codes, with the same dtype and shape.
    #[slot(dtype_of(packed), shape(All(packed)))]
    codes: Output,
    /// Receives the block scales of a weight that holds them, `[N, ⌈K / 32⌉]` of u8.
    block_scales: Option<Output>,
}

fn check(p: &Problem) -> Result<()> {
    if p.has(BLOCK_SCALES) && !fp6_pack::has_block_scales(p.layout(PACKED)) {
        return Err(p.invalid(format!("{BLOCK_SCALES} is set, but {PACKED} was packed without any")));
    }
    rules::block_scales(p, BLOCK_SCALES, PACKED)
}
