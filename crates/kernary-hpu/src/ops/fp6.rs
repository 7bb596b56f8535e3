//! FP6 weights. They stay packed in memory, and a product decodes them in its graph.
//!
//! A row of codes is padded to a multiple of 16 and cut into 16 runs of equal length. It is stored as three runs of
//! 32-bit words: the low four bits of the first eight runs of codes, those of the last eight, and the high two
//! bits of all. So decoding is the same shift and mask on every lane of a vector, and moves nothing between lanes.
//! Block scales end the row in the same way: four runs of them, in the bytes of one run of words.

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::fp6_pack::{BLOCK, has_block_scales};
use kernary_core::ops::{fp6_gemm, fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, FaultKind, Layout, Refusal};

use super::{OpGraph, countable};
use crate::graph::{BIAS, Elem, FRACTION_BITS, Float, INFINITY_BITS, Int, Magnitude, Raw, Value, Wide};
use crate::program::Step;

const PACKING: &str = "gaudi-runs-1";
const BLOCK_SCALED_PACKING: &str = "gaudi-runs-1+mx";
const CODE_RUNS: usize = 16;
const WORD_RUNS: usize = 3;
const SCALE_RUNS: usize = 4;
const SIGN: i32 = 32;

pub(super) fn graphs() -> [OpGraph; 4] {
    [
        {
            use fp6_quantize::*;
            OpGraph::new(
                "fp6_quantize/elementary",
                &OP,
                &[WEIGHT, CODES, SCALES, GIVEN_SCALES, BLOCK_SCALES, SCALE_RULE],
                quantize,
            )
            .only_if(|p| countable(WEIGHT, "rows", p.layout(WEIGHT).shape()[0]))
        },
        {
            use fp6_pack::*;
            let graph = OpGraph::new("fp6_pack/elementary", &OP, &[CODES, PACKED, BLOCK_SCALES], pack)
                .only_if(|p| {
                    countable(CODES, "rows", p.layout(CODES).shape()[0])?;
                    is_packed_here(p, PACKED)
                });
            OpGraph { packed_layout: |p| packed_layout(p.layout(CODES), p.has(BLOCK_SCALES)), ..graph }
        },
        {
            use fp6_unpack::*;
            let describe = |s: &Step<'_>| {
                let (codes, scales) = unpack(s, PACKED);
                s.put(&s.region(CODES), codes.cast(Elem::U8));
                if let Some(scales) = scales.filter(|_| s.p.has(BLOCK_SCALES)) {
                    s.put(&s.region(BLOCK_SCALES), scales.cast(Elem::U8));
                }
            };
            OpGraph::new("fp6_unpack/elementary", &OP, &[PACKED, CODES, BLOCK_SCALES], describe)
                .only_if(|p| is_packed_here(p, PACKED))
        },
        {
            use fp6_gemm::*;
            OpGraph::new("fp6_gemm/mme", &OP, &[X, WEIGHT, SCALES, Y, BIAS, ROUND_ACTIVATIONS], product)
                .only_if(|p| is_packed_here(p, WEIGHT))
        },
    ]
}

/// The words of codes and of scales in a row of `k` codes.
fn row_words(k: usize, block_scaled: bool) -> [usize; 2] {
    [k.div_ceil(CODE_RUNS) * WORD_RUNS, if block_scaled { k.div_ceil(BLOCK * SCALE_RUNS) } else { 0 }]
}

fn packed_layout(codes: Layout, block_scaled: bool) -> Option<Layout> {
    let words = codes.shape()[0].checked_mul(row_words(codes.shape()[1], block_scaled).iter().sum())?;
    let name = if block_scaled { BLOCK_SCALED_PACKING } else { PACKING };
    Layout::packed(codes.dtype(), codes.shape(), name, words.checked_mul(Elem::I32.size())?).ok()
}

fn is_packed_here(p: &Problem, slot: Slot) -> Result<(), Refusal> {
    match p.operands(slot).first() {
        Some(packed)
            if packed_layout(packed.layout, has_block_scales(packed.layout)) != Some(packed.layout) =>
        {
            Err(Refusal::new(format!(
                "needs {slot} to be packed as {PACKING} or {BLOCK_SCALED_PACKING}, got {}",
                packed.layout
            )))
        }
        Some(packed) if packed.alignment < Elem::I32.size() => {
            Err(Refusal::new(format!("needs {slot} to be aligned to 4 bytes, got {}", packed.alignment)))
        }
        _ => Ok(()),
    }
}

/// Where each field of `bits` bits starts in a word, along axis 2 of 4.
fn field_starts<'g>(s: &'g Step<'_>, bits: usize) -> Int<'g> {
    (s.range(32 / bits) * bits as i32).reshape(&[1, 1, 32 / bits, 1])
}

/// Joins fields of `bits` bits, along axis 2 of 4, into the words of each row.
fn join_fields<'g>(s: &'g Step<'_>, fields: Int<'g>, bits: usize) -> Int<'g> {
    let starts = field_starts(s, bits);
    let signs = starts.equals(32 - bits as i32).select(1 << (bits - 1), 0);
    let (shape, mut fields) = (fields.shape(), fields.signed(signs) << starts);
    while let half @ 1.. = fields.shape()[2] / 2 {
        fields = fields.slice(2, 0..half) | fields.slice(2, half..2 * half);
    }
    fields.reshape(&[shape[0], shape[1] * shape[3]])
}

fn pack(s: &Step<'_>) {
    use fp6_pack::*;
    let shape @ [n, k] = s.matrix_shape(CODES);
    let (codes, run) = (s.load(&s.region(CODES), &shape).int(), k.div_ceil(CODE_RUNS));
    let code_words = |start, bits: usize| {
        let fields = codes.padded(1, run * CODE_RUNS - k).field(start, bits as i32);
        join_fields(s, fields.reshape(&[n, bits / 2, 32 / bits, run]), bits)
    };
    let (mut words, greatest) = (vec![code_words(0, 4), code_words(4, 2)], codes.max(&[1]).flat());
    let has_bad_code = greatest.greater(63);
    if s.p.has(BLOCK_SCALES) {
        let (blocks, [_, run]) = (k.div_ceil(BLOCK), row_words(k, true));
        let scales = s.load(&s.region(BLOCK_SCALES), &[n, blocks]).int();
        let fields = scales.at_most(254).padded(1, run * SCALE_RUNS - blocks);
        words.push(join_fields(s, fields.reshape(&[n, 1, SCALE_RUNS, run]), 8));
        let kinds = has_bad_code.select(FaultKind::Code as i32, FaultKind::BlockScale as i32);
        let is_bad = has_bad_code | scales.max(&[1]).flat().greater(254);
        s.report(is_bad, 64, |row| (kinds.gather(row), greatest.gather(row).into()));
    } else {
        s.report_value(FaultKind::Code, has_bad_code, greatest.into(), 64);
    }
    if s.p.has(PACKED) {
        s.put(&s.region(PACKED), Int::concat(1, &words).raw());
    }
}

/// The codes, `[N, K]`, and any block scales.
fn unpack<'g>(s: &'g Step<'_>, packed: Slot) -> (Int<'g>, Option<Int<'g>>) {
    let ([n, k], block_scaled) = (s.matrix_shape(packed), has_block_scales(s.p.layout(packed)));
    let (run, [code_words, scale_words]) = (k.div_ceil(CODE_RUNS), row_words(k, block_scaled));
    let words = s.load(&s.region(packed), &[n, code_words + scale_words]).int();
    let fields = |start: usize, [runs, run]: [usize; 2], bits: usize| {
        let words = words.slice(1, start..start + runs * run).reshape(&[n, runs, 1, run]);
        (words >> field_starts(s, bits)).field(0, bits as i32).reshape(&[n, runs * run * 32 / bits])
    };
    let codes = (fields(0, [2, run], 4) | (fields(2 * run, [1, run], 2) << 4)).slice(1, 0..k);
    (codes, block_scaled.then(|| fields(code_words, [1, scale_words], 8).slice(1, 0..k.div_ceil(BLOCK))))
}

/// `[N, K]` as `[N, blocks, 32]`, padded with zeros.
fn in_blocks<K: Copy>(matrix: Value<'_, K>) -> Value<'_, K> {
    let (n, k) = (matrix.shape()[0], matrix.shape()[1]);
    matrix.padded(1, k.next_multiple_of(BLOCK) - k).reshape(&[n, k.div_ceil(BLOCK), BLOCK])
}

/// The inverse of [`in_blocks`].
fn from_blocks(blocks: Float<'_>, k: usize) -> Float<'_> {
    blocks.reshape(&[blocks.shape()[0], blocks.shape()[1] * BLOCK]).slice(1, 0..k)
}

/// Multiplies each block of `matrix` by the f32 whose exponent's field is in `exponents`, `[N, blocks]`.
fn scale_blocks<'g>(matrix: Float<'g>, exponents: Int<'g>) -> Float<'g> {
    let (n, blocks) = (exponents.shape()[0], exponents.shape()[1]);
    let scaled = in_blocks(matrix) * Float::from_bits(exponents << FRACTION_BITS).reshape(&[n, blocks, 1]);
    from_blocks(scaled, matrix.shape()[1])
}

/// A magnitude is `unit · (code − doublings · 2^mantissa_bits) · 2^doublings`, where `doublings` is one less than
/// the exponent's field, and 0 for a subnormal.
struct Format {
    mantissa_bits: i32,
    unit: f32,
    largest: f32,
    /// The exponent of `largest`.
    emax: i32,
}

impl Format {
    fn of(layout: Layout) -> Self {
        const FORMATS: [(DType, Format); 2] = [
            (DType::E3m2, Format { mantissa_bits: 2, unit: 1.0 / 16.0, largest: 28.0, emax: 4 }),
            (DType::E2m3, Format { mantissa_bits: 3, unit: 1.0 / 8.0, largest: 7.5, emax: 2 }),
        ];
        FORMATS.into_iter().find(|(dtype, _)| *dtype == layout.dtype()).expect("core admits only FP6 codes").1
    }

    fn decode<'g>(&self, codes: Int<'g>) -> Float<'g> {
        let magnitude = codes & (SIGN - 1);
        let doublings = ((magnitude >> self.mantissa_bits) - 1).at_least(0);
        let units = (magnitude - (doublings << self.mantissa_bits)) << doublings;
        units.float() * codes.less(SIGN).select(self.unit, -self.unit)
    }

    /// The code, without a sign, that is nearest to `magnitude`.
    fn encode<'g>(&self, magnitude: Float<'g>) -> Int<'g> {
        let units = magnitude.less(self.largest).select(magnitude, self.largest) * self.unit.recip();
        let doublings = ((units.to_bits() >> FRACTION_BITS) - (BIAS + self.mantissa_bits)).at_least(0);
        let mantissa = Float::from_bits(units.to_bits() - (doublings << FRACTION_BITS)).int();
        mantissa + (doublings << self.mantissa_bits)
    }

    /// The scale of a row whose largest magnitude has these `bits`.
    fn row_scale<'g>(&self, bits: Int<'g>) -> Float<'g> {
        let Magnitude { significand, exponent } = Magnitude::of(bits);
        let quotient =
            significand.div_precise(self.largest).to_bits() + (exponent.at_least(-BIAS) << FRACTION_BITS);
        bits.equals(0).select(1.0, Float::from_bits(quotient.at_least(f32::MIN_POSITIVE.to_bits() as i32)))
    }

    /// Writes the codes that have the signs of `weight` and are nearest to `magnitudes`.
    fn write<'g>(&self, s: &'g Step<'_>, weight: Float<'g>, magnitudes: Float<'g>) {
        let codes = self.encode(magnitudes) + weight.to_bits().less(0).select(SIGN, 0);
        s.put(&s.region(fp6_quantize::CODES), codes.cast(Elem::U8));
    }
}

/// `significand · 2^exponent`, as far as a code can tell.
fn within_reach<'g>(significand: Float<'g>, exponent: Int<'g>) -> Float<'g> {
    /// Beyond so many doublings from 1, a magnitude saturates or rounds to zero.
    const REACH: i32 = 16;
    significand * Float::power_of_two(exponent.at_least(-REACH).at_most(REACH))
}

/// Codes and scales are specified to the bit, for subnormal numbers too. So significands and exponents are divided
/// apart.
fn quantize(s: &Step<'_>) {
    use fp6_quantize::*;
    let (weight, format) = (s.matrix(WEIGHT), Format::of(s.p.layout(CODES)));
    let bits = weight.magnitude_bits();
    let largest = bits.max(&[1]).at_least(0);
    let has_bad_weight = largest.greater(INFINITY_BITS - 1).flat();
    if s.p.has(BLOCK_SCALES) {
        let largest = in_blocks(bits).max(&[2]).at_most(INFINITY_BITS);
        let carry = ScaleRule::of(s.p, SCALE_RULE).carry(s.p.layout(CODES).dtype()).cast_signed();
        let scales = (((largest + carry) >> FRACTION_BITS) - format.emax).at_least(0);
        s.put(&s.region(BLOCK_SCALES), scales.cast(Elem::U8));
        let Magnitude { significand, exponent } = Magnitude::of(in_blocks(bits));
        let quotients = within_reach(significand, exponent - (scales - BIAS));
        format.write(s, weight, from_blocks(quotients, weight.shape()[1]));
        return s.report(has_bad_weight, 0, |_| {
            (s.constant(FaultKind::NonFiniteWeight as i32), Wide::constant(s, 0))
        });
    }
    let scales = s.vector(GIVEN_SCALES).unwrap_or_else(|| format.row_scale(largest).flat());
    s.write(SCALES, scales);
    let [above, below] = [bits, scales.magnitude_bits().column()].map(Magnitude::of);
    let quotients =
        within_reach(above.significand.div_precise(below.significand), above.exponent - below.exponent);
    format.write(s, weight, quotients);

    let has_bad_scale = scales.to_bits().less(1) | scales.to_bits().greater(INFINITY_BITS - 1);
    let kinds = has_bad_weight.select(FaultKind::NonFiniteWeight as i32, FaultKind::Scale as i32);
    s.report(has_bad_weight | has_bad_scale, 0, |row| (kinds.gather(row), Wide::constant(s, 0)));
}

fn product(s: &Step<'_>) {
    use fp6_gemm::*;
    let (x, (codes, block_scales)) = (s.load(&s.region(X), &s.matrix_shape(X)), unpack(s, WEIGHT));
    let weight = Format::of(s.p.layout(WEIGHT)).decode(codes);
    let y = match block_scales {
        Some(scales) => block_scaled_product(x, weight, scales),
        None => {
            let [first, second] = s.floats(SCALES, &weight.shape()[..1]).normal_factors();
            Float::product(x, weight.cast(x.elem()), [false, true]) * first * second
        }
    };
    s.write(Y, s.vector(BIAS).map_or(y, |bias| y + bias));
}

/// Scaled weights span more than f32's normal numbers. So a row with a scale near the top is multiplied at a
/// fraction of its size, and blocks near the bottom get a product of their own, at a multiple of theirs.
fn block_scaled_product<'g>(x: Raw<'g>, weight: Float<'g>, scales: Int<'g>) -> Float<'g> {
    /// In doublings. Every code is within so many of 1.
    const MARGIN: i32 = 5;
    /// From this scale on, the same block at scale 0 is lost in the rounding of f32.
    const LOW: i32 = 40;
    // f16 has no room for the scales, and no result in it is small enough to show the lowest blocks.
    let is_f16 = x.elem() == Elem::F16;
    let x = if is_f16 { x.cast(Elem::F32) } else { x };
    let product =
        |exponents| Float::product(x, scale_blocks(weight, exponents).cast(x.elem()), [false, true]);

    let shifts = scales.max(&[1]).greater(2 * BIAS - MARGIN).select(MARGIN, 0);
    let shifted = |exponents| product(exponents) * Float::power_of_two(shifts).flat();
    if is_f16 {
        return shifted((scales - shifts).at_least(MARGIN));
    }
    // An infinite activation makes NaN of the zeros that stand for the low blocks. The product of those has the other
    // blocks at scale 0 instead, and cannot overflow, so it is the answer wherever it is not finite.
    let is_low = scales.less(LOW);
    let low = product(is_low.select(scales, 0) + MARGIN) * 2f32.powi(-MARGIN);
    low.is_finite().select(shifted(is_low.select(0, scales - shifts)) + low, low)
}
