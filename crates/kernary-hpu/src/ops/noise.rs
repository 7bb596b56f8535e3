//! Stochastic rounding by [`rounding_noise`](kernary_core::ops::rounding_noise), in nodes.

use crate::graph::{Float, Graph, Int};

const GOLDEN: u32 = 0x9e37_79b9;
const HALF: i32 = 0xffff;

/// Which 16 bits of an element's noise a tensor takes.
#[derive(Clone, Copy)]
pub(super) enum Lane {
    Parameter,
    M,
    V,
    MaxV,
}

/// A u32 as two halves of 16 bits. Its arithmetic wraps, while that of the halves never overflows.
#[derive(Clone, Copy)]
struct Word<'g> {
    low: Int<'g>,
    high: Int<'g>,
}

impl<'g> Word<'g> {
    fn of(bits: Int<'g>) -> Self {
        Self { low: bits.field(0, 16), high: bits.field(16, 16) }
    }

    fn constant(graph: &'g Graph, value: u32) -> Self {
        Self { low: graph.constant(value as i32 & HALF), high: graph.constant((value >> 16) as i32) }
    }

    fn bits(self) -> Int<'g> {
        (self.high.signed(1 << 15) << 16) | self.low
    }

    /// `low + high · 2¹⁶`, for halves that have outgrown their 16 bits.
    fn carried(low: Int<'g>, high: Int<'g>) -> Self {
        let sum = Self::of(low);
        Self { high: (sum.high + high) & HALF, ..sum }
    }

    fn plus(self, other: Self) -> Self {
        Self::carried(self.low + other.low, self.high + other.high)
    }

    fn times(self, factor: u32) -> Self {
        // An i32 holds the product of an unsigned half and a signed one.
        let low = i32::from(factor as i16);
        let high = i32::from((factor.wrapping_sub(low as u32) >> 16) as i16);
        Self::carried(self.low * low, ((self.low * high) & HALF) + ((self.high * low) & HALF))
    }

    fn xor(self, other: Self) -> Self {
        Self { low: self.low ^ other.low, high: self.high ^ other.high }
    }

    /// `x ^ (x >> 16)`.
    fn folded(self) -> Self {
        Self { low: self.low ^ self.high, ..self }
    }

    fn mixed(self) -> Self {
        let x = self.folded().times(0x85eb_ca6b);
        let down_by_13 = Self { low: (x.low >> 13) | (x.high.field(0, 13) << 3), high: x.high >> 13 };
        x.xor(down_by_13).times(0xc2b2_ae35).folded()
    }
}

/// The key of each of `tensors` in step `t`.
pub(super) fn keys<'g>(seed: i64, t: Int<'g>, tensors: Int<'g>) -> Int<'g> {
    let [zero, golden, low, high] =
        [0, GOLDEN, seed as u32, (seed >> 32) as u32].map(|word| Word::constant(t.graph(), word));
    let words = [low, high, Word::of(t), Word::of(tensors)];
    words.into_iter().fold(zero, |key, word| key.plus(golden).xor(word).mixed()).bits()
}

/// The noise of each of `elements`, in the order of [`Lane`].
pub(super) fn lanes<'g>(key: Int<'g>, elements: Int<'g>) -> [Int<'g>; 4] {
    let first = Word::of(key).plus(Word::of(elements).times(GOLDEN)).mixed();
    let second = first.plus(Word::constant(key.graph(), GOLDEN)).mixed();
    [first.low, first.high, second.low, second.high]
}

/// One of the two values of bf16 around `value`.
pub(super) fn round<'g>(value: Float<'g>, lanes: [Int<'g>; 4], lane: Lane) -> Float<'g> {
    let is_finite = value.is_finite();
    let bits = is_finite.select(value.to_bits(), 0) + lanes[lane as usize];
    is_finite.select(Float::from_bits(bits & !HALF), value)
}
