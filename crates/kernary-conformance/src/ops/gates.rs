//! The ops that take any activation: the gated activation and the gated RMSNorm.

use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::families::{Gating, Norm};
use kernary_core::ops::{
    Activation, gated_activation, gated_activation_backward, gated_rms_norm, gated_rms_norm_backward,
};

use super::gated::{gelu_in, silu};
use super::rms_norm::{gradients_at, norm};
use super::shapes::Rows;
use super::{OpSuite, by_rule};
use crate::approx::{Approx, exact, round, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::tensor;

pub(super) static ACTIVATION: OpSuite = OpSuite {
    op: &gated_activation::OP,
    cases: || activation_cases(&gated_activation::OP),
    oracle: activation_oracle,
};
pub(super) static ACTIVATION_BACKWARD: OpSuite = OpSuite {
    op: &gated_activation_backward::OP,
    cases: || activation_cases(&gated_activation_backward::OP),
    oracle: activation_backward_oracle,
};
pub(super) static NORM: OpSuite = OpSuite {
    op: &gated_rms_norm::OP,
    cases: || norm_cases(&gated_rms_norm::OP, gated_rms_norm::NORM_BEFORE_GATE, gated_rms_norm::ACTIVATION),
    oracle: norm_oracle,
};
pub(super) static NORM_BACKWARD: OpSuite = OpSuite {
    op: &gated_rms_norm_backward::OP,
    cases: || {
        norm_cases(
            &gated_rms_norm_backward::OP,
            gated_rms_norm_backward::NORM_BEFORE_GATE,
            gated_rms_norm_backward::ACTIVATION,
        )
    },
    oracle: norm_backward_oracle,
};

/// The value and the slope, wherever within its error `a` lies.
pub(super) fn activate(name: &str, a: Approx) -> [Approx; 2] {
    let at = |a: f64| -> [Approx; 2] {
        match name {
            "silu" => silu(a).into(),
            "gelu" => gelu_in("none")(a).into(),
            "gelu_tanh" => gelu_in("tanh")(a).into(),
            "squared_relu" => [exact(a.max(0.0)) * a.max(0.0), exact(a.max(0.0)) * 2.0],
            _ => [exact(a).sigmoid(), exact(a).sigmoid() * exact(-a).sigmoid()],
        }
    };
    let (middle, ends) = (at(a.value), [a.value - a.error, a.value + a.error].map(at));
    [0, 1].map(|part| {
        middle[part]
            .widened(ends.iter().map(|end| (end[part].value - middle[part].value).abs()).fold(0.0, f64::max))
    })
}

/// The gated activation under an op's options: from the gate and what it multiplies, the result and its slope by each.
pub(super) fn gating<'a>(args: &'a Args<'_>) -> impl Fn(Approx, Option<Approx>) -> [Approx; 3] + Sync + 'a {
    let slots = Gating::of(args.case.op);
    let (name, clamps_result) = (args.choice(slots.activation), args.flag(slots.clamp_activation));
    let (limit, alpha, offset) =
        (round(args.scalar(slots.limit).value, F32), args.scalar(slots.alpha), args.scalar(slots.up_offset));
    let bounded = move |value: Approx| value.clamp(f64::NEG_INFINITY, limit);
    let passed = move |clamped: Approx, slope: Approx| match clamped.value - limit {
        gap if gap.abs() < clamped.error => (slope * 0.5).widened(slope.value.abs()),
        gap if gap > 0.0 => exact(0.0),
        _ => slope,
    };
    move |gate, up| {
        let [value, slope] = activate(name, alpha * if clamps_result { gate } else { bounded(gate) });
        let value = value / alpha;
        let (value, slope) =
            if clamps_result { (bounded(value), passed(value, slope)) } else { (value, passed(gate, slope)) };
        let factor = up.map_or(exact(1.0), |up| up.clamp(-limit, limit) + offset);
        [value * factor, slope * factor, passed(up.unwrap_or_default().abs(), value)]
    }
}

fn gated(args: &Args<'_>, gate: Slot, up: Slot) -> Vec<[Approx; 3]> {
    let (apply, up) = (gating(args), args.has(up).then(|| args.exact_values(up)));
    args.exact_values(gate)
        .into_iter()
        .enumerate()
        .map(|(at, gate)| apply(gate, up.as_ref().map(|up| up[at])))
        .collect()
}

fn activation_oracle(args: &Args<'_>) -> Expected {
    use gated_activation::*;
    Expected::default().near(Y, gated(args, GATE, UP).into_iter().map(|[y, ..]| y).collect())
}

fn activation_backward_oracle(args: &Args<'_>) -> Expected {
    use gated_activation_backward::*;
    let ((rows, n), gated, dy) = (args.rows(GATE), gated(args, GATE, UP), args.values(DY));
    let scales = args.values_or(SCALE, 1.0, rows);
    let [y, dgate, dup, dscale] = by_row(rows, |row| {
        let elements = || row * n..(row + 1) * n;
        let [dgate, dup] =
            [1, 2].map(|part| elements().map(|at| gated[at][part] * dy[at] * scales[row]).collect());
        [
            elements().map(|at| gated[at][0] * scales[row]).collect(),
            dgate,
            dup,
            vec![sum(elements().map(|at| gated[at][0] * dy[at]))],
        ]
    });
    Expected::default().near(Y, y).near(DGATE, dgate).near(DUP, dup).near(DSCALE, dscale)
}

fn activation_cases(op: &'static OpDef) -> Vec<Case> {
    let slots = Gating::of(op);
    let per_row = [gated_activation_backward::SCALE, gated_activation_backward::DSCALE];
    // Some values lie on the bounds.
    let each = Activation::NAMES.iter().enumerate().map(|(turn, name)| {
        let case = by_rule::special(op, "on-the-bound", |gate| gate.normal(0.0, 3.0).with([5], 1.5));
        let case = op.slots().iter().fold(case, |case, &slot| {
            case.map(slot, |spec| if slot.name() == "up" { spec.with([7], -1.5) } else { spec })
        });
        let case = case.choice(slots.activation, name).scalar(slots.limit, 1.5).scalar(slots.alpha, 1.702);
        case.choice(slots.clamp_activation, if turn == 3 { "true" } else { "false" })
    });
    // A backend may have a kernel for the gates of most models, which set no other option.
    let usual = [("silu", F32), ("gelu", F16), ("gelu_tanh", F32)].map(|(name, dtype)| {
        let case = by_rule::case(op, &Rows::new(0, tensor(dtype, &[5, 131]))).without(&per_row);
        let case = Case { settings: Vec::new(), ..case }.choice(slots.activation, name);
        if dtype == F16 { case.without(&[gated_activation_backward::Y]) } else { case }
    });
    by_rule::cases(op)
        .into_iter()
        .chain(each)
        .chain(usual)
        .chain([by_rule::huge(op).without(&per_row)])
        .collect()
}

fn times(a: &[Approx], b: &[Approx]) -> Vec<Approx> {
    a.iter().zip(b).map(|(&a, &b)| a * b).collect()
}

/// The activation of each element of `gate`, and its slope.
fn opened(args: &Args<'_>, gate: Slot, activation: Slot) -> (Vec<Approx>, Vec<Approx>) {
    args.exact_values(gate)
        .into_iter()
        .map(|gate| <(_, _)>::from(activate(args.choice(activation), gate)))
        .unzip()
}

fn norm_oracle(args: &Args<'_>) -> Expected {
    use gated_rms_norm::*;
    let (x, (open, _)) = (args.exact_values(X), opened(args, GATE, ACTIVATION));
    let y = if args.flag(NORM_BEFORE_GATE) {
        times(&norm(args, X, &x), &open)
    } else {
        norm(args, X, &times(&x, &open))
    };
    Expected::default().near(Y, y)
}

fn norm_backward_oracle(args: &Args<'_>) -> Expected {
    use gated_rms_norm_backward::*;
    let (x, dy, (open, slope)) =
        (args.exact_values(X), args.exact_values(DY), opened(args, GATE, ACTIVATION));
    if args.flag(NORM_BEFORE_GATE) {
        let (dx, expected) = gradients_at(args, X, &x, &times(&dy, &open));
        return expected.near(DX, dx).near(DGATE, times(&times(&norm(args, X, &x), &dy), &slope));
    }
    let (of_product, expected) = gradients_at(args, X, &times(&x, &open), &dy);
    expected.near(DX, times(&of_product, &open)).near(DGATE, times(&times(&of_product, &x), &slope))
}

fn norm_cases(op: &'static OpDef, norm_before_gate: Slot, activation: Slot) -> Vec<Case> {
    let usual = ["false", "true"].map(|order| {
        let case = by_rule::case(op, &Rows::new(0, tensor(Bf16, &[5, 128])));
        Case { settings: Vec::new(), ..case }.choice(norm_before_gate, order).choice(activation, "silu")
    });
    let in_f32 = usual[0].clone().choice(Norm::of(op).casting, "gemma");
    by_rule::with_huge_case(op).into_iter().chain(usual).chain([in_f32]).collect()
}
