use kernary_core::DType::{self, Bf16, E2m3, E3m2, F16, F32, U8};
use kernary_core::ops::fp6_pack::BLOCK;
use kernary_core::ops::{fp6_pack as pack, fp6_quantize as quantize, fp6_unpack as unpack};
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, for_floats, pick};
use crate::Tier::{self, Full, Huge, Quick};
use crate::approx::{exact, round};
use crate::array::Array;
use crate::case::Case;
use crate::oracle::{Args, Expected, Want, by_row};
use crate::spec::Place::{self, Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, Spec, tensor};

pub(super) static QUANTIZE: OpSuite =
    OpSuite { op: &quantize::OP, cases: quantize_cases, oracle: quantize_oracle };
pub(super) static PACK: OpSuite = OpSuite { op: &pack::OP, cases: pack_cases, oracle: pack_oracle };
pub(super) static UNPACK: OpSuite = OpSuite { op: &unpack::OP, cases: unpack_cases, oracle: unpack_oracle };

/// The value of each code.
pub(super) fn code_values(format: DType) -> [f64; 64] {
    let (steps, bias) = if format == E3m2 { (4, 3) } else { (8, 1) };
    std::array::from_fn(|code| {
        let (exponent, fraction) = ((code % 32 / steps) as i32, (code % steps) as f64 / steps as f64);
        let magnitude = (fraction + f64::from(exponent.min(1))) * 2f64.powi(exponent.max(1) - bias);
        if code < 32 { magnitude } else { -magnitude }
    })
}

pub(super) fn nearest_code(values: &[f64; 64], x: f64) -> usize {
    let is_past = |code: &usize| {
        let tie = (values[code - 1] + values[*code]) / 2.0;
        x.abs() > tie || (x.abs() == tie && code.is_multiple_of(2))
    };
    (1..32).take_while(is_past).count() + if x.is_sign_negative() { 32 } else { 0 }
}

/// What a block scale stands for.
pub(super) fn scale_value(byte: u8) -> f64 {
    2f64.powi(i32::from(byte) - 127)
}

/// The byte for a block. It is the least at which the largest magnitude is below the format's next power of two,
/// or with `even` below the tie between that and the largest code.
fn block_scale(values: &[f64; 64], rule: &str, block: &[f64]) -> u8 {
    let beyond = 2.0 * values[31] - values[30];
    scale_below(if rule == "even" { values[31].midpoint(beyond) } else { beyond }, block)
}

/// The least byte at which every magnitude of `block` is below `limit`.
pub(super) fn scale_below(limit: f64, block: &[f64]) -> u8 {
    let largest = block.iter().fold(0.0, |largest, w| w.abs().max(largest));
    (0..254).take_while(|&byte| largest >= limit * scale_value(byte)).count() as u8
}

fn block_quantize_oracle(args: &Args<'_>) -> Expected {
    use quantize::*;
    let ((_, k), weight, values) = (args.rows(WEIGHT), args.values(WEIGHT), code_values(args.dtype(CODES)));
    let (mut codes, mut scales, mut expected) = (Vec::new(), Vec::new(), Expected::default());
    for (row, weights) in weight.chunks(k.max(1)).enumerate() {
        for block in weights.chunks(BLOCK) {
            let byte = block_scale(&values, args.choice(SCALE_RULE), block);
            scales.push(exact(byte.into()));
            codes.extend(block.iter().map(|w| exact(nearest_code(&values, w / scale_value(byte)) as f64)));
        }
        if weights.iter().any(|w| !w.is_finite()) {
            expected.faults.push(Fault::new(FaultKind::NonFiniteWeight, row as u64, 0, 0));
            expected.unspecified_rows.insert(row);
        }
    }
    expected.near(CODES, codes).near(BLOCK_SCALES, scales)
}

fn quantize_oracle(args: &Args<'_>) -> Expected {
    use quantize::*;
    if args.has(BLOCK_SCALES) {
        return block_quantize_oracle(args);
    }
    let ((rows, k), weight, values) =
        (args.rows(WEIGHT), args.values(WEIGHT), code_values(args.dtype(CODES)));
    let row_of = |row: usize| &weight[row * k..][..k];
    let computed = |row| match row_of(row).iter().fold(0.0, |largest, w| w.abs().max(largest)) {
        0.0 => 1.0,
        largest => round(largest / values[31], F32).max(f32::MIN_POSITIVE.into()),
    };
    let scales = if args.has(SCALES) { (0..rows).map(computed).collect() } else { args.values(GIVEN_SCALES) };
    let [codes] = by_row(rows, |row| {
        [row_of(row)
            .iter()
            .map(|w| exact(nearest_code(&values, round(w / scales[row], F32)) as f64))
            .collect()]
    });
    let mut expected =
        Expected::default().near(CODES, codes).near(SCALES, scales.iter().copied().map(exact).collect());
    for (row, scale) in scales.iter().enumerate() {
        let bad_weight = row_of(row).iter().any(|w| !w.is_finite()).then_some(FaultKind::NonFiniteWeight);
        let bad_scale =
            (args.has(GIVEN_SCALES) && !(scale.is_finite() && *scale > 0.0)).then_some(FaultKind::Scale);
        for kind in bad_weight.into_iter().chain(bad_scale) {
            expected.faults.push(Fault::new(kind, row as u64, 0, 0));
            expected.unspecified_rows.insert(row);
        }
    }
    expected
}

fn pack_oracle(args: &Args<'_>) -> Expected {
    let (mut codes, (_, k)) = (args.array(pack::CODES).clone(), args.rows(pack::CODES));
    let bad = codes.bytes.iter().enumerate().filter(|(_, code)| **code > 63);
    let mut expected = Expected::default()
        .faults(bad.map(|(at, &code)| Fault::new(FaultKind::Code, (at / k) as u64, code.into(), 64)));
    codes.bytes.iter_mut().for_each(|code| *code &= 63);
    if let [scales] = args.list(pack::BLOCK_SCALES) {
        let nans = scales.bytes.iter().enumerate().filter(|(_, scale)| **scale == 255);
        let fault = |(at, _)| Fault::new(FaultKind::BlockScale, (at / scales.shape[1]) as u64, 0, 0);
        expected.faults.extend(nans.map(fault));
        codes =
            codes.beside(&Array::of(U8, &scales.shape, scales.values().iter().map(|scale| scale.min(254.0))));
    }
    expected.want(pack::PACKED, Want::Bits(codes))
}

fn unpack_oracle(args: &Args<'_>) -> Expected {
    let [codes, scales] = args.array(unpack::PACKED).split_at(args.rows(unpack::CODES).1);
    Expected::default().want(unpack::CODES, Want::Bits(codes)).want(unpack::BLOCK_SCALES, Want::Bits(scales))
}

const SIZES: &[(Tier, [usize; 2], Place)] = &[
    (Quick, [1, 1], Dense),
    (Quick, [37, 129], Shifted),
    (Quick, [16, 128], Dense),
    (Quick, [5, 70], Ragged),
    (Quick, [0, 64], Dense),
    (Quick, [3, 0], Dense),
    (Full, [100, 3424], Dense),
    (Full, [256, 512], Padded),
    (Full, [70000, 3], Dense),
    (Full, [3, 70001], Dense),
];

pub(super) fn codes(format: DType, shape: [usize; 2]) -> Spec {
    tensor(format, &shape).uniform(0.0, 64.0)
}

/// The block scales of a matrix.
fn block_scales(matrix: &Spec) -> Spec {
    pack::block_scales_layout(matrix.layout).expect("they are fewer than its elements").into()
}

const ANY_SCALE: Fill = Fill::Uniform(0.0, 255.0);

/// So many blocks of `[3, 4096]` codes take more than 2³² bytes once they are packed.
pub(super) const PAST_2_POW_32_PACKED: usize = 3 * PAST_2_POW_31;

/// `case`, whose tensors all have three rows, so many times as tall.
fn huge(case: Case, repeats: usize) -> Case {
    let slots = case.op.slots();
    case.tiled(slots, repeats).named("pitfall-32-bit-offset").tier(Huge)
}

fn quantize_cases() -> Vec<Case> {
    use quantize::*;
    let case = |weight: Spec, format, given: Option<&[f64]>| {
        let shape = weight.layout.shape();
        let (case, scales) = (Case::new(&OP).tensor(CODES, tensor(format, shape)), tensor(F32, &shape[..1]));
        match given {
            Some(given) => case.tensor(GIVEN_SCALES, scales.values(given)).tensor(WEIGHT, weight),
            None => case.tensor(SCALES, scales).tensor(WEIGHT, weight),
        }
    };
    let sized = for_floats(SIZES).map(|(turn, dtype, &(tier, shape, place))| {
        let given = (turn % 3 == 2).then_some([0.05, 0.3, 1.0].as_slice());
        let case = case(tensor(dtype, &shape).placed(place), pick(turn, DType::FP6), given);
        case.map(CODES, |codes| codes.offset(turn % 2)).tier(tier)
    });
    let grid: Vec<_> =
        (-40 * 32..=40 * 32).map(|step| f64::from(step) / 32.0).chain([-0.0, -1e-30]).collect();
    let ties = [E3m2, E2m3].map(|format| {
        case(tensor(F32, &[1, grid.len()]).values(&grid), format, Some(&[1.0])).named("ties-and-saturation")
    });
    let weight = |dtype| tensor(dtype, &[4, 70]);
    let special = [
        case(weight(F32).with(70..140, 0.0).with([75], -0.0), E3m2, None).named("zero-row"),
        case(weight(F32).normal(0.0, 1e-38), E3m2, None).named("least-scale"),
        case(weight(Bf16).normal(0.0, 1e38), E2m3, None).named("large-values"),
        case(weight(F16).normal(0.0, 1e-6), E2m3, None).named("subnormal-f16"),
        case(weight(F32).fill(Fill::Magnitudes(1e-38, 1e38)), E3m2, Some(&[1e-37, 3e38]))
            .named("extreme-scales"),
        case(weight(F32).with([139], f64::NAN), E3m2, None).named("non-finite"),
        case(weight(F16).with([140, 279], f64::NEG_INFINITY), E2m3, Some(&[1.0])).named("non-finite"),
        case(weight(F32), E3m2, None).map(CODES, |codes| codes.placed(Ragged)).may_refuse(),
        case(tensor(F32, &[8, 4]).transposed(), E3m2, None).may_refuse(),
        huge(case(tensor(Bf16, &[3, 4096]), E3m2, None), PAST_2_POW_31),
    ];
    let bad_scales = [0.0, -1.0, f64::INFINITY, f64::NAN]
        .map(|scale| case(weight(F32), E3m2, Some(&[1.0, 1.0, scale, 1.0])).named("bad-scale"));
    sized.chain(ties).chain(special).chain(bad_scales).chain(block_quantize_cases()).collect()
}

fn block_quantize_cases() -> Vec<Case> {
    use quantize::*;
    const RULES: &[&str] = &["even", "floor"];
    let case = |weight: Spec, format, rule| {
        Case::new(&OP)
            .tensor(CODES, tensor(format, weight.layout.shape()))
            .tensor(BLOCK_SCALES, block_scales(&weight))
            .tensor(WEIGHT, weight)
            .choice(SCALE_RULE, rule)
    };
    let sized = for_floats(SIZES).map(|(turn, dtype, &(tier, shape, place))| {
        let case = case(tensor(dtype, &shape).placed(place), pick(turn, DType::FP6), pick(turn / 2, RULES));
        case.map(BLOCK_SCALES, |scales| scales.offset(turn % 2)).tier(tier)
    });
    // Each block is 31 steps of a grid that holds every tie, and a last value that pins its scale.
    let ties = |top: f64| -> Vec<f64> {
        let grid: Vec<_> = (-1023..=1022).map(|step| f64::from(step) * top / 1024.0).collect();
        grid.chunks(BLOCK - 1).flat_map(|steps| [steps, &[top / 2.0]].concat()).collect()
    };
    // A block for each side of each point at which a rule moves up, in f32's least, middle and last binades.
    let edges = [-125, -124, -123, -122, 0, 127].into_iter().flat_map(|exponent| {
        let points = [1.0f32, 1.875, 1.9375].into_iter().flat_map(|point| [point.next_down(), point]);
        points.flat_map(move |point| {
            (1..=32).map(move |i| f64::from(point) * 2f64.powi(exponent) / f64::from(i))
        })
    });
    let edges: Vec<_> = edges.collect();
    let schemes = [(E3m2, 32.0), (E2m3, 8.0)]
        .into_iter()
        .flat_map(|format| RULES.iter().map(move |rule| (format, *rule)));
    let rounding = schemes.flat_map(|((format, top), rule)| {
        [
            case(tensor(F32, &[6, 352]).values(&ties(top)), format, rule).named("ties-and-saturation"),
            case(tensor(F32, &[6, 192]).values(&edges), format, rule).named("scale-boundaries"),
        ]
    });
    let weight = |dtype| tensor(dtype, &[4, 70]);
    let special = [
        case(weight(F32).with(102..140, 0.0).with([105], -0.0), E3m2, "even").named("zero-block"),
        case(weight(F32).normal(0.0, 1e-38), E3m2, "even").named("least-scale"),
        case(weight(Bf16).normal(0.0, 1e-38), E2m3, "floor").named("least-scale"),
        case(weight(Bf16).normal(0.0, 1e38), E2m3, "even").named("large-values"),
        case(weight(F16).normal(0.0, 1e-6), E2m3, "even").named("subnormal-f16"),
        case(weight(F32).fill(Fill::Magnitudes(1e-44, 1e38)), E3m2, "floor").named("extreme-scales"),
        case(weight(F32).with([139], f64::NAN), E3m2, "even").named("non-finite"),
        case(weight(F16).with([140, 279], f64::NEG_INFINITY), E2m3, "floor").named("non-finite"),
        case(weight(F32), E3m2, "even").map(BLOCK_SCALES, |scales| scales.placed(Ragged)).may_refuse(),
        huge(case(tensor(Bf16, &[3, 4096]), E2m3, "even"), PAST_2_POW_31),
    ];
    sized.chain(rounding).chain(special).collect()
}

/// Cases from the codes as the caller holds them.
fn packing_cases(case: impl Fn(Spec) -> Case) -> Vec<Case> {
    let sizes = DType::FP6.iter().flat_map(|&format| SIZES.iter().map(move |size| (format, size)));
    let sized = sizes.map(|(format, &(tier, shape, place))| {
        case(codes(format, shape).placed(place))
            .tier(tier)
            .when(matches!(place, Padded | Ragged), Case::may_refuse)
    });
    let block = |format, width| case(codes(format, [3, width]));
    let tiled =
        [huge(block(E3m2, 4096), PAST_2_POW_32_PACKED), huge(block(E2m3, 70), 13).named("tiled").tier(Full)];
    sized.chain(tiled).collect()
}

fn packed(codes: &Spec) -> Spec {
    tensor(codes.layout.dtype(), codes.layout.shape()).packed()
}

fn pack_cases() -> Vec<Case> {
    use pack::*;
    let case = |codes: Spec| Case::new(&OP).tensor(PACKED, packed(&codes)).tensor(CODES, codes);
    let mut cases = packing_cases(case);
    cases.push(case(codes(E3m2, [37, 129]).with([37 * 129 - 1], 64.0)).named("bad-code"));
    cases.push(case(codes(E2m3, [16, 128]).with([130], 255.0).with([900], 129.0)).named("bad-code"));

    let scaled = |codes: Spec| {
        let scales = block_scales(&codes).fill(ANY_SCALE).offset(codes.offset);
        case(codes).tensor(BLOCK_SCALES, scales).map(PACKED, |packed| packed.packed_with(Fill::Poison))
    };
    cases.extend(packing_cases(scaled));
    let usual = || scaled(codes(E3m2, [37, 129]));
    cases.extend([
        usual().map(BLOCK_SCALES, |scales| scales.with([37 * 5 - 1], 255.0)).named("bad-scale"),
        usual().map(BLOCK_SCALES, |scales| scales.with([6, 100], 255.0)).named("bad-scale"),
        usual().map(CODES, |codes| codes.with([200], 64.0)).named("bad-code"),
        usual().map(BLOCK_SCALES, |scales| scales.placed(Ragged)).may_refuse(),
    ]);
    cases
}

fn unpack_cases() -> Vec<Case> {
    use unpack::*;
    let case = |codes: Spec| {
        Case::new(&OP)
            .tensor(PACKED, packed(&codes).uniform(0.0, 64.0))
            .tensor(CODES, codes.fill(Fill::Poison))
    };
    let codes_alone = |codes: Spec| case(codes).map(PACKED, |packed| packed.packed_with(ANY_SCALE));
    let scaled = |codes: Spec| {
        let scales = block_scales(&codes).offset(codes.offset);
        codes_alone(codes).tensor(BLOCK_SCALES, scales)
    };
    [packing_cases(case), packing_cases(scaled), vec![codes_alone(codes(E2m3, [37, 129]))]].concat()
}
