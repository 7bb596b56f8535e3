//! [`Tvd`] and its slots.

use super::KlReduction;
use super::divergence::{Kept, upstream};
use crate::op;

/// The total variation distance between two distributions, and its gradient in the same pass.
///
/// Each element's loss is `|x − target| / 2`, and its gradient `sign(x − target) / 2`, times the reduction's factor,
/// `grad_scale` and `dloss`. Both are 0 in a row that is ignored, which a mean does not count. A mean of nothing is 0.
#[op("tvd", formula)]
pub struct Tvd {
    /// Probabilities, `[.., V]` of T.
    #[slot(rows)]
    x: Input,
    kl_div: slots![target, loss, dx, dloss],
    /// Marks rows to leave out with `ignore_index`: `[..]` of i32 or i64.
    #[slot(labels(x))]
    labels: Option<Input>,
    /// The label of rows to leave out; −100 by default.
    #[slot(default(-100), needs(labels))]
    ignore_index: i64,
    kl_div: slots![reduction, grad_scale],
}

fn formula(op: Terms<'_>) {
    let (kept, gap) = (Kept::new(op.x, op.labels, op.ignore_index), op.x - op.target);
    let (loss, factor) = op.reduction.apply(kept.only(gap.abs() * 0.5), kept.count);
    op.loss.set(loss);
    op.dx.set(kept.only(gap.sign() * upstream(factor * 0.5, op.grad_scale, op.dloss)));
}
