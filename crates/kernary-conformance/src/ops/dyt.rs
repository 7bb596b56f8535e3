//! Dynamic tanh.

use kernary_core::ops::{dyt as forward, dyt_backward as backward};

use super::{OpSuite, by_rule};
use crate::approx::{exact, repeated_sum};
use crate::oracle::{Args, Expected, by_row, column_sums};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: || by_rule::with_huge_case(&forward::OP), oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: || by_rule::with_huge_case(&backward::OP), oracle: backward_oracle };

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let ((rows, n), x, alpha) = (args.rows(X), args.exact_values(X), args.values(ALPHA)[0]);
    let (weight, bias) = (args.values_or(WEIGHT, 1.0, n), args.values_or(BIAS, 0.0, n));
    let [y] =
        by_row(rows, |row| [(0..n).map(|j| (x[row * n + j] * alpha).tanh() * weight[j] + bias[j]).collect()]);
    Expected::default().near(Y, y)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let ((rows, n), x, dy) = (args.rows(X), args.exact_values(X), args.exact_values(DY));
    let (alpha, weight, repeats) =
        (args.values(ALPHA)[0], args.values_or(WEIGHT, 1.0, n), args.repeats(X, 0));
    let [dx, of_alpha, of_weight] = by_row(rows, |row| {
        let element = |j: usize| {
            let (x, dy) = (x[row * n + j], dy[row * n + j]);
            let tanh = (x * alpha).tanh();
            let inner = dy * weight[j] * (exact(1.0) - tanh * tanh);
            (inner * alpha, inner * x, dy * tanh)
        };
        <(Vec<_>, Vec<_>, Vec<_>)>::into((0..n).map(element).collect())
    });
    (Expected::default().near(DX, dx).near(DALPHA, vec![repeated_sum(of_alpha, repeats)]))
        .near(DWEIGHT, column_sums(&of_weight, n, repeats))
        .near(DBIAS, column_sums(&dy, n, repeats))
}
