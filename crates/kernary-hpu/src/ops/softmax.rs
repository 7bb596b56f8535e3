//! Softmax and log-softmax.

use kernary_core::ops::{softmax, softmax_backward};

use super::OpGraph;
use crate::graph::{Float, fused};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        {
            use softmax::*;
            OpGraph::new("softmax/elementary", &OP, &[X, Y, LOG], forward).fused("softmax/fused")
        },
        {
            use softmax_backward::*;
            OpGraph::new("softmax_backward/elementary", &OP, &[Y, DY, DX, LOG], backward)
                .fused("softmax_backward/fused")
        },
    ]
}

/// The softmax of each row of a matrix.
pub(super) struct Distribution<'g> {
    pub probability: Float<'g>,
    pub log_probability: Float<'g>,
    pub log_sum_exp: Float<'g>,
}

impl<'g> Distribution<'g> {
    pub fn of(x: Float<'g>) -> Self {
        let top = x.max(&[1]);
        let share = (x - top).exp();
        let total = share.sum(&[1]);
        Self {
            probability: share / total,
            log_probability: x - top - total.log(),
            log_sum_exp: top + total.log(),
        }
    }
}

fn forward(s: &Step<'_>) {
    use softmax::*;
    let y = match (s.matrix(X), s.flag(LOG)) {
        (x, is_log) if s.is_fused => fused::softmax(x, is_log),
        (x, true) => Distribution::of(x).log_probability,
        (x, false) => Distribution::of(x).probability,
    };
    s.write(Y, y);
}

fn backward(s: &Step<'_>) {
    use softmax_backward::*;
    let (y, dy) = (s.matrix(Y), s.matrix(DY));
    let dx = match s.flag(LOG) {
        is_log if s.is_fused => fused::softmax_backward(y, dy, is_log),
        true => dy - y.exp() * dy.sum(&[1]),
        false => y * (dy - (dy * y).sum(&[1])),
    };
    s.write(DX, dx);
}
