//! SwiGLU and GeGLU.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use kernary_core::ops::{Approximate, geglu, geglu_backward, swiglu, swiglu_backward};

use super::OpGraph;
use crate::graph::{Float, fused};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 4] {
    [
        {
            use swiglu::*;
            OpGraph::new("swiglu/elementary", &OP, &[GATE, UP, Y], |s| forward(s, silu)).fused("swiglu/fused")
        },
        {
            use swiglu_backward::*;
            OpGraph::new("swiglu_backward/elementary", &OP, &[GATE, UP, DY, DGATE, DUP], |s| {
                backward(s, silu)
            })
            .fused("swiglu_backward/fused")
        },
        {
            use geglu::*;
            OpGraph::new("geglu/elementary", &OP, &[GATE, UP, Y, APPROXIMATE], |s| forward(s, gelu))
                .fused("geglu/fused")
        },
        {
            use geglu_backward::*;
            let slots = &[GATE, UP, DY, DGATE, DUP, APPROXIMATE];
            OpGraph::new("geglu_backward/elementary", &OP, slots, |s| backward(s, gelu))
                .fused("geglu_backward/fused")
        },
    ]
}

/// Gives its value at `a`, and its slope there times `upstream`.
type Activation = for<'g> fn(s: &Step<'_>, a: Float<'g>, upstream: Float<'g>) -> [Float<'g>; 2];

fn forward(s: &Step<'_>, activation: Activation) {
    let [gate, up, y] = s.slots(["gate", "up", "y"]);
    let [value, _] = activation(s, s.matrix(gate), s.matrix(up));
    s.write(y, value.rounded(s.region(y).elem) * s.matrix(up));
}

fn backward(s: &Step<'_>, activation: Activation) {
    let [gate, up, dy, dgate, dup] = s.slots(["gate", "up", "dy", "dgate", "dup"]);
    let [value, gradient] = activation(s, s.matrix(gate), s.matrix(dy) * s.matrix(up));
    s.write(dgate, gradient);
    s.write(dup, s.matrix(dy) * value);
}

fn silu<'g>(s: &Step<'_>, a: Float<'g>, upstream: Float<'g>) -> [Float<'g>; 2] {
    if s.is_fused {
        return [fused::silu(a), fused::silu_backward(a, upstream)];
    }
    let sigma = a.sigmoid();
    [a * sigma, sigma * (a * (1.0 - sigma) + 1.0) * upstream]
}

/// `a · Φ(a)`, for `Φ = (1 + odd) / 2` with the derivative `density`.
fn gelu<'g>(s: &Step<'_>, a: Float<'g>, upstream: Float<'g>) -> [Float<'g>; 2] {
    const CUBIC: f32 = 0.044715;
    /// Beyond it `tanh` is ±1, and a cube might overflow.
    const SATURATED: f32 = 16.0;
    let is_tanh = Approximate::of(s.p, s.slots(["approximate"])[0]) == Approximate::Tanh;
    if s.is_fused {
        return [fused::gelu(a, is_tanh), fused::gelu_backward(a, upstream, is_tanh)];
    }
    let (odd, density) = if is_tanh {
        let (a, root) = (a.at_least(-SATURATED).at_most(SATURATED), FRAC_2_PI.sqrt());
        let tanh = (a * root * (a.square() * CUBIC + 1.0)).tanh();
        (tanh, (1.0 - tanh.square()) * (a.square() * (3.0 * CUBIC) + 1.0) * (root / 2.0))
    } else {
        ((a * FRAC_1_SQRT_2).erf(), (a.square() * -0.5).exp() * TAU.sqrt().recip())
    };
    let phi = (odd + 1.0) * 0.5;
    [a * phi, (phi + a * density) * upstream]
}
