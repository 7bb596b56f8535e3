//! The ops that move data.

use kernary_core::DType::{self, I32, I64, U8};
use kernary_core::ops::{embedding, embedding_backward};

use super::losses::with_a_bad_one;
use super::{Dice, Draft};
use crate::spec::{Fill, Spec};

pub(super) fn embedding(case: &mut Draft<'_>, dice: &Dice) {
    let (dtype, shape) = (dice.float(), dice.row_shape());
    let (&width, positions) = shape.split_last().expect("rows have a width");
    let entries = dice.count(width);
    let indices = dice.dense(dice.pick(DType::INDICES), positions).uniform(0.0, entries as f64);
    let indices = with_a_bad_one(dice, indices, entries);
    if *case.op() == embedding::OP {
        use embedding::*;
        case.tensor(INDICES, indices);
        case.tensor(TABLE, dice.rows(dtype, &[entries, width]));
        case.tensor(Y, dice.rows(dtype, &shape));
    } else {
        use embedding_backward::*;
        case.tensor(INDICES, indices);
        case.tensor(DY, dice.rows(dtype, &shape));
        let before = if case.flag(ACCUMULATE) { Fill::Normal(0.0, 1.0) } else { Fill::Poison };
        case.tensor(DTABLE, dice.rows(dice.or_f32(dtype), &[entries, width]).fill(before));
    }
}

pub(super) fn kept_rows(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::kept_rows::*;
    let shape = dice.folded(dice.size(dice.elements));
    let rows: usize = shape.iter().product();
    let places = dice.pick(&[rows, rows + 3, rows * 3 / 4, dice.size(rows)]);
    case.tensor(LABELS, dice.dense(dice.pick(DType::INDICES), &shape).uniform(-2.0, dice.pick(&[1.0, 9.0])));
    case.tensor(ROWS, dice.dense(I32, &[places]));
    case.tensor(KEPT_LABELS, dice.dense(I64, &[places]));
    case.tensor(PLACES, dice.dense(I32, &shape));
    case.integer(IGNORE_INDEX, dice.pick(&[0, 0, -1, -100, 1 << 32]));
}

/// Of any rank.
fn shape(dice: &Dice) -> Vec<usize> {
    match dice.one_in(3) {
        true => (0..dice.within(0..7)).map(|_| dice.within(1..6)).collect(),
        false => dice.row_shape(),
    }
}

fn anywhere(dice: &Dice, dtype: DType, shape: &[usize]) -> Spec {
    let spec = dice.rows(dtype, shape);
    if dice.one_in(3) { dice.permuted(spec, 0) } else { spec }
}

pub(super) fn copy(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::copy::*;
    let other = dice.pick(&[DType::INDICES, DType::FP6, &[U8]].concat());
    let ([from, to], shape) =
        (if dice.one_in(4) { [other; 2] } else { [dice.float(), dice.float()] }, shape(dice));
    case.tensor(SRC, anywhere(dice, from, &shape).fill(Fill::Bits));
    case.tensor(DST, anywhere(dice, to, &shape));
}

pub(super) fn fill(case: &mut Draft<'_>, dice: &Dice) {
    use kernary_core::ops::fill::*;
    case.tensor(DST, anywhere(dice, dice.float(), &shape(dice)));
    case.scalar(VALUE, &[0.1, -3.0, 1e5]);
}
