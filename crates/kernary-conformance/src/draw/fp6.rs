//! The ops on FP6 weights.

use kernary_core::DType::{self, F32, U8};
use kernary_core::ops::fp6_pack::{self, BLOCK};
use kernary_core::ops::fp6_unpack;

use super::rows::product_size;
use super::{Dice, Draft};
use crate::spec::{Fill, Spec, tensor};

fn weight_size(dice: &Dice) -> [usize; 2] {
    let k = dice.width(dice.elements / 4);
    [dice.count(k), k]
}

fn block_scales(dice: &Dice, [n, k]: [usize; 2]) -> Spec {
    dice.dense(U8, &[n, k.div_ceil(BLOCK)])
}

/// Now and then, puts `value` somewhere in `spec`.
fn with_a_flaw(dice: &Dice, spec: Spec, value: f64) -> Spec {
    let len = spec.layout.len();
    spec.with((len > 0 && dice.one_in(12)).then(|| dice.within(0..len)), value)
}

pub(super) fn quantize(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::fp6_quantize::*;
    let size @ [n, _] = weight_size(dice);
    let weight = dice.rows(dice.float(), &size).normal(0.0, dice.pick(&[1.0, 0.02, 300.0]));
    case.tensor(WEIGHT, with_a_flaw(dice, weight, dice.pick(&[f64::NAN, f64::NEG_INFINITY])));
    case.tensor(CODES, dice.dense(dice.pick(DType::FP6), &size));
    match dice.within(0..4) {
        0 => case.tensor(SCALES, dice.dense(F32, &[n])),
        1 => case.tensor(GIVEN_SCALES, with_a_flaw(dice, dice.dense(F32, &[n]).uniform(0.01, 2.0), 0.0)),
        _ => {
            case.tensor(BLOCK_SCALES, block_scales(dice, size));
            case.choice(SCALE_RULE);
        }
    }
}

/// Either direction.
pub(super) fn packing(case: &mut Draft<'_>, dice: &Dice) {
    let (format, size, is_scaled) = (dice.pick(DType::FP6), weight_size(dice), dice.one_in(2));
    let (codes, scales, packed) =
        (dice.dense(format, &size), block_scales(dice, size), tensor(format, &size));
    let packed = |scales| if is_scaled { packed.packed_with(scales) } else { packed.packed() };
    if *case.op() == fp6_pack::OP {
        use fp6_pack::*;
        case.tensor(CODES, with_a_flaw(dice, codes.uniform(0.0, 64.0), dice.pick(&[64.0, 255.0])));
        case.tensor(PACKED, packed(Fill::Poison));
        if is_scaled {
            case.tensor(BLOCK_SCALES, with_a_flaw(dice, scales.uniform(0.0, 255.0), 255.0));
        }
    } else {
        use fp6_unpack::*;
        case.tensor(PACKED, packed(Fill::Uniform(0.0, 255.0)).uniform(0.0, 64.0));
        case.tensor(CODES, codes);
        if is_scaled {
            case.maybe(BLOCK_SCALES, scales);
        }
    }
}

pub(super) fn dequantize(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::fp6_dequantize::*;
    let size = weight_size(dice);
    let codes = tensor(dice.pick(DType::FP6), &size).uniform(0.0, 64.0);
    case.tensor(WEIGHT, dice.rows(dice.float(), &size));
    case.maybe(SCALES, dice.dense(F32, &size[..1]).uniform(0.001, 0.02));
    let has_scales = case.has(&[SCALES]);
    case.tensor(
        PACKED,
        if has_scales { codes.packed() } else { codes.packed_with(Fill::Uniform(117.0, 135.0)) },
    );
}

pub(super) fn gemm(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::fp6_gemm::*;
    let (dtype, [m, n, k]) = (dice.float(), product_size(dice));
    let (tokens, codes) = (dice.folded(m), tensor(dice.pick(DType::FP6), &[n, k]).uniform(0.0, 64.0));
    case.tensor(X, dice.rows(dtype, &[&tokens[..], &[k]].concat()));
    case.tensor(Y, dice.rows(dtype, &[&tokens[..], &[n]].concat()));
    case.maybe(BIAS, dice.dense(dice.or_f32(dtype), &[n]));
    case.maybe(SCALES, dice.dense(F32, &[n]).uniform(0.001, 0.02));
    case.flag(ROUND_ACTIVATIONS);
    let least_scale = dice.pick(&[117.0, 117.0, 90.0]);
    let has_scales = case.has(&[SCALES]);
    case.tensor(
        WEIGHT,
        if has_scales { codes.packed() } else { codes.packed_with(Fill::Uniform(least_scale, 122.0)) },
    );
    if dice.one_in(4) && case.choice(ACTIVATION_FORMAT) != Some("none") {
        case.choice(ACTIVATION_SCALE_RULE);
    }
}
