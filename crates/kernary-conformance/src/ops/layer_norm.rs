use kernary_core::DType::{self, F16, F32};
use kernary_core::backend::Slot;
use kernary_core::ops::families::Norm;
use kernary_core::ops::{layer_norm as forward, layer_norm_backward as backward};

use super::OpSuite;
use super::shapes::{Rows, norm_rows, strided_gradients};
use crate::approx::{Approx, exact, mean};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, column_sums};
use crate::spec::{Place, Spec, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: forward_cases, oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: backward_cases, oracle: backward_oracle };

/// `ρ` and `x̂`.
pub(super) fn normalize(x: &[Approx], eps: Approx) -> (Approx, Vec<Approx>) {
    let mu = mean(x.iter().copied());
    let centred: Vec<_> = x.iter().map(|&x| x - mu).collect();
    let rho = exact(1.0) / (mean(centred.iter().map(|&d| d * d)) + eps).sqrt();
    (rho, centred.iter().map(|&d| d * rho).collect())
}

/// For one row: `dx`, and each element's part in the gradient of its weight.
pub(super) fn row_gradients(
    x: &[Approx],
    dy: &[f64],
    weight: impl Fn(usize) -> f64,
    eps: Approx,
) -> [Vec<Approx>; 2] {
    let ((rho, unit), n) = (normalize(x, eps), x.len());
    let a: Vec<_> = (0..n).map(|j| exact(dy[j]) * weight(j)).collect();
    let (level, along) = (mean(a.iter().copied()), mean((0..n).map(|j| a[j] * unit[j])));
    [
        (0..n).map(|j| rho * (a[j] - level - unit[j] * along)).collect(),
        (0..n).map(|j| unit[j] * dy[j]).collect(),
    ]
}

/// The norm of `x`, which is shaped like `data`.
pub(super) fn norm(args: &Args<'_>, data: Slot, x: &[Approx]) -> Vec<Approx> {
    let ((rows, n), &Norm { weight, bias, eps, .. }) = (args.rows(data), Norm::of(args.case.op));
    let (weight, bias) = (args.values_or(weight, 1.0, n), args.values_or(bias, 0.0, n));
    let [y] = by_row(rows, |row| {
        let (_, unit) = normalize(&x[row * n..][..n], args.scalar(eps));
        [(0..n).map(|j| unit[j] * weight[j] + bias[j]).collect()]
    });
    y
}

/// The gradient of `data`, and what is expected of the weight's and the bias's.
pub(super) fn gradients(args: &Args<'_>, data: Slot) -> (Vec<Approx>, Expected) {
    let Norm { dy: upstream, weight, eps, dweight, dbias, .. } = *Norm::of(args.case.op);
    let ((rows, n), x, dy) = (args.rows(data), args.exact_values(data), args.values(upstream));
    let weight = args.values_or(weight, 1.0, n);
    let [dx, terms] = by_row(rows, |row| {
        row_gradients(&x[row * n..][..n], &dy[row * n..][..n], |j| weight[j], args.scalar(eps))
    });
    let summed = |terms: &[Approx]| column_sums(terms, n, args.repeats(data, 0));
    (dx, Expected::default().near(dweight, summed(&terms)).near(dbias, summed(&args.exact_values(upstream))))
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    Expected::default().near(forward::Y, norm(args, forward::X, &args.exact_values(forward::X)))
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    let (dx, expected) = gradients(args, backward::X);
    expected.near(backward::DX, dx)
}

fn with_parameters(
    case: Case,
    turn: usize,
    parameters: &[(Slot, DType)],
    spec: impl Fn(DType) -> Spec,
) -> Case {
    let eps = Norm::of(case.op).eps;
    let case = case.when(turn % 4 == 1, |case| case.scalar(eps, 1e-3));
    parameters.iter().fold(case, |case, &(slot, dtype)| case.tensor(slot, spec(dtype)))
}

/// `parameter` makes a weight or bias of a dtype.
pub(super) fn with_options(case: Case, rows: &Rows, parameter: impl Fn(DType) -> Spec) -> Case {
    let (own, &Norm { weight, bias, .. }) = (rows.dtype(), Norm::of(case.op));
    let parameters: &[_] = match rows.turn % 5 {
        0 => &[(weight, own), (bias, own)],
        1 => &[(weight, F32), (bias, F32)],
        2 => &[],
        3 => &[(weight, own), (bias, F32)],
        _ => &[(bias, own)],
    };
    with_parameters(case, rows.turn, parameters, parameter)
}

pub(super) fn with_backward_options(case: Case, rows: &Rows, parameter: impl Fn(DType) -> Spec) -> Case {
    let (own, &Norm { weight, dweight, dbias, .. }) = (rows.dtype(), Norm::of(case.op));
    let parameters: &[_] = match rows.turn % 6 {
        0 | 4 => &[(weight, own), (dweight, own), (dbias, own)],
        1 => &[(weight, F32), (dweight, F32), (dbias, F32)],
        2 => &[(weight, own), (dweight, F32)],
        3 => &[(dbias, F32)],
        _ if rows.turn % 12 == 5 => &[(weight, own)],
        _ => &[],
    };
    with_parameters(case, rows.turn, parameters, parameter)
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let case = |rows: &Rows| with_options(rows.case(&OP, X, &[Y]), rows, |dtype| rows.per_column(dtype));
    let plain = case(&Rows::new(0, tensor(F16, &[5, 128])));
    let special = [
        plain.clone().scalar(EPS, 0.0),
        plain.clone().map(Y, |y| y.placed(Place::Ragged)),
        plain.clone().map(BIAS, |bias| bias.offset(1)),
        plain.clone().map(X, |x| x.values(&[3.0])).named("constant-rows"),
        plain.map(X, |x| x.strides(&[256, 2])).may_refuse(),
        Rows::new(0, tensor(F32, &[4]).values(&[1.5, 0.0, 0.0, 0.0]))
            .case(&OP, X, &[Y])
            .named("pitfall-own-device"),
    ];
    norm_rows().iter().map(case).chain(special).collect()
}

fn backward_cases() -> Vec<Case> {
    use backward::*;
    let case = |rows: &Rows| {
        with_backward_options(rows.case(&OP, X, &[DY, DX]), rows, |dtype| rows.per_column(dtype))
    };
    let plain = case(&Rows::new(0, tensor(F16, &[5, 128])));
    let special = [
        plain.clone().map(DY, |dy| dy.placed(Place::Ragged)),
        plain.tensor(DBIAS, tensor(F32, &[128]).offset(1)),
    ];
    let strided = strided_gradients(&case(&Rows::new(0, tensor(F32, &[2, 4]))), DY);
    norm_rows().iter().map(case).chain(special).chain(strided).collect()
}
