//! SwiGLU and GeGLU.

use std::f64::consts::{FRAC_1_SQRT_2, FRAC_2_PI, TAU};

use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::backend::OpDef;
use kernary_core::ops::families::Gated;
use kernary_core::ops::{geglu, geglu_backward, swiglu, swiglu_backward};
use rayon::prelude::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, Rows, for_floats, strided_gradients};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, FLUSH, STEP, exact};
use crate::case::Case;
use crate::oracle::{Args, Expected};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, tensor};

pub(super) static SWIGLU_FORWARD: OpSuite =
    OpSuite { op: &swiglu::OP, cases: || cases(&swiglu::OP), oracle: |args| forward_oracle(args, silu) };
pub(super) static SWIGLU_BACKWARD: OpSuite = OpSuite {
    op: &swiglu_backward::OP,
    cases: || cases(&swiglu_backward::OP),
    oracle: |args| backward_oracle(args, silu),
};
pub(super) static GEGLU_FORWARD: OpSuite = OpSuite {
    op: &geglu::OP,
    cases: || in_both_forms(cases(&geglu::OP)),
    oracle: |args| forward_oracle(args, gelu_of(args)),
};
pub(super) static GEGLU_BACKWARD: OpSuite = OpSuite {
    op: &geglu_backward::OP,
    cases: || in_both_forms(cases(&geglu_backward::OP)),
    oracle: |args| backward_oracle(args, gelu_of(args)),
};

/// Gives an activation's value and slope.
type Activation = fn(f64) -> (Approx, Approx);

pub(super) fn silu(a: f64) -> (Approx, Approx) {
    let sigma = exact(a).sigmoid();
    (sigma * a, sigma * ((exact(1.0) - sigma) * a + 1.0))
}

fn gelu_of(args: &Args<'_>) -> Activation {
    gelu_in(args.choice(Gated::of(args.case.op).approximate))
}

pub(super) fn gelu_in(form: &str) -> Activation {
    match form {
        "tanh" => |a| {
            let (root, cubic) = (Approx::constant(FRAC_2_PI.sqrt()), Approx::constant(0.044715) * a * a);
            let tanh = (root * a * (cubic + 1.0)).tanh();
            let bell = (exact(1.0) - tanh * tanh).widened(STEP);
            gelu(a, tanh, bell * root * (cubic * 3.0 + 1.0) * 0.5)
        },
        _ => |a| gelu(a, (exact(a) * FRAC_1_SQRT_2).erf(), (exact(a) * a * -0.5).exp() / TAU.sqrt()),
    }
}

/// `a · Φ` for `Φ = (1 + odd) / 2`, whose derivative is `density`.
fn gelu(a: f64, odd: Approx, density: Approx) -> (Approx, Approx) {
    // So far out, `Φ` is 0 or 1 in f32, and its absolute error must not be multiplied by `a`.
    if a.abs() > 16.0 {
        let step = exact(if a > 0.0 { 1.0 } else { 0.0 });
        return ((step * a * 1.0).widened(FLUSH * a.abs()), (step * 1.0 * 1.0).widened(FLUSH.sqrt()));
    }
    let phi = (odd + 1.0) * 0.5;
    (phi * a, phi + density * a)
}

fn forward_oracle(args: &Args<'_>, activation: Activation) -> Expected {
    let Gated { gate, up, y, .. } = *Gated::of(args.case.op);
    let (inputs, dtype) = ((args.values(gate), args.values(up)).into_par_iter(), args.dtype(gate));
    Expected::default().near(y, inputs.map(|(gate, up)| activation(gate).0.rounded(dtype) * up).collect())
}

fn backward_oracle(args: &Args<'_>, activation: Activation) -> Expected {
    let Gated { gate, up, dy, dgate, dup, .. } = *Gated::of(args.case.op);
    let inputs = (args.values(gate), args.values(up), args.values(dy)).into_par_iter();
    let gradients = inputs.map(|(gate, up, dy)| {
        let (value, slope) = activation(gate);
        (slope * up * dy, value * dy)
    });
    let (of_gate, of_up) = gradients.unzip();
    Expected::default().near(dgate, of_gate).near(dup, of_up)
}

/// The walk over memory is SwiGLU's, so only some of its cases stay quick, each in one form.
fn in_both_forms(cases: Vec<Case>) -> Vec<Case> {
    let forms = |(index, case): (usize, Case)| {
        [("none", 0), ("tanh", 1)].map(|(form, parity)| {
            let is_quick = case.name == Some("saturation") && case.dtype() == Some(F32)
                || if case.name.is_some() { index % 2 == parity } else { index % 6 == 3 * parity + 1 };
            let tier = if case.tier == Quick && !is_quick { Full } else { case.tier };
            case.clone().choice(Gated::of(case.op).approximate, form).tier(tier)
        })
    };
    cases.into_iter().enumerate().flat_map(forms).collect()
}

fn cases(op: &'static OpDef) -> Vec<Case> {
    let Gated { gate, up, y, dy, dgate, dup, .. } = *Gated::of(op);
    let others: &[_] = if y.exists() { &[up, y] } else { &[dy, up, dgate, dup] };
    let sizes: &[(_, &[usize], _)] = &[
        (Quick, &[1], Dense),
        (Quick, &[3, 275], Dense),
        (Quick, &[2, 3, 128], Padded),
        (Quick, &[5, 7], Ragged),
        (Quick, &[2, 1024], Shifted),
        (Full, &[3, 70001], Padded),
        (Full, &[70000, 3], Ragged),
        (Full, &[130, 14336], Dense),
    ];
    let case = |data| Rows::new(0, data).case(op, gate, others);
    let sized = for_floats(sizes).map(|(_, dtype, &(tier, shape, place))| {
        case(tensor(dtype, shape).placed(place).normal(0.0, 3.0)).tier(tier)
    });
    let saturating = [(F32, 1e30), (F16, 6e4), (Bf16, 1e30)].map(|(dtype, largest)| {
        let gates = tensor(dtype, &[4, 256]).fill(Fill::Magnitudes(1.0 / largest, largest));
        case(gates)
            .map(gate, |gates| gates.with([0], -88.0).with([1], -104.0).with([2], 0.0))
            .named("saturation")
    });
    let misaligned = others.iter().map(|&slot| case(tensor(F16, &[3, 128])).map(slot, |spec| spec.offset(1)));
    let special = [
        case(tensor(F32, &[2, 0])).named("pitfall-empty"),
        case(tensor(Bf16, &[4, 128])).map(gate, |gate| gate.strides(&[256, 1])),
        case(tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)).named("pitfall-32-bit-offset").tier(Huge),
    ];
    // Each operand lies as it does in a tensor whose rows hold both halves.
    let halves = [(Bf16, 128), (F16, 275)].map(|(dtype, width)| {
        let halves = [(gate, 0), (up, width), (dgate, 0), (dup, width)].into_iter();
        halves.fold(case(tensor(dtype, &[5, width])).named("halves"), |case, (slot, start)| {
            case.map(slot, |half| half.strides(&[2 * width, 1]).offset(start))
        })
    });
    let strided = strided_gradients(&case(tensor(F32, &[2, 4])), others[0]);
    sized.chain(saturating).chain(misaligned).chain(special).chain(halves).chain(strided).collect()
}
