//! Sums, products and plain activations.

use kernary_core::DType;
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::{
    add, column_sum, dropout_add, gelu, gelu_backward, multiply, multiply_backward, rescale, squared_relu,
    squared_relu_backward,
};
use rayon::prelude::*;

use super::gated::gelu_in;
use super::{OpSuite, by_rule};
use crate::approx::{Approx, exact};
use crate::case::Case;
use crate::oracle::{Args, Expected, column_sums};
use crate::spec::{Fill, tensor};

pub(super) static ADD: OpSuite = {
    use add::*;
    OpSuite {
        op: &OP,
        cases: || by_rule::with_huge_case(&OP),
        oracle: |args| Expected::default().near(Y, zip(args, [A, B], |a, b| exact(a) + b)),
    }
};
pub(super) static DROPOUT_ADD: OpSuite = {
    use dropout_add::*;
    let oracle = |args: &Args<'_>| {
        let (x, scale) = (args.values(X), args.scalar(SCALE));
        let (mask, addend) = (args.values_or(MASK, 1.0, x.len()), args.values_or(ADDEND, 0.0, x.len()));
        Expected::default()
            .near(Y, (0..x.len()).map(|at| product(x[at], mask[at]) * scale + addend[at]).collect())
    };
    OpSuite { op: &OP, cases: || by_rule::with_huge_case(&OP), oracle }
};
pub(super) static COLUMN_SUM: OpSuite = {
    use column_sum::*;
    let oracle = |args: &Args<'_>| {
        Expected::default().near(Y, column_sums(&args.exact_values(X), args.rows(X).1, args.repeats(X, 0)))
    };
    OpSuite { op: &OP, cases: || by_rule::with_huge_case(&OP), oracle }
};
pub(super) static RESCALE: OpSuite = {
    use rescale::*;
    let oracle = |args: &Args<'_>| {
        let factor = args.single_or(FACTOR, 1.0);
        Expected::default().near(X, zip(args, [X, X], |x, _| product(x, factor)))
    };
    let cases = || {
        let by_one = by_rule::special(&OP, "by-one", |x| x).map(FACTOR, |factor| factor.values(&[1.0]));
        let odd = by_one.clone().map(FACTOR, |factor| factor.values(&[-2.5]));
        let odd = odd.map(X, |_| tensor(DType::Bf16, &[3, 347])).named("odd");
        by_rule::with_huge_case(&OP).into_iter().chain([by_one, odd]).collect()
    };
    OpSuite { op: &OP, cases, oracle }
};
pub(super) static MULTIPLY: OpSuite = {
    use multiply::*;
    OpSuite {
        op: &OP,
        cases: || by_rule::with_huge_case(&OP),
        oracle: |args| Expected::default().near(Y, zip(args, [A, B], product)),
    }
};
pub(super) static MULTIPLY_BACKWARD: OpSuite = {
    use multiply_backward::*;
    let oracle = |args: &Args<'_>| {
        Expected::default().near(DA, zip(args, [DY, B], product)).near(DB, zip(args, [DY, A], product))
    };
    OpSuite { op: &OP, cases: || by_rule::with_huge_case(&OP), oracle }
};
pub(super) static GELU: OpSuite = {
    use gelu::*;
    let oracle = |args: &Args<'_>| {
        let form = gelu_in(args.choice(APPROXIMATE));
        Expected::default().near(Y, zip(args, [X, X], |x, _| form(x).0))
    };
    OpSuite { op: &OP, cases: || activation_cases(&OP, 1e30), oracle }
};
pub(super) static GELU_BACKWARD: OpSuite = {
    use gelu_backward::*;
    let oracle = |args: &Args<'_>| {
        let form = gelu_in(args.choice(APPROXIMATE));
        Expected::default().near(DX, zip(args, [X, DY], |x, dy| form(x).1 * dy))
    };
    OpSuite { op: &OP, cases: || activation_cases(&OP, 1e30), oracle }
};
pub(super) static SQUARED_RELU: OpSuite = {
    use squared_relu::*;
    let oracle =
        |args: &Args<'_>| Expected::default().near(Y, zip(args, [X, X], |x, _| product(relu(x), relu(x))));
    OpSuite { op: &OP, cases: || activation_cases(&OP, 1e15), oracle }
};
pub(super) static SQUARED_RELU_BACKWARD: OpSuite = {
    use squared_relu_backward::*;
    let oracle = |args: &Args<'_>| {
        Expected::default().near(DX, zip(args, [X, DY], |x, dy| product(2.0 * relu(x), dy)))
    };
    OpSuite { op: &OP, cases: || activation_cases(&OP, 1e15), oracle }
};

fn product(a: f64, b: f64) -> Approx {
    exact(a) * b
}

/// NaN stays.
fn relu(x: f64) -> f64 {
    if x < 0.0 { 0.0 } else { x }
}

fn zip(args: &Args<'_>, [a, b]: [Slot; 2], function: impl Fn(f64, f64) -> Approx + Sync) -> Vec<Approx> {
    (args.values(a), args.values(b)).into_par_iter().map(|(a, b)| function(a, b)).collect()
}

fn activation_cases(op: &'static OpDef, largest: f64) -> Vec<Case> {
    let extremes = by_rule::special(op, "saturation", |x| {
        x.fill(Fill::Magnitudes(1.0 / largest, largest)).with([3], f64::NAN)
    });
    by_rule::with_huge_case(op).into_iter().chain([extremes]).collect()
}
