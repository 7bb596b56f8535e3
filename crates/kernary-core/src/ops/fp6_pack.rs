//! [`Fp6Pack`] and its slots.

use super::rules;
use crate::backend::Problem;
use crate::{Call, DType, Layout, Result, Target, op};

/// The codes along `K` that share a block scale. The last block of a row may be shorter.
pub const BLOCK: usize = 32;

/// Arranges FP6 codes, six bits each, as the device's [`Fp6Gemm`](super::Fp6Gemm) reads them.
///
/// The arrangement is private to the backend and may change, so save codes, not packed tensors. It depends
/// on the weight and the device, never on the batch size. Every byte of `packed` is written.
/// A byte above 63 in `codes` is a [`Fault`](crate::Fault), and its low six bits are packed. So is a block
/// scale of 255, which means NaN, and 254 is packed. Of several such bytes, any may be named.
#[op("fp6_pack", check)]
pub struct Fp6Pack {
    /// The codes, `[N, K]` of e3m2 or e2m3.
    #[slot(dtypes(E3m2, E2m3), rank(2))]
    codes: Input,
    /// The result, with the layout from [`Fp6Pack::layout`]. A choose step finds it unset while that is being asked for.
    #[slot(packed, shape(All(codes)))]
    packed: Output,
    /// OCP MX scales to store with the codes, `[N, ⌈K / 32⌉]` of u8. A byte `b` multiplies its 32 codes by `2^(b − 127)`.
    /// `packed` then has the layout from [`Fp6Pack::block_scaled_layout`].
    block_scales: Option<Input>,
}

impl<'a> Fp6Pack<'a> {
    /// The layout that `target` packs contiguous codes of this dtype and shape into.
    pub fn layout(target: &Target, codes: Layout) -> Result<Layout> {
        target.packed_layout(&Call::new(&OP).input(CODES, codes).asking_for_layout())
    }

    /// The layout that `target` packs such codes and their block scales into.
    pub fn block_scaled_layout(target: &Target, codes: Layout) -> Result<Layout> {
        let call = Call::new(&OP).input(CODES, codes).asking_for_layout();
        target.packed_layout(&call.input(BLOCK_SCALES, block_scales_layout(codes)?))
    }
}

/// The layout of the block scales of an `[N, K]` matrix: `[N, ⌈K / 32⌉]` of u8.
pub fn block_scales_layout(matrix: Layout) -> Result<Layout> {
    let mut shape = matrix.shape().to_vec();
    if let Some(k) = shape.last_mut() {
        *k = k.div_ceil(BLOCK);
    }
    Layout::new(DType::U8, &shape)
}

/// Whether a packed weight holds block scales. A backend says so by ending the name of its packing in `+mx`.
pub fn has_block_scales(packed: Layout) -> bool {
    packed.packing().is_some_and(|name| name.ends_with("+mx"))
}

fn check(p: &Problem) -> Result<()> {
    if let Some(packed) = p.optional(PACKED) {
        rules::dtype(p, CODES, &[packed.dtype()])?;
        if has_block_scales(packed) != p.has(BLOCK_SCALES) {
            let (state, needed) =
                if p.has(BLOCK_SCALES) { ("with", "block_scaled_layout") } else { ("without", "layout") };
            return Err(p.invalid(format!(
                "{PACKED} is {packed}, but {state} {BLOCK_SCALES} must have the layout from `Fp6Pack::{needed}`"
            )));
        }
    }
    rules::block_scales(p, BLOCK_SCALES, CODES)
}
