//! RMSNorm and LayerNorm, alone and after a residual connection.

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot, SlotKind};
use kernary_core::ops::{self, Casting};

use super::OpGraph;
use crate::graph::{Elem, Float, fused};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 8] {
    [
        {
            use ops::rms_norm::*;
            let slots = &[X, Y, WEIGHT, EPS, OFFSET, CASTING];
            OpGraph::new("rms_norm/elementary", &OP, slots, |s| s.write(Y, rms_norm(s, s.matrix(X))))
                .fused_only_if("rms_norm/fused", has_default_eps)
        },
        {
            use ops::layer_norm::*;
            let slots = &[X, Y, WEIGHT, BIAS, EPS];
            OpGraph::new("layer_norm/elementary", &OP, slots, |s| s.write(Y, layer_norm(s, s.matrix(X))))
                .fused_only_if("layer_norm/fused", has_default_eps)
        },
        {
            use ops::add_rms_norm::*;
            let slots = &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING];
            OpGraph::new("add_rms_norm/elementary", &OP, slots, |s| s.write(Y, rms_norm(s, add(s))))
                .fused_only_if("add_rms_norm/fused", has_default_eps)
        },
        {
            use ops::add_layer_norm::*;
            let slots = &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, BIAS, EPS];
            OpGraph::new("add_layer_norm/elementary", &OP, slots, |s| s.write(Y, layer_norm(s, add(s))))
                .fused_only_if("add_layer_norm/fused", has_default_eps)
        },
        {
            use ops::rms_norm_backward::*;
            let slots = &[X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING];
            OpGraph::new("rms_norm_backward/elementary", &OP, slots, |s| s.write(DX, rms_gradient(s, X)))
                .fused("rms_norm_backward/fused")
        },
        {
            use ops::layer_norm_backward::*;
            let slots = &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS];
            OpGraph::new("layer_norm_backward/elementary", &OP, slots, |s| s.write(DX, layer_gradient(s, X)))
                .fused("layer_norm_backward/fused")
        },
        {
            use ops::add_rms_norm_backward::*;
            let slots = &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING];
            OpGraph::new("add_rms_norm_backward/elementary", &OP, slots, |s| {
                add_backward(s, rms_gradient(s, SUM))
            })
            .fused("add_rms_norm_backward/fused")
        },
        {
            use ops::add_layer_norm_backward::*;
            let slots = &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS];
            let describe = |s: &Step<'_>| add_backward(s, layer_gradient(s, SUM));
            OpGraph::new("add_layer_norm_backward/elementary", &OP, slots, describe)
                .fused("add_layer_norm_backward/fused")
        },
    ]
}

fn has_default_eps(p: &Problem) -> Result<(), Refusal> {
    match p.op().slot("eps").filter(|&eps| p.has(eps)) {
        Some(eps) => {
            Err(Refusal::new(format!("needs the default {eps}, since Synapse compiles its value in")))
        }
        None => Ok(()),
    }
}

fn default_of(slot: Slot) -> f32 {
    let SlotKind::Scalar(default, _) = slot.kind() else { panic!("{slot} is not a scalar") };
    default as f32
}

/// Writes the new residual stream, and returns it as it is stored.
fn add<'g>(s: &'g Step<'_>) -> Float<'g> {
    let [x, residual, sum, scale] = s.slots(["x", "residual", "sum", "branch_scale"]);
    let total = s.matrix(residual) + s.scaled(s.matrix(x), scale);
    s.write(sum, total);
    total.rounded(s.region(sum).elem)
}

fn add_backward<'g>(s: &'g Step<'_>, through_norm: Float<'g>) {
    let [dsum, dresidual, dx, scale] = s.slots(["dsum", "dresidual", "dx", "branch_scale"]);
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
    let [weight, offset, casting] = s.slots(["weight", "offset", "casting"]);
    let weight = s.vector(weight).unwrap_or_else(|| columns(x, 1.0));
    let gain = if s.p.has(offset) { weight + s.scalar(offset) } else { weight };
    (gain, if Casting::of(s.p, casting) == Casting::Llama { s.region(data).elem } else { Elem::F32 })
}

fn inverse_rms<'g>(x: Float<'g>, axes: &[usize], eps: Float<'g>) -> Float<'g> {
    (x.square().mean(axes) + eps).rsqrt()
}

fn rms_norm<'g>(s: &'g Step<'_>, x: Float<'g>) -> Float<'g> {
    let [y, eps] = s.slots(["y", "eps"]);
    match rms_options(s, x, y) {
        (gain, Elem::F32) if s.is_fused => fused::rms_norm(x, gain, default_of(eps)),
        (gain, cast) if s.is_fused => {
            fused::rms_norm(x, columns(x, 1.0), default_of(eps)).rounded(cast) * gain
        }
        (gain, cast) => (x * inverse_rms(x, &[1], s.epsilon(eps))).rounded(cast) * gain,
    }
}

/// Writes the gradient of the weight, and returns that of `data`.
fn rms_gradient<'g>(s: &'g Step<'_>, data: Slot) -> Float<'g> {
    let [dy, dweight, eps] = s.slots(["dy", "dweight", "eps"]);
    let (x, dy) = (s.matrix(data), s.matrix(dy));
    let ((gain, cast), rho) = (rms_options(s, x, data), inverse_rms(x, &[1], s.epsilon(eps)));
    let (unit, a) = (x * rho, dy * gain);
    let dgain = (dy * unit.rounded(cast)).sum(&[0]);
    let [dx, dgain] = match cast {
        Elem::F32 if s.is_fused => fused::rms_norm_backward(x, dy, gain, rho),
        _ if s.is_fused => [fused::rms_norm_backward(x, dy, gain, rho)[0], dgain],
        _ => [rho * (a - unit * (a * unit).mean(&[1])), dgain],
    };
    s.write(dweight, dgain);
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
    let [weight, bias, eps] = s.slots(["weight", "bias", "eps"]);
    let weight = s.vector(weight).unwrap_or_else(|| columns(x, 1.0));
    let bias = s.vector(bias).unwrap_or_else(|| columns(x, 0.0));
    match s.is_fused {
        true => fused::layer_norm(x, weight, bias, default_of(eps)),
        false => Standardized::new(x, &[1], s.epsilon(eps)).unit * weight + bias,
    }
}

/// Writes the gradients of the weight and the bias, and returns that of `data`.
fn layer_gradient<'g>(s: &'g Step<'_>, data: Slot) -> Float<'g> {
    let [dy, weight, dweight, dbias, eps] = s.slots(["dy", "weight", "dweight", "dbias", "eps"]);
    let (x, dy) = (s.matrix(data), s.matrix(dy));
    let weight = s.vector(weight).unwrap_or_else(|| columns(x, 1.0));
    let norm = Standardized::new(x, &[1], s.epsilon(eps));
    let [dx, of_weight, of_bias] = match s.is_fused {
        true => fused::layer_norm_backward(x, dy, weight, [norm.mean, norm.rho]),
        false => [norm.gradient(dy * weight), (dy * norm.unit).sum(&[0]), dy.sum(&[0])],
    };
    s.write(dweight, of_weight);
    s.write(dbias, of_bias);
    dx
}
