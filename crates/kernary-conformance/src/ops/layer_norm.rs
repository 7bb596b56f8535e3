use kernary_core::DType::{F16, F32};
use kernary_core::ops::{layer_norm as forward, layer_norm_backward as backward};

use super::OpSuite;
use super::shapes::{Rows, norm_rows, pick, strided_gradients};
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
    let mu = mean(x.iter().copied().map(exact));
    let centred: Vec<_> = x.iter().map(|&x| exact(x) - mu).collect();
    let rho = exact(1.0) / (mean(centred.iter().map(|&d| d * d)) + eps).sqrt();
    (rho, centred.iter().map(|&d| d * rho).collect())
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let ((rows, n), x) = (args.rows(X), args.values(X));
    let (weight, bias) = (args.values_or(WEIGHT, 1.0, n), args.values_or(BIAS, 0.0, n));
    let [y] = by_row(rows, |row| {
        let (_, unit) = normalize(&x[row * n..][..n], args.scalar(EPS));
        [(0..n).map(|j| unit[j] * weight[j] + bias[j]).collect()]
    });
    Expected::default().near(Y, y)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let ((rows, n), x, dy) = (args.rows(X), args.values(X), args.values(DY));
    let weight = args.values_or(WEIGHT, 1.0, n);
    let [dx, weight_terms, bias_terms] = by_row(rows, |row| {
        let ((rho, unit), dy) = (normalize(&x[row * n..][..n], args.scalar(EPS)), &dy[row * n..][..n]);
        let a: Vec<_> = (0..n).map(|j| exact(dy[j]) * weight[j]).collect();
        let (level, along) = (mean(a.iter().copied()), mean((0..n).map(|j| a[j] * unit[j])));
        [
            (0..n).map(|j| rho * (a[j] - level - unit[j] * along)).collect(),
            (0..n).map(|j| unit[j] * dy[j]).collect(),
            dy.iter().copied().map(exact).collect(),
        ]
    });
    let summed = |terms| column_sums(terms, n, args.repeats(X, 0));
    Expected::default().near(DX, dx).near(DWEIGHT, summed(&weight_terms)).near(DBIAS, summed(&bias_terms))
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let case = |rows: &Rows| {
        let own = Some(rows.dtype());
        let (weight, bias) = pick(
            rows.turn,
            &[(own, own), (Some(F32), Some(F32)), (None, None), (own, Some(F32)), (None, own)],
        );
        let case = rows.case(&OP, X, &[Y]).when(rows.turn % 4 == 1, |case| case.scalar(EPS, 1e-3));
        let case = weight.into_iter().fold(case, |case, dtype| case.tensor(WEIGHT, rows.per_column(dtype)));
        bias.into_iter().fold(case, |case, dtype| case.tensor(BIAS, rows.per_column(dtype)))
    };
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
        let (own, f32) = (rows.dtype(), F32);
        let columns: &[_] = match rows.turn % 6 {
            0 | 4 => &[(WEIGHT, own), (DWEIGHT, own), (DBIAS, own)],
            1 => &[(WEIGHT, f32), (DWEIGHT, f32), (DBIAS, f32)],
            2 => &[(WEIGHT, own), (DWEIGHT, f32)],
            3 => &[(DBIAS, f32)],
            _ if rows.turn % 12 == 5 => &[(WEIGHT, own)],
            _ => &[],
        };
        let case = rows.case(&OP, X, &[DY, DX]).when(rows.turn % 4 == 1, |case| case.scalar(EPS, 1e-3));
        columns.iter().fold(case, |case, &(slot, dtype)| case.tensor(slot, rows.per_column(dtype)))
    };
    let plain = case(&Rows::new(0, tensor(F16, &[5, 128])));
    let special = [
        plain.clone().map(DY, |dy| dy.placed(Place::Ragged)),
        plain.tensor(DBIAS, tensor(F32, &[128]).offset(1)),
    ];
    let strided = strided_gradients(&case(&Rows::new(0, tensor(F32, &[2, 4]))), DY);
    norm_rows().iter().map(case).chain(special).chain(strided).collect()
}
