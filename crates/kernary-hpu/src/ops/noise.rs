//! Stochastic rounding by [`rounding_noise`](kernary_core::ops::rounding_noise), in nodes.

use crate::graph::{Float, Int};

const GOLDEN: i32 = 0x9e37_79b9_u32 as i32;

/// Which 16 bits of an element's noise a tensor takes.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Parameter,
    M,
    V,
    MaxV,
}

fn mix(mut x: Int<'_>) -> Int<'_> {
    x = (x ^ x.field(16, 16)) * 0x85eb_ca6b_u32 as i32;
    x = (x ^ x.field(13, 19)) * 0xc2b2_ae35_u32 as i32;
    x ^ x.field(16, 16)
}

/// The key of each of `tensors` in step `t`.
pub(super) fn keys<'g>(seed: i64, t: Int<'g>, tensors: Int<'g>) -> Int<'g> {
    let [zero, low, high] = [0, seed as i32, (seed >> 32) as i32].map(|word| t.graph().constant(word));
    [low, high, t, tensors].into_iter().fold(zero, |key, word| mix((key + GOLDEN) ^ word))
}

/// The noise of each of `elements`.
pub(super) fn words<'g>(key: Int<'g>, elements: Int<'g>) -> [Int<'g>; 2] {
    let first = mix(key + elements * GOLDEN);
    [first, mix(first + GOLDEN)]
}

/// One of the two values of bf16 around `value`.
pub(super) fn round<'g>(value: Float<'g>, words: [Int<'g>; 2], lane: Lane) -> Float<'g> {
    let noise = words[lane as usize / 2].field(lane as i32 % 2 * 16, 16);
    value.is_finite().select(Float::from_bits((value.to_bits() + noise) & !0xffff), value)
}
