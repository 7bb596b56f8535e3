//! The casts to FP8, and the product that takes their codes.

use kernary_core::DType;
use kernary_core::ops::{fp8_quantize, gated_activation_fp8};

use super::rows::product_size;
use super::{Dice, Draft};
use crate::ops::fp8::{activation_slot, gate_case, quantize_case};

fn matrix_shape(dice: &Dice) -> [usize; 2] {
    let width = dice.width(dice.elements / 16);
    [dice.count(width), width]
}

pub(super) fn quantize(draft: &mut Draft<'_>, dice: &Dice) {
    let shapes = Vec::from_iter((0..dice.pick(&[1, 1, 2, 3, 5])).map(|_| matrix_shape(dice)));
    let (dtypes, outputs) = ([dice.float(), dice.pick(DType::FP8)], dice.within(1..4));
    let deviation = dice.pick(&[1.0, 1e-4, 300.0]);
    let case = quantize_case(dtypes, &shapes, outputs, |dtype, shape| dice.rows(dtype, shape));
    draft.case = case.map(fp8_quantize::X, |x| x.normal(0.0, deviation));
    draft.tensor(fp8_quantize::SCALE, dice.dense(DType::F32, &[]));
}

pub(super) fn gate(draft: &mut Draft<'_>, dice: &Dice) {
    let (is_backward, dtypes) =
        (*draft.op() != gated_activation_fp8::OP, [dice.float(), dice.pick(DType::FP8)]);
    draft.case = gate_case(is_backward, dtypes, matrix_shape(dice), dice.within(0..8), |dtype, shape| {
        dice.rows(dtype, shape)
    });
    draft.choice(activation_slot(is_backward));
}

pub(super) fn linear(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::linear::*;
    let ([m, n, k], float, is_fp8) = (product_size(dice), dice.float(), dice.one_in(2));
    let factor = |rows| {
        let dtype = if is_fp8 { dice.pick(DType::FP8) } else { float };
        if dice.one_in(4) { dice.rows(dtype, &[k, rows]).transposed() } else { dice.rows(dtype, &[rows, k]) }
    };
    let result = dice.or_f32(float);
    case.tensor(X, factor(m));
    case.tensor(WEIGHT, factor(n));
    case.tensor(Y, dice.rows(result, &[m, n]));
    case.maybe(BIAS, dice.dense(dice.pick(&[result, result, dice.float()]), &[n]));
    case.maybe(ADDEND, dice.rows(result, &[m, n]));
    case.scalar(ALPHA, &[-0.3, 2.0]);
    if is_fp8 {
        case.maybe_single(X_SCALE, &[0.25, 3.0]);
        case.maybe_single(WEIGHT_SCALE, &[0.5, 1e-3]);
        case.flag(FAST_ACCUMULATION);
    }
}
