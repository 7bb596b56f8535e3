//! RMSNorm and LayerNorm through Synapse's, alone and after a residual connection.

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot, SlotKind};
use kernary_core::ops::families::Norm;
use kernary_core::ops::{self, Casting};

use super::OpGraph;
use crate::graph::{Elem, Float, fused};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 8] {
    [
        {
            use ops::rms_norm::*;
            let slots = &[X, Y, WEIGHT, EPS, OFFSET, CASTING];
            OpGraph::new("rms_norm/fused", &OP, slots, |s| s.write(Y, rms_norm(s, s.matrix(X))))
                .only_if(has_default_eps)
        },
        {
            use ops::layer_norm::*;
            let slots = &[X, Y, WEIGHT, BIAS, EPS];
            OpGraph::new("layer_norm/fused", &OP, slots, |s| s.write(Y, layer_norm(s, s.matrix(X))))
                .only_if(has_default_eps)
        },
        {
            use ops::add_rms_norm::*;
            let slots = &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING];
            OpGraph::new("add_rms_norm/fused", &OP, slots, |s| s.write(Y, rms_norm(s, add(s))))
                .only_if(has_default_eps)
        },
        {
            use ops::add_layer_norm::*;
            let slots = &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, BIAS, EPS];
            OpGraph::new("add_layer_norm/fused", &OP, slots, |s| s.write(Y, layer_norm(s, add(s))))
                .only_if(has_default_eps)
        },
        {
            use ops::rms_norm_backward::*;
            let slots = &[X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING];
            OpGraph::new("rms_norm_backward/fused", &OP, slots, |s| s.write(DX, rms_gradient(s, X)))
        },
        {
            use ops::layer_norm_backward::*;
            let slots = &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS];
            OpGraph::new("layer_norm_backward/fused", &OP, slots, |s| s.write(DX, layer_gradient(s, X)))
        },
        {
            use ops::add_rms_norm_backward::*;
            let slots = &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING];
            OpGraph::new("add_rms_norm_backward/fused", &OP, slots, |s| add_backward(s, rms_gradient(s, SUM)))
        },
        {
            use ops::add_layer_norm_backward::*;
            let slots = &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS];
            let describe = |s: &Step<'_>| add_backward(s, layer_gradient(s, SUM));
            OpGraph::new("add_layer_norm_backward/fused", &OP, slots, describe)
        },
    ]
}

fn has_default_eps(p: &Problem) -> Result<(), Refusal> {
    let eps = Norm::of(p.op()).eps;
    if p.has(eps) {
        return Err(Refusal::new(format!("needs the default {eps}, since Synapse compiles its value in")));
    }
    Ok(())
}

fn default_of(slot: Slot) -> f32 {
    let SlotKind::Scalar(default, _) = slot.kind() else { panic!("{slot} is not a scalar") };
    default as f32
}

/// Writes the new residual stream, and returns it as it is stored.
fn add<'g>(s: &'g Step<'_>) -> Float<'g> {
    let &Norm { x, residual, sum, branch_scale: scale, .. } = Norm::of(s.p.op());
    let total = s.matrix(residual) + s.scaled(s.matrix(x), scale);
    s.write(sum, total);
    total.rounded(s.region(sum).elem)
}

fn add_backward<'g>(s: &'g Step<'_>, through_norm: Float<'g>) {
    let &Norm { dsum, dresidual, dx, branch_scale: scale, .. } = Norm::of(s.p.op());
    let total = if s.p.has(dsum) { through_norm + s.matrix(dsum) } else { through_norm };
    s.write(dresidual, total);
    s.write(dx, s.scaled(total, scale));
}

/// A vector with a value for each column of `x`.
fn columns<'g>(x: Float<'g>, value: f32) -> Float<'g> {
    x.graph().filled(value, &x.shape()[1..])
}

/// What RMSNorm multiplies each column of `x` by, and the type that `x̂` is rounded to first.
fn rms_options<'g>(s: &'g Step<'_>, x: Float<'g>, data: Slot) -> (Float<'g>, Elem) {
    let &Norm { weight, offset, casting, .. } = Norm::of(s.p.op());
    let weight = s.vector(weight).unwrap_or_else(|| columns(x, 1.0));
    let gain = if s.p.has(offset) { weight + s.scalar(offset) } else { weight };
    (gain, if Casting::of(s.p, casting) == Casting::Llama { s.region(data).elem } else { Elem::F32 })
}

fn inverse_rms<'g>(x: Float<'g>, axes: &[usize], eps: Float<'g>) -> Float<'g> {
    (x.square().mean(axes) + eps).rsqrt()
}

fn rms_norm<'g>(s: &'g Step<'_>, x: Float<'g>) -> Float<'g> {
    let &Norm { y, eps, .. } = Norm::of(s.p.op());
    match rms_options(s, x, y) {
        (gain, Elem::F32) => fused::rms_norm(x, gain, default_of(eps)),
        (gain, cast) => fused::rms_norm(x, columns(x, 1.0), default_of(eps)).rounded(cast) * gain,
    }
}

/// Writes the gradient of the weight, and returns that of `data`.
fn rms_gradient<'g>(s: &'g Step<'_>, data: Slot) -> Float<'g> {
    let &Norm { dy, dweight, eps, .. } = Norm::of(s.p.op());
    let (x, dy) = (s.matrix(data), s.matrix(dy));
    let ((gain, cast), rho) = (rms_options(s, x, data), inverse_rms(x, &[1], s.epsilon(eps)));
    let [dx, dgain] = fused::rms_norm_backward(x, dy, gain, rho);
    s.write(dweight, if cast == Elem::F32 { dgain } else { (dy * (x * rho).rounded(cast)).sum(&[0]) });
    dx
}

/// A tensor brought to mean 0 and variance 1 along some axes.
pub(super) struct Standardized<'g> {
    axes: &'static [usize],
    mean: Float<'g>,
    rho: Float<'g>,
    pub unit: Float<'g>,
}

impl<'g> Standardized<'g> {
    pub fn new(x: Float<'g>, axes: &'static [usize], eps: Float<'g>) -> Self {
        let mean = x.mean(axes);
        let rho = inverse_rms(x - mean, axes, eps);
        Self { axes, mean, rho, unit: (x - mean) * rho }
    }

    /// From the gradient of `unit` to that of `x`.
    pub fn gradient(&self, a: Float<'g>) -> Float<'g> {
        self.rho * (a - a.mean(self.axes) - self.unit * (a * self.unit).mean(self.axes))
    }
}

fn layer_norm<'g>(s: &'g Step<'_>, x: Float<'g>) -> Float<'g> {
    let &Norm { weight, bias, eps, .. } = Norm::of(s.p.op());
    let weight = s.vector(weight).unwrap_or_else(|| columns(x, 1.0));
    let bias = s.vector(bias).unwrap_or_else(|| columns(x, 0.0));
    fused::layer_norm(x, weight, bias, default_of(eps))
}

/// Writes the gradients of the weight and the bias, and returns that of `data`.
fn layer_gradient<'g>(s: &'g Step<'_>, data: Slot) -> Float<'g> {
    let &Norm { dy, weight, dweight, dbias, eps, .. } = Norm::of(s.p.op());
    let (x, dy) = (s.matrix(data), s.matrix(dy));
    let weight = s.vector(weight).unwrap_or_else(|| columns(x, 1.0));
    let norm = Standardized::new(x, &[1], s.epsilon(eps));
    let [dx, of_weight, of_bias] = fused::layer_norm_backward(x, dy, weight, [norm.mean, norm.rho]);
    s.write(dweight, of_weight);
    s.write(dbias, of_bias);
    dx
}
