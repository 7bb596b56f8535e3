use kernary_core::DType::{self, Bf16, E4m3, E5m2, F16, F32};
use kernary_core::ops::linear::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, pick, single};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, dot};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{self, Dense, Padded, Ragged, Shifted};
use crate::spec::tensor;

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

/// The last place of a sum in FP8 tensor cores, as a share of it.
const SHORT_SUM: f64 = 1.0 / 8192.0;

/// A dot product in FP8 tensor cores, which keep their own sum for a `run` of terms. They cut each term to the last
/// place of the greatest, or of the sum so far.
pub(super) fn short_dot(a: &[f64], b: &[f64], run: usize) -> Approx {
    let magnitude = a.iter().zip(b).map(|(a, b)| (a * b).abs()).sum::<f64>();
    dot(a, b).widened(SHORT_SUM * (2.0 + (run as f64).sqrt() / 8.0) * magnitude)
}

fn oracle(args: &Args<'_>) -> Expected {
    let ((m, k), (n, _)) = (args.rows(X), args.rows(WEIGHT));
    let (x, weight) = (args.values(X), args.values(WEIGHT));
    let (bias, addend) = (args.values_or(BIAS, 0.0, n), args.values_or(ADDEND, 0.0, m * n));
    let factor = args.scalar(ALPHA) * args.single_or(X_SCALE, 1.0) * args.single_or(WEIGHT_SCALE, 1.0);
    let run = DType::FP8
        .contains(&args.dtype(X))
        .then(|| if args.flag(FAST_ACCUMULATION) { k } else { k.min(128) });
    let [y] = by_row(m, |i| {
        let element = |j: usize| {
            let (a, b) = (&x[i * k..][..k], &weight[j * k..][..k]);
            factor * run.map_or_else(|| dot(a, b), |run| short_dot(a, b, run)) + bias[j] + addend[i * n + j]
        };
        [(0..n).map(element).collect()]
    });
    Expected::default().near(Y, y)
}

/// The bits of `transposes` are for `x` and `weight`.
fn case([x, weight, y]: [DType; 3], [m, n, k]: [usize; 3], transposes: usize, place: Place) -> Case {
    let matrix = |dtype, rows, bit: usize| match transposes >> bit & 1 {
        0 => tensor(dtype, &[rows, k]).placed(place),
        _ => tensor(dtype, &[k, rows]).placed(place).transposed(),
    };
    let case = Case::new(&OP).tensor(X, matrix(x, m, 0)).tensor(WEIGHT, matrix(weight, n, 1));
    case.tensor(Y, tensor(y, &[m, n]).placed(place))
}

/// The bits of `terms` are for a bias and an addend.
fn with_terms(case: Case, terms: usize) -> Case {
    let y = case.specs_in(Y).expect("it is required")[0].layout;
    let bias = tensor(y.dtype(), &y.shape()[1..]);
    let case = case.when(terms & 1 == 1, |case| case.tensor(BIAS, bias));
    case.when(terms & 2 == 2, |case| case.tensor(ADDEND, tensor(y.dtype(), y.shape()).normal(0.0, 5.0)))
}

fn cases() -> Vec<Case> {
    let sizes = [
        (Quick, [1, 16, 32], Dense),
        (Quick, [37, 48, 144], Dense),
        (Quick, [64, 32, 48], Padded),
        (Quick, [5, 70, 33], Ragged),
        (Quick, [16, 24, 40], Shifted),
        (Full, [256, 384, 512], Dense),
        (Full, [301, 144, 1040], Padded),
        (Full, [16, 16, 8192], Dense),
    ];
    let floats = [[Bf16; 3], [F16; 3], [Bf16, Bf16, F32], [F32; 3]];
    let sized = sizes.into_iter().zip(0..).flat_map(|((tier, size, place), index)| {
        floats.into_iter().zip(index..).map(move |(dtypes, turn)| {
            let case = with_terms(case(dtypes, size, turn / 2, place), turn);
            case.when(turn % 3 == 0, |case| case.scalar(ALPHA, 0.22)).tier(tier)
        })
    });
    let formats = [[E4m3, E4m3, Bf16], [E5m2, E4m3, F32], [E4m3, E5m2, F16], [E5m2, E5m2, Bf16]];
    let scaled = sizes.into_iter().zip(0..).flat_map(|((tier, size, place), index)| {
        formats.into_iter().zip(index..).map(move |(dtypes, turn)| {
            let case = with_terms(case(dtypes, size, pick(turn, &[0, 0, 0, 0, 0, 0, 3]), place), turn);
            let case = case.when(turn % 3 > 0, |case| single(single(case, X_SCALE, 0.25), WEIGHT_SCALE, 3.0));
            let case = case.when(turn % 2 == 0, |case| case.flag(FAST_ACCUMULATION).scalar(ALPHA, -0.3));
            case.tier(tier).named("short-sums")
        })
    });
    let special = [
        // cuBLASLt has kernels that round the product before they add it.
        with_terms(case([Bf16; 3], [96, 280, 24], 0, Dense), 2).named("accumulates-in-f32"),
        with_terms(case([Bf16; 3], [512, 1024, 256], 2, Dense), 2).named("accumulates-in-f32").tier(Full),
        case([Bf16; 3], [8, 16, 8], 0, Dense).tensor(BIAS, tensor(F32, &[16])),
        with_terms(case([F16; 3], [3, 5, 0], 0, Dense), 3).named("pitfall-empty"),
        case([E4m3, E4m3, F32], [0, 16, 16], 0, Dense).named("pitfall-empty"),
    ];
    let huge = [([Bf16; 3], [3, 16, 4096]), ([E4m3, E4m3, Bf16], [3, 4096, 16])].map(|(dtypes, size)| {
        let case = with_terms(case(dtypes, size, 0, Dense), 3).tiled(&[X, Y, ADDEND], PAST_2_POW_31);
        case.named("pitfall-32-bit-offset").tier(Huge)
    });
    sized.chain(scaled).chain(special).chain(huge).collect()
}
