//! Vectors of 16 floats, with the instruction set chosen at run time.
//!
//! An inner loop is written once inside [`vectorized!`], over f32 slices, and compiled for each set.

#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
pub(crate) mod math;
pub(crate) mod portable;

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};
use std::slice;

use crate::float::Float;
use crate::prefetch::{self, Ahead};
use crate::streaming::{CACHE_LINE, Streaming};

pub(crate) const LANES: usize = 16;

/// An instruction set that this processor has.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Isa {
    avx2: bool,
}

impl Isa {
    /// What the compiler may assume of the target: SSE2 on x86-64, NEON on AArch64.
    pub(crate) const PORTABLE: Self = Self { avx2: false };

    pub(crate) fn best() -> Self {
        #[cfg(target_arch = "x86_64")]
        if is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c")
        {
            return Self { avx2: true };
        }
        Self::PORTABLE
    }

    /// Whether AVX2, FMA and F16C may be used.
    pub(crate) fn has_avx2(self) -> bool {
        self.avx2
    }

    pub(crate) fn name(self) -> &'static str {
        if self.has_avx2() { "avx2" } else { "portable" }
    }
}

/// Compiles functions once for each instruction set. In their bodies `V` is that set's [`Vector`], and callers
/// pass an [`Isa`] ahead of the arguments shown. What a body calls must be `#[inline(always)]` to share its set.
/// A closure shares it only if it is written in the body itself.
macro_rules! vectorized {
    ($($(#[$meta:meta])* $vis:vis fn $name:ident($($arg:ident: $type:ty),* $(,)?) $(-> $result:ty)? $body:block)*) => {$(
        $(#[$meta])*
        #[inline]
        #[allow(unsafe_code, dead_code, unused_variables, reason = "not every body uses `V`, nor every target `isa`")]
        $vis fn $name(isa: $crate::simd::Isa, $($arg: $type),*) $(-> $result)? {
            #[cfg(target_arch = "x86_64")]
            if isa.has_avx2() {
                #[target_feature(enable = "avx2,fma,f16c")]
                fn avx2($($arg: $type),*) $(-> $result)? {
                    type V = $crate::simd::avx2::Floats;
                    $body
                }
                // SAFETY: only `Isa::best` sets the flag, after detecting these three features.
                return unsafe { avx2($($arg),*) };
            }
            #[inline(never)]
            #[warn(unused_variables)]
            fn portable($($arg: $type),*) $(-> $result)? {
                type V = $crate::simd::portable::Floats;
                $body
            }
            portable($($arg),*)
        }
    )*};
}
pub(crate) use vectorized;

/// Compiles a loop once for each value of a condition that it tests, so that the cheap case does not lose its
/// registers to the dear one.
macro_rules! specialized {
    ($condition:expr, $body:expr) => {
        if $condition { $body } else { $body }
    };
}
pub(crate) use specialized;

/// Implements an operator lane by lane.
macro_rules! operator {
    ($type:ty: $trait:ident::$method:ident, |$a:ident, $b:ident| $body:expr) => {
        impl std::ops::$trait for $type {
            type Output = Self;
            #[inline(always)]
            fn $method(self, $b: Self) -> Self {
                let $a = self;
                $body
            }
        }
    };
}
use operator;

/// [`LANES`] 16-bit words.
pub(crate) trait Words: Copy + BitAnd<Output = Self> + BitOr<Output = Self> {
    fn from_array(words: [u16; LANES]) -> Self;
    fn to_array(self) -> [u16; LANES];
    fn shift_left(self, bits: u32) -> Self;
    /// Copies the top bit into those vacated.
    fn shift_right_signed(self, bits: u32) -> Self;

    #[inline(always)]
    fn splat(word: u16) -> Self {
        Self::from_array([word; LANES])
    }
}

/// [`LANES`] floats. `&` and `|` work on their bits.
pub(crate) trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
{
    type Words: Words;

    fn from_array(lanes: [f32; LANES]) -> Self;
    fn to_array(self) -> [f32; LANES];
    /// Loads fewer than [`LANES`] values, and zeros after them.
    fn load_short(values: &[f32]) -> Self;
    /// Stores fewer than [`LANES`] values.
    fn store_short(self, values: &mut [f32]);
    fn from_f16(words: Self::Words) -> Self;
    fn to_f16(self) -> Self::Words;
    fn from_bf16(words: Self::Words) -> Self;
    fn to_bf16(self) -> Self::Words;
    /// `self · factor + term`, rounded once where the hardware can.
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn sqrt(self) -> Self;
    /// The greater, or `other` if either is NaN.
    fn max(self, other: Self) -> Self;
    /// The lesser, or `other` if either is NaN.
    fn min(self, other: Self) -> Self;
    /// `then` in the lanes where `self < limit`, and `otherwise` in the rest.
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self;
    /// `then` in the lanes where `self == other`, and `otherwise` in the rest.
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self;
    /// Shifts the bits of each lane.
    fn shift_left(self, bits: u32) -> Self;
    /// Shifts the bits of each lane, with zeros in those vacated.
    fn shift_right(self, bits: u32) -> Self;

    #[inline(always)]
    fn splat(value: f32) -> Self {
        Self::from_array([value; LANES])
    }

    #[inline(always)]
    fn zero() -> Self {
        Self::splat(0.0)
    }

    /// The first [`LANES`] values, padded with zeros.
    #[inline(always)]
    fn load(values: &[f32]) -> Self {
        match values.first_chunk() {
            Some(lanes) => Self::from_array(*lanes),
            None => Self::load_short(values),
        }
    }

    /// Overwrites the first [`LANES`] values, or as many as there are.
    #[inline(always)]
    fn store(self, values: &mut [f32]) {
        match values.first_chunk_mut() {
            Some(lanes) => *lanes = self.to_array(),
            None => self.store_short(values),
        }
    }

    /// Stores past the caches, if this set can and `line` is a cache line.
    #[inline(always)]
    fn stream(self, _: &Streaming, line: &mut [f32; LANES]) {
        *line = self.to_array();
    }

    /// The first `count` lanes, and `padding` in the rest.
    #[inline(always)]
    fn first(self, count: usize, padding: Self) -> Self {
        const POSITIONS: [f32; LANES] =
            [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
        if count >= LANES {
            return self;
        }
        Self::from_array(POSITIONS).if_below(Self::splat(count as f32), self, padding)
    }

    /// Zero in the lanes where `factor` is zero, whatever `self` holds there.
    #[inline(always)]
    fn unless_zero(self, factor: Self) -> Self {
        // A comparison with the least subnormal would fail on a thread that flushes them.
        Self::zero().if_below(math::abs(factor), self, math::abs(factor))
    }

    /// The nearest values of a float `dtype`.
    #[inline(always)]
    fn round_to(self, dtype: Float) -> Self {
        match dtype {
            Float::F16 => Self::from_f16(self.to_f16()),
            Float::Bf16 => Self::from_bf16(self.to_bf16()),
            Float::F32 => self,
        }
    }

    /// Combines the lanes pairwise.
    #[inline(always)]
    fn reduce(self, combine: impl Fn(f32, f32) -> f32) -> f32 {
        let mut lanes = self.to_array();
        for half in [8, 4, 2, 1] {
            for lane in 0..half {
                lanes[lane] = combine(lanes[lane], lanes[lane + half]);
            }
        }
        lanes[0]
    }

    /// Walks slices of one length a vector at a time. `step` may read and must set each of `outputs`. If it
    /// returns an array of vectors, the result is the sum of each over the slices.
    #[inline(always)]
    fn each<const I: usize, const O: usize, S: Summands<Self>>(
        inputs: [&[f32]; I],
        outputs: [&mut [f32]; O],
        step: impl FnMut([Self; I], &mut [Self; O]) -> S,
    ) -> S::Sums {
        Self::each_fetching([], inputs, outputs, step)
    }

    /// As [`each`](Self::each), and asks for as many elements from each of `ahead`.
    #[inline(always)]
    fn each_fetching<const A: usize, const I: usize, const O: usize, S: Summands<Self>>(
        mut ahead: [Ahead; A],
        inputs: [&[f32]; I],
        outputs: [&mut [f32]; O],
        step: impl FnMut([Self; I], &mut [Self; O]) -> S,
    ) -> S::Sums {
        Self::walk(None, &mut ahead, inputs, outputs, step)
    }

    /// As [`each_fetching`](Self::each_fetching) with no sums. Given leave, it streams the first output.
    #[inline(always)]
    fn each_streaming<const A: usize, const I: usize, const O: usize>(
        streaming: Option<&Streaming>,
        mut ahead: [Ahead; A],
        mut inputs: [&[f32]; I],
        mut outputs: [&mut [f32]; O],
        step: impl FnMut([Self; I], &mut [Self; O]) + Copy,
    ) {
        // Only whole cache lines are streamed, so what comes before the first is walked apart.
        let before_line = outputs[0].as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<f32>();
        let mut len = outputs[0].len();
        if streaming.is_some() && before_line > 0 {
            len = len.min(before_line);
        }
        // Every later store would wait for a last, split line to be read.
        let end = outputs[0].as_ptr_range().end;
        if streaming.is_some() && !end.addr().is_multiple_of(CACHE_LINE) {
            prefetch::line(end.cast());
        }
        while len > 0 {
            let given = inputs.each_mut().map(|input| input.split_off(..len).expect("slices of one length"));
            let results =
                outputs.each_mut().map(|output| output.split_off_mut(..len).expect("slices of one length"));
            Self::walk(streaming, &mut ahead, given, results, step);
            len = outputs[0].len();
        }
    }

    /// The loop of [`each`](Self::each) and its variants.
    #[inline(always)]
    fn walk<const A: usize, const I: usize, const O: usize, S: Summands<Self>>(
        streaming: Option<&Streaming>,
        ahead: &mut [Ahead; A],
        inputs: [&[f32]; I],
        mut outputs: [&mut [f32]; O],
        mut step: impl FnMut([Self; I], &mut [Self; O]) -> S,
    ) -> S::Sums {
        let len = if I > 0 { inputs[0].len() } else { outputs[0].len() };
        assert!(inputs.iter().all(|input| input.len() == len) && outputs.iter().all(|out| out.len() == len));
        let whole = len / LANES;
        let (mut last_inputs, mut last_outputs) = ([[0.0; LANES]; I], [[0.0; LANES]; O]);
        let (mut totals, mut is_last) = (S::zero(), whole == 0);
        // A last, short vector is copied out and takes the same loop again. So that loop tests for nothing, and `step`
        // has one call site, where it is inlined whatever its size.
        while !is_last || len > whole * LANES {
            let count = if is_last { 1 } else { whole };
            let mut sources: [&[[f32; LANES]]; I] = [&[]; I];
            for ((source, input), last) in sources.iter_mut().zip(inputs).zip(&mut last_inputs) {
                *source = if is_last {
                    *last = Self::load_short(&input[whole * LANES..]).to_array();
                    &slice::from_ref(last)[..count]
                } else {
                    &input.as_chunks().0[..count]
                };
            }
            let mut targets: [&mut [[f32; LANES]]; O] = std::array::from_fn(|_| Default::default());
            for ((target, output), last) in targets.iter_mut().zip(&mut outputs).zip(&mut last_outputs) {
                *target = if is_last {
                    *last = Self::load_short(&output[whole * LANES..]).to_array();
                    &mut slice::from_mut(last)[..count]
                } else {
                    &mut output.as_chunks_mut().0[..count]
                };
            }
            let (mut sums, streaming) = (S::zero(), streaming.filter(|_| !is_last));
            // Said again for the compiler, which otherwise checks every index.
            assert!(sources.iter().all(|source| source.len() == count));
            assert!(targets.iter().all(|target| target.len() == count));
            for at in 0..count {
                ahead.iter_mut().for_each(Ahead::fetch);
                let (mut given, mut results) = ([Self::zero(); I], [Self::zero(); O]);
                for which in 0..I {
                    given[which] = Self::from_array(sources[which][at]);
                }
                for which in 0..O {
                    results[which] = Self::from_array(targets[which][at]);
                }
                sums.add_first(LANES, step(given, &mut results));
                for which in 0..O {
                    match streaming.filter(|_| which == 0) {
                        Some(streaming) => results[which].stream(streaming, &mut targets[which][at]),
                        None => targets[which][at] = results[which].to_array(),
                    }
                }
            }
            if is_last {
                totals.add_first(len % LANES, sums);
                for which in 0..O {
                    Self::from_array(last_outputs[which]).store_short(&mut outputs[which][whole * LANES..]);
                }
                break;
            }
            (totals, is_last) = (sums, true);
        }
        totals.totals()
    }
}

/// What a step of [`Vector::each`] returns: nothing, or vectors to be summed.
pub(crate) trait Summands<V> {
    type Sums;
    fn zero() -> Self;
    fn add_first(&mut self, lanes: usize, terms: Self);
    fn totals(self) -> Self::Sums;
}

impl<V> Summands<V> for () {
    type Sums = ();
    fn zero() {}
    fn add_first(&mut self, _: usize, (): ()) {}
    fn totals(self) {}
}

impl<V: Vector, const N: usize> Summands<V> for [V; N] {
    type Sums = [f32; N];

    #[inline(always)]
    fn zero() -> Self {
        [V::zero(); N]
    }

    #[inline(always)]
    fn add_first(&mut self, lanes: usize, terms: Self) {
        for which in 0..N {
            self[which] = self[which] + terms[which].first(lanes, V::zero());
        }
    }

    #[inline(always)]
    fn totals(self) -> [f32; N] {
        let mut totals = [0.0; N];
        for which in 0..N {
            totals[which] = self[which].reduce(|a, b| a + b);
        }
        totals
    }
}

vectorized! {
    pub(crate) fn sum(values: &[f32]) -> [f32; 1] {
        V::each([values], [], |[x], []| [x])
    }

    pub(crate) fn sum_of_squares(values: &[f32]) -> [f32; 1] {
        V::each([values], [], |[x], []| [x * x])
    }

    /// The greatest value that is not NaN, or −∞.
    pub(crate) fn max(values: &[f32]) -> f32 {
        let lowest = V::splat(f32::NEG_INFINITY);
        let (whole, last) = values.as_chunks();
        let mut greatest = V::load_short(last).first(last.len(), lowest).max(lowest);
        for lanes in whole {
            greatest = V::from_array(*lanes).max(greatest);
        }
        greatest.reduce(|a, b| if a > b { a } else { b })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    vectorized! {
        fn increment(values: &[f32], results: &mut [f32]) -> [f32; 1] {
            V::each([values], [results], |[x], [y]| {
                *y = x + V::splat(1.0);
                [*y]
            })
        }
    }

    #[test]
    fn padding_lanes_are_neither_stored_nor_reduced() {
        for isa in [Isa::best(), Isa::PORTABLE] {
            for len in 1..50 {
                let (values, mut results) = (vec![-3.0; len], vec![7.0; len + LANES]);
                assert_eq!(increment(isa, &values, &mut results[..len]), [-2.0 * len as f32]);
                assert_eq!(results, [vec![-2.0; len], vec![7.0; LANES]].concat());
                assert_eq!(max(isa, &values), -3.0);
            }
        }
    }
}
