use kernary_core::DType::{Bf16, F32};
use kernary_core::backend::Slot;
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
fn normalize(x: &[f64], eps: Approx) -> (Approx, Vec<Approx>) {
    let rho = exact(1.0) / (mean(x.iter().map(|&x| exact(x) * x)) + eps).sqrt();
    (rho, x.iter().map(|&x| rho * x).collect())
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let ((rows, n), x) = (args.rows(X), args.values(X));
    let (weight, offset) = (args.values_or(WEIGHT, 1.0, n), args.scalar(OFFSET));
    let cast = if args.choice(CASTING) == "llama" { args.dtype(X) } else { F32 };
    let [y] = by_row(rows, |row| {
        let (_, unit) = normalize(&x[row * n..][..n], args.scalar(EPS));
        [(0..n).map(|j| unit[j].rounded(cast) * (offset + weight[j])).collect()]
    });
    Expected::default().near(Y, y)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let ((rows, n), x, dy) = (args.rows(X), args.values(X), args.values(DY));
    let (weight, offset) = (args.values_or(WEIGHT, 1.0, n), args.scalar(OFFSET));
    let cast = if args.choice(CASTING) == "llama" { args.dtype(X) } else { F32 };
    let [dx, terms] = by_row(rows, |row| {
        let ((rho, unit), dy) = (normalize(&x[row * n..][..n], args.scalar(EPS)), &dy[row * n..][..n]);
        let a: Vec<_> = (0..n).map(|j| (offset + weight[j]) * dy[j]).collect();
        let along = mean((0..n).map(|j| a[j] * unit[j]));
        [
            (0..n).map(|j| rho * (a[j] - unit[j] * along)).collect(),
            (0..n).map(|j| unit[j].rounded(cast) * dy[j]).collect(),
        ]
    });
    Expected::default().near(DX, dx).near(DWEIGHT, column_sums(&terms, n, args.repeats(X, 0)))
}

fn with_options(case: Case, rows: &Rows, [weight, eps, offset, casting]: [Slot; 4]) -> Case {
    let (own, f32) = (rows.per_column(rows.dtype()), rows.per_column(F32));
    match rows.turn % 5 {
        0 => case.tensor(weight, own),
        1 => case.tensor(weight, own).scalar(offset, 1.0).choice(casting, "gemma").scalar(eps, 1e-5),
        2 => case.tensor(weight, f32).scalar(offset, -0.3),
        3 => case.scalar(eps, 0.01),
        _ => case.tensor(weight, f32).choice(casting, "gemma"),
    }
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let case = |rows: &Rows| with_options(rows.case(&OP, X, &[Y]), rows, [WEIGHT, EPS, OFFSET, CASTING]);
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
    let case = |rows: &Rows| {
        let case = with_options(rows.case(&OP, X, &[DY, DX]), rows, [WEIGHT, EPS, OFFSET, CASTING]);
        let dtype = if rows.turn % 3 == 1 { F32 } else { rows.dtype() };
        let is_trained = case.specs_in(WEIGHT).is_some() && rows.turn % 11 != 6;
        case.when(is_trained, |case| case.tensor(DWEIGHT, rows.per_column(dtype)))
    };
    let plain = case(&Rows::new(0, tensor(Bf16, &[5, 128])));
    let special = [
        plain.clone().map(DY, |dy| dy.placed(Place::Ragged)),
        plain.clone().map(DX, |dx| dx.offset(1)),
        plain.map(DWEIGHT, |dweight| dweight.offset(1)),
    ];
    let strided = strided_gradients(&case(&Rows::new(0, tensor(F32, &[2, 4]))), DY);
    norm_rows().iter().map(case).chain(special).chain(strided).collect()
}
