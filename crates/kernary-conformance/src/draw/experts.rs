//! A mixture of experts, and its steps.

use kernary_core::DType::{self, F32, I32};
use kernary_core::ops::families::{Experts, Gating, Grouped};
use kernary_core::ops::{GateLayout, expert_routing, fp6_grouped_gemm, gather_sum, grouped_outer};

use super::losses::with_a_bad_one;
use super::rows::product_size;
use super::{Dice, Draft};
use crate::ops::fp6_grouped_gemm::with_weight;
use crate::ops::grouped::{by_columns, listed};
use crate::ops::{self, experts};

pub(super) fn layer(case: &mut Draft<'_>, dice: &Dice) {
    let (slots, gating, gate) = (Experts::of(case.op()), Gating::of(case.op()), dice.pick(GateLayout::NAMES));
    let ([tokens, width, inner], each, count) = (product_size(dice), dice.size(4), dice.size(8));
    let is_fp6 = slots.down_scales.exists();
    // Packed weights with no elements to an expert do not tell how many there are.
    let count = if is_fp6 && width + inner == 0 { 0 } else { count };
    let size = [tokens.min(300), each, count, width.min(520), inner.min(260)];
    case.vary(experts::full_case(case.op(), dice.float(), gate, size));
    let drawn = case.case.clone().map(slots.top_k_index, |index| with_a_bad_one(dice, index, count + 1));
    case.case = drawn.when(dice.one_in(4), experts::transposed_case);
    if is_fp6 {
        case.case = experts::in_fp6(case.case.clone(), || fp6_variant(dice));
        for scales in [slots.gate_up_scales, slots.down_scales] {
            case.case = case.case.clone().map(scales, |spec| spec.offset(dice.within(0..2)));
        }
    }
    case.choice(gating.activation);
    case.scalar(gating.alpha, &[1.702, 0.5]);
    if case.scalar(gating.limit, &[0.5, 1.5]) {
        case.flag(gating.clamp_activation);
    }
    if gate != "none" {
        case.scalar(gating.up_offset, &[1.0, -0.3]);
    }
}

/// A format, and whether its scales are for blocks.
fn fp6_variant(dice: &Dice) -> (DType, bool) {
    (dice.pick(DType::FP6), dice.one_in(2))
}

pub(super) fn routing(case: &mut Draft<'_>, dice: &Dice) {
    let (each, count) = (dice.size(16), dice.size(1100));
    let drawn = ops::expert_routing::case(dice.pick(DType::INDICES), [dice.count(each), each], count);
    case.vary(drawn.map(expert_routing::TOP_K_INDEX, |index| with_a_bad_one(dice, index, count + 1)));
}

pub(super) fn product(case: &mut Draft<'_>, dice: &Dice) {
    let (slots, dtype, [rows, inner, n], groups) =
        (Grouped::of(case.op()), dice.float(), product_size(dice), dice.size(6));
    let mut ends = Vec::from_iter((0..groups).map(|_| dice.within(0..rows + rows / 8 + 2) as f64));
    if !dice.one_in(8) {
        ends.sort_by(f64::total_cmp);
    }
    case.tensor(slots.ends, dice.dense(I32, &[groups]).values(&ends));
    let mut factor = |matrix, list, width| {
        let height = dice.one_in(2).then(|| dice.count(width));
        case.tensor(matrix, dice.rows(dtype, &[height.unwrap_or(rows), width]));
        height
            .into_iter()
            .for_each(|height| case.tensor(list, listed(&[rows], height).offset(dice.within(0..2))));
    };
    factor(slots.a, slots.a_rows, inner);
    let stack = |dtype| {
        let dense = dice.rows(dtype, &[groups, inner, n]);
        if dice.one_in(3) { by_columns(dense) } else { dense }
    };
    if slots.c == grouped_outer::C {
        factor(slots.b, slots.b_rows, n);
        case.tensor(slots.c, stack(dice.or_f32(dtype)));
    } else if slots.c == fp6_grouped_gemm::C {
        use fp6_grouped_gemm::{SCALES, WEIGHT};
        // Most kernels take only whole tiles.
        let n = n.next_multiple_of(dice.pick(&[1, 16, 16, 16]));
        case.case = with_weight(case.case.clone(), [WEIGHT, SCALES], fp6_variant(dice), [groups * n, inner])
            .map(SCALES, |scales| scales.offset(dice.within(0..2)));
        case.tensor(slots.c, dice.rows(dtype, &[rows, n]));
        case.maybe(slots.bias, dice.dense(dtype, &[groups, n]));
    } else {
        case.tensor(slots.b, stack(dtype));
        case.tensor(slots.c, dice.rows(dice.or_f32(dtype), &[rows, n]));
        case.maybe(slots.bias, dice.rows(dtype, &[groups, n]));
    }
}

pub(super) fn sum(case: &mut Draft<'_>, dice: &Dice) {
    use gather_sum::*;
    let (dtype, width, terms) = (dice.float(), dice.width(dice.elements / 8), dice.size(12));
    let (height, sums) = (dice.count(width), dice.count(width * terms));
    case.tensor(TABLE, dice.rows(dtype, &[height, width]));
    case.tensor(ROWS, listed(&[sums, terms], height).offset(dice.within(0..2)));
    case.tensor(Y, dice.rows(dtype, &[sums, width]));
    case.maybe(WEIGHTS, dice.dense(F32, &[sums, terms]));
}
