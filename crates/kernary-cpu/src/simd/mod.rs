//! Vectors of 16 floats over `fearless_simd`, with the instruction set chosen at run time.
//!
//! An inner loop is written once inside [`vectorized!`], over f32 slices, and compiled for each set. Vectors are as
//! long in every set, so sums have one order, and sets with a fused multiply-add give the same bits.

mod isa;
pub(crate) mod math;
pub(crate) mod square;
#[cfg(target_arch = "x86_64")]
mod x86;

use std::ops::{Add, BitAnd, BitOr, Div, Mul, Sub};
use std::slice;

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, mask32x16, u16x16, u32x16};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
pub(crate) use isa::{Isa, specialized, vectorized};

use crate::float::Float;
use crate::prefetch::{self, Ahead};
use crate::streaming::{CACHE_LINE, Streaming};

pub(crate) const LANES: usize = 16;
const IS_X86: bool = cfg!(target_arch = "x86_64");

/// [`LANES`] 16-bit words, in the instruction set of `V`.
pub(crate) type Words<V> = u16x16<<V as Vector>::Level>;

/// The [`Vector`] of a level.
#[derive(Clone, Copy)]
pub(crate) struct Floats<S: Simd>(f32x16<S>);

impl<S: Simd> From<f32x16<S>> for Floats<S> {
    #[inline(always)]
    fn from(lanes: f32x16<S>) -> Self {
        Self(lanes)
    }
}

impl<S: Simd> From<Floats<S>> for f32x16<S> {
    #[inline(always)]
    fn from(floats: Floats<S>) -> Self {
        floats.0
    }
}

macro_rules! operators {
    ($($trait:ident::$method:ident on $type:ident),*) => {$(
        impl<S: Simd> $trait for Floats<S> {
            type Output = Self;

            #[inline(always)]
            fn $method(self, other: Self) -> Self {
                Self($trait::$method(self.0.bitcast::<$type<S>>(), other.0.bitcast::<$type<S>>()).bitcast())
            }
        }
    )*};
}

operators!(Add::add on f32x16, Sub::sub on f32x16, Mul::mul on f32x16, Div::div on f32x16);
operators!(BitAnd::bitand on u32x16, BitOr::bitor on u32x16);

/// The level that every processor of the target has.
#[cfg(target_arch = "x86_64")]
pub(crate) type Baseline = fearless_simd::Sse2;
#[cfg(target_arch = "aarch64")]
pub(crate) type Baseline = fearless_simd::Neon;
#[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
pub(crate) type Baseline = fearless_simd::Fallback;

pub(crate) type Portable = Floats<Baseline>;

impl Vector for Portable {
    type Level = Baseline;
    const HELD: usize = if IS_X86 { 2 } else { 4 };

    #[inline(always)]
    fn token() -> Baseline {
        #[cfg(target_arch = "x86_64")]
        let token = fearless_simd::Level::baseline().as_sse2();
        #[cfg(target_arch = "aarch64")]
        let token = fearless_simd::Level::baseline().as_neon();
        #[cfg(not(any(target_arch = "x86_64", target_arch = "aarch64")))]
        let token = Some(Baseline::new());
        token.expect("the target has its baseline")
    }

    fn from_f16(words: Words<Self>) -> Self {
        let mut lanes = [0.0; LANES];
        words.as_slice().reinterpret_cast::<f16>().convert_to_f32_slice(&mut lanes);
        Self::from_array(lanes)
    }

    fn to_f16(self) -> Words<Self> {
        let mut words = [0; LANES];
        words.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&self.to_array());
        Self::words(words)
    }

    #[cold]
    fn load_short(values: &[f32]) -> Self {
        let mut lanes = [0.0; LANES];
        lanes[..values.len()].copy_from_slice(values);
        Self::from_array(lanes)
    }
}

/// [`LANES`] floats, which need no token to be made. `&` and `|` work on their bits.
pub(crate) trait Vector:
    Copy
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + BitAnd<Output = Self>
    + BitOr<Output = Self>
    + From<f32x16<Self::Level>>
    + Into<f32x16<Self::Level>>
{
    type Level: Simd;
    /// How many take half of the registers.
    const HELD: usize;

    fn token() -> Self::Level;
    fn from_f16(words: Words<Self>) -> Self;
    fn to_f16(self) -> Words<Self>;
    /// Loads fewer than [`LANES`] values, and zeros after them.
    fn load_short(values: &[f32]) -> Self;

    /// Stores fewer than [`LANES`] values.
    #[inline(always)]
    fn store_short(self, values: &mut [f32]) {
        // AVX2's masked store takes dozens of instructions on AMD's processors.
        let (lanes, mut at) = (self.to_array(), 0);
        for piece in [8, 4, 2, 1] {
            if values.len() & piece != 0 {
                values[at..at + piece].copy_from_slice(&lanes[at..at + piece]);
                at += piece;
            }
        }
    }

    #[inline(always)]
    fn lanes(self) -> f32x16<Self::Level> {
        self.into()
    }

    #[inline(always)]
    fn from_array(lanes: [f32; LANES]) -> Self {
        // With debug assertions, `simd_from` goes through the stack to check its copy.
        let mut vector = Self::zero().lanes();
        *vector = lanes;
        vector.into()
    }

    #[inline(always)]
    fn to_array(self) -> [f32; LANES] {
        *self.lanes()
    }

    #[inline(always)]
    fn words(words: [u16; LANES]) -> Words<Self> {
        let mut vector = u16x16::splat(Self::token(), 0);
        *vector = words;
        vector
    }

    #[inline(always)]
    fn from_bits(bits: u32x16<Self::Level>) -> Self {
        f32x16::from_bits(bits).into()
    }

    #[inline(always)]
    fn to_bits(self) -> u32x16<Self::Level> {
        self.lanes().to_bits()
    }

    #[inline(always)]
    fn from_bf16(words: Words<Self>) -> Self {
        let (low, high) = words.widen();
        Self::from_bits(low.combine(high) << 16)
    }

    #[inline(always)]
    fn to_bf16(self) -> Words<Self> {
        let (low, high) = (self.round_to(Float::Bf16).to_bits() >> 16).split();
        low.narrow(high)
    }

    /// `self · factor + term`, rounded once where the hardware can.
    #[inline(always)]
    fn mul_add(self, factor: Self, term: Self) -> Self {
        self.lanes().mul_add(factor.lanes(), term.lanes()).into()
    }

    #[inline(always)]
    fn sqrt(self) -> Self {
        self.lanes().sqrt().into()
    }

    /// The greater, or `other` if either is NaN. Only x86's own instruction is so.
    #[inline(always)]
    fn max(self, other: Self) -> Self {
        if IS_X86 { self.lanes().max(other.lanes()).into() } else { other.if_below(self, self, other) }
    }

    /// The lesser, or `other` if either is NaN.
    #[inline(always)]
    fn min(self, other: Self) -> Self {
        if IS_X86 { self.lanes().min(other.lanes()).into() } else { self.if_below(other, self, other) }
    }

    /// `then` in the lanes where `self < limit`, and `otherwise` in the rest.
    #[inline(always)]
    fn if_below(self, limit: Self, then: Self, otherwise: Self) -> Self {
        self.lanes().simd_lt(limit.lanes()).select(then.lanes(), otherwise.lanes()).into()
    }

    /// Likewise where `self == other`.
    #[inline(always)]
    fn if_equal(self, other: Self, then: Self, otherwise: Self) -> Self {
        self.lanes().simd_eq(other.lanes()).select(then.lanes(), otherwise.lanes()).into()
    }

    #[inline(always)]
    fn splat(value: f32) -> Self {
        f32x16::splat(Self::token(), value).into()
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

    /// Holds in the first `count` lanes.
    #[inline(always)]
    fn first_lanes(count: usize) -> mask32x16<Self::Level> {
        let positions =
            Self::from_array([0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.]);
        positions.lanes().simd_lt(f32::from(count.min(LANES) as u8))
    }

    /// The first `count` lanes, and `padding` in the rest.
    #[inline(always)]
    fn first(self, count: usize, padding: Self) -> Self {
        if count >= LANES {
            return self;
        }
        Self::first_lanes(count).select(self.lanes(), padding.lanes()).into()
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
            Float::Bf16 => {
                let bits = self.to_bits();
                let nearest = Self::from_bits(bits + ((bits >> 16) & 1) + 0x7fff);
                // A NaN stays one.
                let quiet = self | Self::splat(f32::from_bits(1 << 22));
                self.if_equal(self, nearest, quiet) & Self::splat(f32::from_bits(!0 << 16))
            }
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

    /// As [`each_fetching`](Self::each_fetching) with no sums. Given `streaming`, it streams the first output.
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
        for isa in Isa::all() {
            for len in 1..50 {
                let (values, mut results) = (vec![-3.0; len], vec![7.0; len + LANES]);
                assert_eq!(increment(isa, &values, &mut results[..len]), [-2.0 * len as f32]);
                assert_eq!(results, [vec![-2.0; len], vec![7.0; LANES]].concat());
                assert_eq!(max(isa, &values), -3.0);
                assert_eq!(max(isa, &[values, vec![f32::NAN; len]].concat()), -3.0);
            }
        }
    }
}
