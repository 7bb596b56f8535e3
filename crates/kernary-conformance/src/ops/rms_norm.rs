use kernary_core::DType::{self, Bf16, F32};
use kernary_core::backend::Slot;
use kernary_core::ops::families::Norm;
use kernary_core::ops::{rms_norm as forward, rms_norm_backward as backward};

use super::OpSuite;
use super::shapes::{Rows, norm_rows, strided_gradients};
use crate::approx::{Approx, exact, mean};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, column_sums};
use crate::spec::{Place, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: forward_cases, oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: backward_cases, oracle: backward_oracle };

/// `ρ` and `x̂`.
fn normalize(x: &[Approx], eps: Approx) -> (Approx, Vec<Approx>) {
    let rho = exact(1.0) / (mean(x.iter().map(|&x| x * x)) + eps).sqrt();
    (rho, x.iter().map(|&x| rho * x).collect())
}

/// `eps`, what multiplies each column, and the dtype that `x̂` is rounded to.
fn options(args: &Args<'_>, data: Slot) -> (Approx, Vec<Approx>, DType) {
    let Norm { weight, eps, offset, casting, .. } = *Norm::of(args.case.op);
    let (weight, offset) = (args.values_or(weight, 1.0, args.rows(data).1), args.scalar(offset));
    let cast = if args.choice(casting) == "llama" { args.dtype(data) } else { F32 };
    (args.scalar(eps), weight.into_iter().map(|weight| offset + weight).collect(), cast)
}

/// The norm of `x`, which is shaped like `data`.
pub(super) fn norm(args: &Args<'_>, data: Slot, x: &[Approx]) -> Vec<Approx> {
    let ((rows, n), (eps, gain, cast)) = (args.rows(data), options(args, data));
    let [y] = by_row(rows, |row| {
        let (_, unit) = normalize(&x[row * n..][..n], eps);
        [(0..n).map(|j| unit[j].rounded(cast) * gain[j]).collect()]
    });
    y
}

/// The gradient of `data`, and what is expected of the weight's.
pub(super) fn gradients(args: &Args<'_>, data: Slot) -> (Vec<Approx>, Expected) {
    gradients_at(args, data, &args.exact_values(data), &args.exact_values(Norm::of(args.case.op).dy))
}

/// The same for the rows `x` and the gradient `dy` of their norm.
pub(super) fn gradients_at(
    args: &Args<'_>,
    data: Slot,
    x: &[Approx],
    dy: &[Approx],
) -> (Vec<Approx>, Expected) {
    let ((rows, n), dweight) = (args.rows(data), Norm::of(args.case.op).dweight);
    let (eps, gain, cast) = options(args, data);
    let [dx, terms] = by_row(rows, |row| {
        let ((rho, unit), dy) = (normalize(&x[row * n..][..n], eps), &dy[row * n..][..n]);
        let a: Vec<_> = (0..n).map(|j| gain[j] * dy[j]).collect();
        let along = mean((0..n).map(|j| a[j] * unit[j]));
        [
            (0..n).map(|j| rho * (a[j] - unit[j] * along)).collect(),
            (0..n).map(|j| unit[j].rounded(cast) * dy[j]).collect(),
        ]
    });
    (dx, Expected::default().near(dweight, column_sums(&terms, n, args.repeats(data, 0))))
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    Expected::default().near(forward::Y, norm(args, forward::X, &args.exact_values(forward::X)))
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    let (dx, expected) = gradients(args, backward::X);
    expected.near(backward::DX, dx)
}

pub(super) fn with_options(case: Case, rows: &Rows) -> Case {
    let Norm { weight, eps, offset, casting, .. } = *Norm::of(case.op);
    let (own, f32) = (rows.per_column(rows.dtype()), rows.per_column(F32));
    match rows.turn % 5 {
        0 => case.tensor(weight, own),
        1 => case.tensor(weight, own).scalar(offset, 1.0).choice(casting, "gemma").scalar(eps, 1e-5),
        2 => case.tensor(weight, f32).scalar(offset, -0.3),
        3 => case.scalar(eps, 0.01),
        _ => case.tensor(weight, f32).choice(casting, "gemma"),
    }
}

pub(super) fn with_backward_options(case: Case, rows: &Rows) -> Case {
    let (&Norm { weight, dweight, .. }, case) = (Norm::of(case.op), with_options(case, rows));
    let dtype = if rows.turn % 3 == 1 { F32 } else { rows.dtype() };
    let is_trained = case.specs_in(weight).is_some() && rows.turn % 11 != 6;
    case.when(is_trained, |case| case.tensor(dweight, rows.per_column(dtype)))
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let case = |rows: &Rows| with_options(rows.case(&OP, X, &[Y]), rows);
    let plain = case(&Rows::new(0, tensor(Bf16, &[5, 128])));
    let special = [
        plain.clone().scalar(EPS, 0.0),
        plain.clone().map(Y, |y| y.placed(Place::Ragged)),
        plain.clone().map(X, |x| x.strides(&[0, 1])),
        plain.clone().map(X, |x| x.with([130], f64::NAN)).named("nan-stays-in-its-row"),
        plain.clone().map(X, |x| x.strides(&[1, 5])).may_refuse(),
        plain.map(WEIGHT, |weight| weight.strides(&[2])).may_refuse(),
    ];
    norm_rows().iter().map(case).chain(special).collect()
}

fn backward_cases() -> Vec<Case> {
    use backward::*;
    let case = |rows: &Rows| with_backward_options(rows.case(&OP, X, &[DY, DX]), rows);
    let plain = case(&Rows::new(0, tensor(Bf16, &[5, 128])));
    let special = [
        plain.clone().map(DY, |dy| dy.placed(Place::Ragged)),
        plain.clone().map(DX, |dx| dx.offset(1)),
        plain.map(DWEIGHT, |dweight| dweight.offset(1)),
    ];
    let strided = strided_gradients(&case(&Rows::new(0, tensor(F32, &[2, 4]))), DY);
    norm_rows().iter().map(case).chain(special).chain(strided).collect()
}
