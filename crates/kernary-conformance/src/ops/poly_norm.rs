//! PolyNorm.

use kernary_core::DType::{Bf16, F32};
use kernary_core::backend::OpDef;
use kernary_core::ops::{poly_norm as forward, poly_norm_backward as backward};

use super::shapes::Rows;
use super::{OpSuite, by_rule};
use crate::Tier::Quick;
use crate::approx::{Approx, exact, mean, repeated_sum, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::tensor;

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: || cases(&forward::OP), oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: || cases(&backward::OP), oracle: backward_oracle };

/// A kernel may scale the rows first, which rounds them.
fn power(x: f64, exponent: usize) -> Approx {
    (0..exponent).fold(exact(1.0), |product, _| product * (exact(x) * 1.0))
}

/// For each entry of the weight: its exponent, `ρ`, and the normalized power of the row.
fn normalized(x: &[f64], eps: Approx) -> [(usize, Approx, Vec<Approx>); 3] {
    [3, 2, 1].map(|exponent| {
        let powers = Vec::from_iter(x.iter().map(|&x| power(x, exponent)));
        let rho = exact(1.0) / (mean(powers.iter().map(|&u| u * u)) + eps).sqrt();
        (exponent, rho, powers.iter().map(|&u| u * rho).collect())
    })
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let ((rows, n), x, weight) = (args.rows(X), args.values(X), args.values(WEIGHT));
    let [y] = by_row(rows, |row| {
        let powers = normalized(&x[row * n..][..n], args.scalar(EPS));
        let terms = |j: usize| powers.iter().zip(&weight).map(move |((.., unit), &w)| unit[j] * w);
        [(0..n).map(|j| sum(terms(j)) + args.single_or(BIAS, 0.0)).collect()]
    });
    Expected::default().near(Y, y)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let ((rows, n), x, dy, weight) =
        (args.rows(X), args.values(X), args.exact_values(DY), args.values(WEIGHT));
    let [dx, terms @ ..]: [_; 4] = by_row(rows, |row| {
        let (x, dy, mut dx) = (&x[row * n..][..n], &dy[row * n..][..n], vec![exact(0.0); n]);
        let [cube, square, linear] = normalized(x, args.scalar(EPS)).map(|(exponent, rho, unit)| {
            let terms = Vec::from_iter((0..n).map(|j| dy[j] * unit[j]));
            let (along, factor) = (mean(terms.iter().copied()), rho * weight[3 - exponent] * exponent as f64);
            (0..n)
                .for_each(|j| dx[j] = dx[j] + factor * power(x[j], exponent - 1) * (dy[j] - unit[j] * along));
            terms
        });
        [dx, cube, square, linear]
    });
    let total = |terms| repeated_sum(terms, args.repeats(X, 0));
    Expected::default().near(DX, dx).near(DWEIGHT, terms.map(total).into()).near(DBIAS, vec![total(dy)])
}

fn cases(op: &'static OpDef) -> Vec<Case> {
    let shared =
        |dtype, width| by_rule::case(op, &Rows::named("shared-row", Quick, tensor(dtype, &[2, width])));
    let special = [
        shared(Bf16, 16384),
        shared(F32, 9000).map(op.slots()[0], |x| x.offset(1)),
        by_rule::special(op, "sixth-powers-overflow", |x| x.normal(0.0, 1e8)),
        by_rule::special(op, "zeros", |x| x.with(0..300, 0.0)),
    ];
    by_rule::with_huge_case(op).into_iter().chain(special).collect()
}
