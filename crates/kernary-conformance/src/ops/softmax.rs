use kernary_core::DType::{Bf16, F16, F32};
use kernary_core::ops::{softmax as forward, softmax_backward as backward};

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, Rows, SHARED_WIDTH, distribution_rows, pick, strided_gradients};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, exact, sum};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::{Place, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: forward_cases, oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: backward_cases, oracle: backward_oracle };

/// `L` and the probabilities.
pub(super) fn softmax(z: &[Approx]) -> (Approx, Vec<Approx>) {
    let higher = |a: Approx, b: Approx| if (b.value, b.error) > (a.value, a.error) { b } else { a };
    let top = z.iter().copied().fold(exact(f64::NEG_INFINITY), higher);
    let shares: Vec<_> =
        z.iter().map(|&z| if z.value == top.value { exact(1.0) } else { (z - top).exp() }).collect();
    let total = sum(shares.iter().copied());
    let lse = top + total.ln();
    // A kernel may take `exp(z − L)` instead, which inherits the error of `L`.
    let probability =
        |&share: &Approx| (share / total).widened(share.value / total.value * lse.error.min(0.5));
    (lse, shares.iter().map(probability).collect())
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let ((rows, n), x) = (args.rows(X), args.exact_values(X));
    let [y] = by_row(rows, |row| {
        let x = &x[row * n..][..n];
        [match softmax(x) {
            (lse, _) if !lse.value.is_finite() => vec![exact(f64::NAN); n],
            (lse, _) if args.flag(LOG) => x.iter().map(|&x| x - lse).collect(),
            (_, probabilities) => probabilities,
        }]
    });
    Expected::default().near(Y, y)
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let ((rows, n), y, dy) = (args.rows(Y), args.exact_values(Y), args.exact_values(DY));
    let [dx] = by_row(rows, |row| {
        let pairs = || y[row * n..][..n].iter().zip(&dy[row * n..]).map(|(&y, &dy)| (y, dy));
        if args.flag(LOG) {
            let total = sum(pairs().map(|(_, dy)| dy));
            return [pairs().map(|(y, dy)| dy - y.exp() * total).collect()];
        }
        let along = sum(pairs().map(|(y, dy)| y * dy));
        [pairs().map(|(y, dy)| y * (dy - along)).collect()]
    });
    Expected::default().near(DX, dx)
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let sized = distribution_rows().into_iter().map(|rows| {
        let level = pick(rows.turn, &[0.0, -20.0, 5.0]);
        let case =
            rows.case(&OP, X, &[Y]).map(X, |x| x.normal(level, 3.0).with(rows.row_ends(), level + 7.0));
        case.when((rows.turn + rows.width() / 1000) % 2 == 1, |case| case.flag(LOG))
    });
    let case = |name, dtype, width| Rows::named(name, Quick, tensor(dtype, &[3, width])).case(&OP, X, &[Y]);
    // Whole vectors, warps and blocks are masked, so that a running maximum starts at −∞; the last row entirely.
    let masked = |dtype, n: usize| {
        let positions = || (0..n - 9).chain((n..2 * n).step_by(3)).chain(2 * n..3 * n);
        case("masked", dtype, n).map(X, |x| x.with(positions(), f64::NEG_INFINITY))
    };
    let special = [
        Rows::named("shared-row", Quick, tensor(Bf16, &[1, SHARED_WIDTH])).case(&OP, X, &[Y]).flag(LOG),
        Rows::named("shared-row", Quick, tensor(Bf16, &[1, SHARED_WIDTH])).case(&OP, X, &[Y]),
        Rows::named("pitfall-32-bit-offset", Huge, tensor(Bf16, &[3, 8192]).tiled(PAST_2_POW_31.div_ceil(2)))
            .case(&OP, X, &[Y]),
        masked(F32, 280),
        masked(Bf16, 4099).flag(LOG),
        masked(F16, 128_256).tier(Full),
        masked(F32, 600_001).flag(LOG).tier(Full),
        case("nan-stays-in-its-row", F32, 280).map(X, |x| x.with([300], f64::NAN)),
        case("large-values", F32, 280).map(X, |x| x.with([5, 559], 1e30).with([7, 600], f32::MIN.into())),
        case("large-values", F16, 280)
            .map(X, |x| x.with([5, 559], 65504.0).with([7], -65504.0))
            .flag(LOG)
            .tier(Full),
        case("padding-lanes", F32, 275).map(X, |x| x.normal(-1000.0, 3.0)).tier(Full),
        case("pitfall-misaligned", Bf16, 4096).map(Y, |y| y.placed(Place::Ragged)).tier(Full),
        case("pitfall-misaligned", Bf16, 128_256).map(Y, |y| y.offset(1)).tier(Full),
        case("transposed", F32, 280).map(X, |x| x.strides(&[1, 3])).may_refuse(),
    ];
    sized.chain(special).collect()
}

fn backward_cases() -> Vec<Case> {
    use backward::*;
    let case = |rows: Rows| {
        let (case, even) = (rows.case(&OP, Y, &[DY, DX]), 1.0 / rows.width().max(1) as f64);
        match (rows.turn + rows.width() / 1000) % 2 {
            0 => case.map(Y, |y| y.uniform(0.0, even).with(rows.row_ends(), 0.5)),
            _ => case.map(Y, |y| y.normal(even.ln() - 1.0, 1.0).with(rows.row_ends(), -0.7)).flag(LOG),
        }
    };
    let plain = |turn, dtype| case(Rows::new(turn, tensor(dtype, &[3, 280])));
    let special = [
        plain(1, F32).map(Y, |y| y.with((0..800).step_by(3), f64::NEG_INFINITY)).named("masked"),
        plain(0, Bf16).map(DY, |dy| dy.placed(Place::Ragged)).tier(Full),
        plain(1, F16).map(DX, |dx| dx.offset(1)).tier(Full),
    ];
    let strided = strided_gradients(&case(Rows::new(0, tensor(F32, &[2, 4]))), DY);
    distribution_rows().into_iter().map(case).chain(special).chain(strided).collect()
}
