//! Any op over rows, by its declaration.

use kernary_core::DType;

use super::{Dice, Draft};
use crate::declared::{self, Choices};
use crate::spec::Spec;

struct Drawn<'a>(&'a Dice, &'a [usize]);

impl Choices for Drawn<'_> {
    fn below(&self, count: usize) -> usize {
        self.0.within(0..count)
    }

    fn matrix(&self, dtype: DType) -> Spec {
        self.0.rows(dtype, self.1)
    }

    fn vector(&self, dtype: DType, shape: &[usize]) -> Spec {
        self.0.dense(dtype, shape)
    }
}

pub(super) fn over_rows(draft: &mut Draft<'_>, dice: &Dice) {
    let (dtype, shape) = (dice.float(), dice.row_shape());
    draft.case = declared::case(draft.case.op, dtype, &shape, &Drawn(dice, &shape));
}
