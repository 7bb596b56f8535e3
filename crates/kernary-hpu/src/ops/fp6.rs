//! FP6 weights. They stay packed in memory, and a product decodes them in its graph.
//!
//! A row of codes is padded to a multiple of 16 and cut into 16 runs of equal length. It is stored as three runs of
//! 32-bit words: the low four bits of the first eight runs of codes, those of the last eight, and the high two
//! bits of all. So decoding is the same shift and mask on every lane of a vector, and moves nothing between lanes.

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::{fp6_gemm, fp6_pack, fp6_quantize, fp6_unpack};
use kernary_core::{DType, FaultKind, Layout, Refusal};

use super::{OpGraph, countable};
use crate::graph::{Elem, Float, Int, Wide};
use crate::program::Step;

const PACKING: &str = "gaudi-runs-1";
const CODE_RUNS: usize = 16;
const WORD_RUNS: usize = 3;
const SIGN: i32 = 32;

pub(super) fn graphs() -> [OpGraph; 4] {
    [
        {
            use fp6_quantize::*;
            OpGraph::new("fp6_quantize/elementary", &OP, &[WEIGHT, CODES, SCALES, GIVEN_SCALES], quantize)
                .only_if(|p| countable(WEIGHT, "rows", p.layout(WEIGHT).shape()[0]))
        },
        {
            use fp6_pack::*;
            let graph = OpGraph::new("fp6_pack/elementary", &OP, &[CODES, PACKED], pack).only_if(|p| {
                countable(CODES, "rows", p.layout(CODES).shape()[0])?;
                is_packed_here(p, PACKED)
            });
            OpGraph { packed_layout: |p| packed_layout(p.layout(CODES)), ..graph }
        },
        {
            use fp6_unpack::*;
            let describe = |s: &Step<'_>| s.put(&s.region(CODES), unpack(s, PACKED).cast(Elem::U8));
            OpGraph::new("fp6_unpack/elementary", &OP, &[PACKED, CODES], describe)
                .only_if(|p| is_packed_here(p, PACKED))
        },
        {
            use fp6_gemm::*;
            OpGraph::new("fp6_gemm/mme", &OP, &[X, WEIGHT, SCALES, Y, BIAS], product)
                .only_if(|p| is_packed_here(p, WEIGHT))
        },
    ]
}

fn packed_layout(codes: Layout) -> Option<Layout> {
    let words = codes.shape()[0].checked_mul(codes.shape()[1].div_ceil(CODE_RUNS) * WORD_RUNS)?;
    Layout::packed(codes.dtype(), codes.shape(), PACKING, words.checked_mul(Elem::I32.size())?).ok()
}

fn is_packed_here(p: &Problem, slot: Slot) -> Result<(), Refusal> {
    match p.operands(slot).first() {
        Some(packed) if packed_layout(packed.layout) != Some(packed.layout) => {
            Err(Refusal::new(format!("needs {slot} to be packed as {PACKING}, got {}", packed.layout)))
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

fn pack(s: &Step<'_>) {
    use fp6_pack::*;
    let shape @ [n, k] = s.matrix_shape(CODES);
    let (codes, run) = (s.load(&s.region(CODES), &shape).int(), k.div_ceil(CODE_RUNS));
    let greatest = codes.max(&[1]).flat();
    s.report_value(FaultKind::Code, greatest.greater(63), greatest.into(), 64);

    let words = |start, bits: usize| {
        let fields = codes.padded(1, run * CODE_RUNS - k).field(start, bits as i32);
        let mut fields = fields.reshape(&[n, bits / 2, 32 / bits, run]) << field_starts(s, bits);
        while let half @ 1.. = fields.shape()[2] / 2 {
            fields = fields.slice(2, 0..half) | fields.slice(2, half..2 * half);
        }
        fields
    };
    if s.p.has(PACKED) {
        s.put(&s.region(PACKED), Int::concat(1, &[words(0, 4), words(4, 2)]).raw());
    }
}

/// The codes, `[N, K]`.
fn unpack<'g>(s: &'g Step<'_>, packed: Slot) -> Int<'g> {
    let [n, k] = s.matrix_shape(packed);
    let run = k.div_ceil(CODE_RUNS);
    let words = s.load(&s.region(packed), &[n, WORD_RUNS, 1, run]).int();
    let fields = |runs, bits| {
        (words.slice(1, runs) >> field_starts(s, bits)).field(0, bits as i32).reshape(&[n, CODE_RUNS * run])
    };
    (fields(0..2, 4) | (fields(2..3, 2) << 4)).slice(1, 0..k)
}

/// A magnitude is `unit · (code − doublings · 2^mantissa_bits) · 2^doublings`, where `doublings` is one less than
/// the exponent's field, and 0 for a subnormal.
struct Format {
    mantissa_bits: i32,
    unit: f32,
    largest: f32,
}

impl Format {
    fn of(layout: Layout) -> Self {
        match layout.dtype() {
            DType::E3m2 => Self { mantissa_bits: 2, unit: 1.0 / 16.0, largest: 28.0 },
            _ => Self { mantissa_bits: 3, unit: 1.0 / 8.0, largest: 7.5 },
        }
    }

    fn decode<'g>(&self, codes: Int<'g>) -> Float<'g> {
        let magnitude = codes & (SIGN - 1);
        let doublings = ((magnitude >> self.mantissa_bits) - 1).at_least(0);
        let units = (magnitude - (doublings << self.mantissa_bits)) << doublings;
        units.float() * codes.less(SIGN).select(self.unit, -self.unit)
    }

    /// The code, without a sign, that is nearest to `magnitude`. NaN saturates.
    fn encode<'g>(&self, magnitude: Float<'g>) -> Int<'g> {
        const FRACTION_BITS: i32 = 23;
        const BIAS: i32 = 127;
        let units = magnitude.less(self.largest).select(magnitude, self.largest) * self.unit.recip();
        let doublings = ((units.to_bits() >> FRACTION_BITS) - (BIAS + self.mantissa_bits)).at_least(0);
        let mantissa = Float::from_bits(units.to_bits() - (doublings << FRACTION_BITS)).int();
        mantissa + (doublings << self.mantissa_bits)
    }
}

fn quantize(s: &Step<'_>) {
    use fp6_quantize::*;
    let (weight, format) = (s.matrix(WEIGHT), Format::of(s.p.layout(CODES)));
    let scales = s.vector(GIVEN_SCALES).unwrap_or_else(|| {
        let largest = weight.abs().max(&[1]).flat();
        largest.greater(0.0).select((largest / format.largest).at_least(f32::MIN_POSITIVE), 1.0)
    });
    s.write(SCALES, scales);
    let codes = format.encode(weight.abs() / scales.column()) + weight.to_bits().less(0).select(SIGN, 0);
    s.put(&s.region(CODES), codes.cast(Elem::U8));

    let has_bad_weight = weight.is_finite().select(0, 1).max(&[1]).flat().greater(0);
    let has_bad_scale = !(scales.is_finite() & scales.greater(0.0));
    let kinds = has_bad_weight.select(FaultKind::NonFiniteWeight as i32, FaultKind::Scale as i32);
    s.report(has_bad_weight | has_bad_scale, 0, |row| (kinds.gather(row), Wide::constant(s, 0)));
}

fn product(s: &Step<'_>) {
    use fp6_gemm::*;
    let x = s.load(&s.region(X), &s.matrix_shape(X));
    let weight = Format::of(s.p.layout(WEIGHT)).decode(unpack(s, WEIGHT)).cast(x.elem());
    let y = Float::product(x, weight, [false, true]) * s.floats(SCALES, &weight.shape()[..1]);
    s.write(Y, s.vector(BIAS).map_or(y, |bias| y + bias));
}
