//! SwiGLU through Synapse's SiLU.

use kernary_core::ops::{swiglu, swiglu_backward};

use super::OpGraph;
use crate::graph::fused;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        {
            use swiglu::*;
            OpGraph::new("swiglu/fused", &OP, &[GATE, UP, Y], |s| {
                s.write(Y, fused::silu(s.matrix(GATE)).rounded(s.region(Y).elem) * s.matrix(UP));
            })
        },
        {
            use swiglu_backward::*;
            OpGraph::new("swiglu_backward/fused", &OP, &[GATE, UP, DY, DGATE, DUP], |s| {
                s.write(DGATE, fused::silu_backward(s.matrix(GATE), s.matrix(DY) * s.matrix(UP)));
                s.write(DUP, s.matrix(DY) * fused::silu(s.matrix(GATE)));
            })
        },
    ]
}
