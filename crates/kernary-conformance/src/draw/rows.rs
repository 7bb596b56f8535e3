//! Activations, rotations and the dense product.

use kernary_core::ops::families::Gated;
use kernary_core::ops::{softmax, softmax_backward};

use super::{Dice, Draft};
use crate::spec::{Fill, Spec};

pub(super) fn gated(case: &mut Draft<'_>, dice: &Dice) {
    let slots = Gated::of(case.op());
    let (dtype, shape) = (dice.float(), dice.row_shape());
    case.tensor(slots.gate, dice.rows(dtype, &shape).normal(0.0, dice.pick(&[0.3, 3.0, 30.0])));
    case.each(&[slots.up, slots.y, slots.dy, slots.dgate, slots.dup], || dice.rows(dtype, &shape));
    case.choice(slots.approximate);
}

/// Gives the last element of each row a value so large that a dropped tail shows in a sum.
pub(super) fn with_row_ends(spec: Spec, value: f64) -> Spec {
    let (len, width) = (spec.layout.len(), spec.layout.shape().last().map_or(1, |&width| width.max(1)));
    spec.with((width - 1..len).step_by(width), value)
}

/// Rows that sum to about 1, or the logarithms of such.
pub(super) fn distribution(spec: Spec, is_log: bool) -> Spec {
    let even = 1.0 / spec.layout.shape().last().map_or(1, |&width| width.max(1)) as f64;
    match is_log {
        true => with_row_ends(spec.normal(even.ln() - 1.0, 1.0), -0.7),
        false => with_row_ends(spec.uniform(0.0, even), 0.5),
    }
}

pub(super) fn softmax(case: &mut Draft<'_>, dice: &Dice) {
    let (dtype, shape) = (dice.float(), dice.row_shape());
    let data = || dice.rows(dtype, &shape);
    if *case.op() == softmax_backward::OP {
        use softmax_backward::{DX, DY, LOG, Y};
        let is_log = case.flag(LOG);
        case.tensor(Y, distribution(data(), is_log));
        return case.each(&[DY, DX], data);
    }
    case.flag(softmax::LOG);
    let (level, len) = (dice.pick(&[0.0, -20.0, 5.0]), shape.iter().product::<usize>());
    let masked = if dice.one_in(4) { dice.size(len).min(len) } else { 0 };
    case.tensor(
        softmax::X,
        with_row_ends(data().normal(level, 3.0), level + 7.0).with(0..masked, f64::NEG_INFINITY),
    );
    case.tensor(softmax::Y, data());
}

pub(super) fn rope(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::rope::*;
    let (dtype, batch, dim) = (dice.float(), dice.size(4), dice.width((dice.elements / 16).min(1024)));
    let most_heads = (dice.elements / (4 * dim).max(1)).min(64);
    let seq = dice.count(batch * dim * most_heads / 2);
    let operands = [[Q, Q_OUT, Q_IN_PLACE], [K, K_OUT, K_IN_PLACE]];
    for &[input, output, in_place] in &operands[..dice.pick(&[1, 2, 2])] {
        let shape = [batch, dice.size(most_heads), seq, dim];
        let heads = || {
            let dense = dice.dense(dtype, &shape);
            if dice.one_in(2) { dice.permuted(dense, 1) } else { dense }
        };
        let slots = if dice.one_in(3) { &[in_place][..] } else { &[input, output] };
        case.each(slots, heads);
    }
    let pairs = if dice.one_in(3) { dice.width(dim / 2).min(dim / 2) } else { dim / 2 };
    let entries = if case.flag(LANE_TABLES) { 2 * pairs } else { pairs };
    let (dtype, shape) = (dice.or_f32(dtype), [dice.pick(&[1, batch]), seq, entries]);
    case.each(&[COS, SIN], || dice.rows(dtype, &shape).uniform(-1.0, 1.0));
    case.flag(INTERLEAVED);
    case.flag(BACKWARD);
}

/// The three sizes of a product. No matrix is much larger than a draw's tensors may be, and the oracle is quick.
pub(super) fn product_size(dice: &Dice) -> [usize; 3] {
    let first = dice.width(dice.elements / 8);
    let second = dice.width((dice.elements / first.max(1)).min(1024));
    let third = dice.size((dice.elements / first.max(second).max(1)).min(300));
    dice.pick(&[
        [third, second, first],
        [third, first, second],
        [first, second, third],
        [second, third, first],
    ])
}

pub(super) fn gemm(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::gemm::*;
    let (dtype, [m, n, k]) = (dice.float(), product_size(dice));
    let matrix = |dtype, rows, columns| match dice.one_in(2) {
        true => dice.rows(dtype, &[rows, columns]),
        false => dice.rows(dtype, &[columns, rows]).transposed(),
    };
    case.tensor(A, matrix(dtype, m, k));
    case.tensor(B, matrix(dtype, k, n));
    let before = if case.scalar(BETA, &[1.0, 0.7, -2.0]) { Fill::Normal(0.0, 5.0) } else { Fill::Poison };
    case.tensor(C, matrix(dice.or_f32(dtype), m, n).fill(before));
    if !case.scalar(ALPHA, &[-0.3, 2.0, 0.0]) {
        case.maybe_single(DEVICE_ALPHA, &[-0.3, 0.01]);
    }
    if dice.one_in(3) {
        case.integer(SCRATCH_LIMIT, dice.pick(&[LEAST_SCRATCH_LIMIT, 1 << 20]));
    }
}
