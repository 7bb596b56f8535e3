//! The norms, with and without a residual, forward and backward.

use kernary_core::DType;
use kernary_core::ops::families::Norm;

use super::{Dice, Draft};
use crate::spec::Spec;

pub(super) fn over_rows(case: &mut Draft<'_>, dice: &Dice) {
    let shape = dice.row_shape();
    norm(case, dice, shape[shape.len() - 1], |dtype| dice.rows(dtype, &shape));
}

pub(super) fn over_groups(case: &mut Draft<'_>, dice: &Dice) {
    let groups = dice.size(32).max(1);
    let pixels = dice.width(dice.elements / groups);
    let channels = groups * dice.size((dice.elements / groups / pixels.max(1)).clamp(3, 256));
    let shape = [vec![dice.count(channels * pixels), channels], dice.folded(pixels)].concat();
    case.integer(Norm::of(case.op()).groups, groups as i64);
    norm(case, dice, channels, |dtype| dice.dense(dtype, &shape));
}

fn norm(case: &mut Draft<'_>, dice: &Dice, parameters: usize, data: impl Fn(DType) -> Spec) {
    let slots = Norm::of(case.op());
    // Small values make `eps` count.
    let (dtype, deviation) = (dice.float(), dice.pick(&[1.0, 0.003, 20.0]));
    let mean = deviation * dice.pick(&[0.0, 0.5, -3.0]);
    let is_forward = slots.y.exists();
    let inputs: &[_] = if is_forward { &[slots.x, slots.residual] } else { &[slots.x, slots.sum] };
    case.each(inputs, || data(dtype).normal(mean, deviation));
    let others: &[_] =
        if is_forward { &[slots.sum, slots.y] } else { &[slots.dy, slots.dsum, slots.dresidual, slots.dx] };
    others.iter().for_each(|&slot| case.maybe(slot, data(dtype)));

    let parameter = || dice.dense(dice.or_f32(dtype), &[parameters]);
    [slots.bias, slots.dbias].iter().for_each(|&slot| case.maybe(slot, parameter()));
    if !dice.one_in(4) {
        case.tensor(slots.weight, parameter());
        case.maybe(slots.dweight, parameter());
        case.scalar(slots.offset, &[1.0, -0.3]);
    }
    if is_forward || case.has(&[slots.dx]) {
        case.scalar(slots.branch_scale, &[0.2237, -1.4113, 0.0, 2.0]);
    }
    case.scalar(slots.eps, &[1e-8, 1e-3, 0.1]);
    case.choice(slots.casting);
}
