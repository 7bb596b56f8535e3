use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::ops::batched_gemm::*;

use super::OpSuite;
use super::grouped::by_columns;
use super::shapes::PAST_2_POW_31;
use crate::Tier::{Full, Huge};
use crate::approx::dot;
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, transposed};
use crate::spec::Place::Ragged;
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let &[batch, m, k] = &args.array(A).shape[..] else { unreachable!("a batch of matrices") };
    let (n, [a, b, c], [alpha, beta]) = (
        args.rows(B).1,
        [A, B, C].map(|slot| args.values(slot)),
        [ALPHA, BETA].map(|slot| args.scalar(slot)),
    );
    let columns = Vec::from_iter((0..batch).map(|matrix| transposed(&b[matrix * k * n..], k, n)));
    let [c] = by_row(batch * m, |row| {
        let element = |j: usize| {
            let product = alpha * dot(&a[row * k..][..k], &columns[row / m][j * k..][..k]);
            if beta.value == 0.0 { product } else { product + beta * c[row * n + j] }
        };
        [(0..n).map(element).collect()]
    });
    Expected::default().near(C, c)
}

pub(crate) fn case([data, result]: [DType; 2], [batch, m, n, k]: [usize; 4]) -> Case {
    (Case::new(&OP).tensor(A, tensor(data, &[batch, m, k])).tensor(B, tensor(data, &[batch, k, n])))
        .tensor(C, tensor(result, &[batch, m, n]).fill(Fill::Poison))
}

fn cases() -> Vec<Case> {
    vec![
        case([Bf16; 2], [3, 16, 24, 40]).map(B, by_columns).scalar(ALPHA, 0.5),
        case([F32; 2], [2, 5, 7, 3]).map(A, |a| a.placed(Ragged)).map(B, |b| b.strides(&[0, 7, 1])),
        case([F32; 2], [2, 5, 7, 3]).map(C, |c| c.normal(0.0, 5.0)).scalar(BETA, -2.0),
        case([F32; 2], [0, 5, 7, 3]).scalar(ALPHA, 2.0).named("pitfall-empty"),
        case([F32; 2], [2, 5, 7, 0]).named("pitfall-empty"),
        case([F16, F32], [40, 70, 33, 64]).map(C, by_columns).tier(Full),
        case([Bf16; 2], [3, 64, 8, 64])
            .tiled(&[A, B, C], PAST_2_POW_31)
            .may_refuse()
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ]
}
