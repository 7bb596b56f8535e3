//! Transposing a square of 16-byte vectors, which every instruction set has.

use fearless_simd::prelude::*;

use super::{Baseline, Portable, Vector};

/// A vector that is one row of a square.
pub(crate) trait Line: SimdBase<Baseline> {}

impl<L: SimdBase<Baseline>> Line for L {}

pub(crate) type Of8Bits = fearless_simd::u8x16<Baseline>;
pub(crate) type Of16Bits = fearless_simd::u16x8<Baseline>;
pub(crate) type Of32Bits = fearless_simd::f32x4<Baseline>;
pub(crate) type Of64Bits = fearless_simd::f64x2<Baseline>;

/// The columns of the square whose rows begin each `row`. `N` is the length of `L`.
#[inline(always)]
pub(crate) fn transposed<'a, L: Line<Element: 'a>, const N: usize>(
    row: impl Fn(usize) -> &'a [L::Element],
) -> [L; N] {
    let mut lines: [L; N] = std::array::from_fn(|at| L::from_slice(Portable::token(), &row(at)[..N]));
    for _ in 0..N.ilog2() {
        let given = lines;
        for at in 0..N / 2 {
            (lines[2 * at], lines[2 * at + 1]) = given[at].interleave(given[at + N / 2]);
        }
    }
    lines
}
