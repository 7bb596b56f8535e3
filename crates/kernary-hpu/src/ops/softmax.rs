//! Softmax and log-softmax through Synapse's.

use kernary_core::ops::{softmax, softmax_backward};

use super::OpGraph;
use crate::graph::fused;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        {
            use softmax::*;
            OpGraph::new("softmax/fused", &OP, &[X, Y, LOG], |s| {
                s.write(Y, fused::softmax(s.matrix(X), s.flag(LOG)))
            })
        },
        {
            use softmax_backward::*;
            OpGraph::new("softmax_backward/fused", &OP, &[Y, DY, DX, LOG], |s| {
                s.write(DX, fused::softmax_backward(s.matrix(Y), s.matrix(DY), s.flag(LOG)));
            })
        },
    ]
}
