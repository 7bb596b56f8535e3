use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::ops::gemm::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, for_floats, pick, single};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::dot;
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row, transposed};
use crate::spec::Place::{self, Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let ((m, k), (_, n)) = (args.rows(A), args.rows(B));
    let (a, b, c, alpha, beta) = (
        args.values(A),
        args.values(B),
        args.values(C),
        args.scalar(ALPHA) * args.single_or(DEVICE_ALPHA, 1.0),
        args.scalar(BETA),
    );
    let columns = transposed(&b, k, n);
    let [c] = by_row(m, |i| {
        let element = |j| {
            let product = alpha * dot(&a[i * k..][..k], &columns[j * k..][..k]);
            if beta.value == 0.0 { product } else { product + beta * c[i * n + j] }
        };
        [(0..n).map(element).collect()]
    });
    let mut expected = Expected::default().near(C, c);
    expected.scratch_budget = args.integer(SCRATCH_LIMIT).try_into().ok();
    expected
}

/// The bits of `transposes` are for `a`, `b` and `c`. With no `beta`, `c` starts as NaN.
fn case([data, result]: [DType; 2], [m, n, k]: [usize; 3], transposes: usize, place: Place) -> Case {
    let matrix = |dtype, rows, columns, bit: usize| match transposes >> bit & 1 {
        0 => tensor(dtype, &[rows, columns]).placed(place),
        _ => tensor(dtype, &[columns, rows]).placed(place).transposed(),
    };
    let c = matrix(result, m, n, 2).fill(Fill::Poison);
    Case::new(&OP).tensor(A, matrix(data, m, k, 0)).tensor(B, matrix(data, k, n, 1)).tensor(C, c)
}

fn accumulating(case: Case, alpha: f64, beta: f64) -> Case {
    case.map(C, |c| c.normal(0.0, 5.0)).scalar(ALPHA, alpha).scalar(BETA, beta)
}

fn cases() -> Vec<Case> {
    let sizes = [
        (Quick, [1, 1, 1], Dense),
        (Quick, [37, 19, 129], Dense),
        (Quick, [64, 48, 32], Padded),
        (Quick, [5, 70, 33], Ragged),
        (Quick, [16, 24, 40], Shifted),
        (Quick, [1, 33, 70], Padded),
        (Quick, [33, 1, 70], Ragged),
        (Quick, [9, 7, 1], Dense),
        (Full, [256, 384, 512], Dense),
        (Full, [300, 130, 1031], Padded),
        (Full, [8, 16, 20000], Dense),
        (Full, [70000, 3, 5], Dense),
    ];
    let sized = for_floats(&sizes).map(|(turn, dtype, &(tier, size, place))| {
        let case = case([dtype, pick(turn, &[dtype, dtype, F32])], size, turn, place).tier(tier);
        match turn % 5 {
            1 => accumulating(case, 1.0, 1.0),
            3 => accumulating(case, -0.3, 0.7),
            _ => case,
        }
    });
    let transposed = (0..8).map(|transposes| case([Bf16; 2], [24, 40, 56], transposes, Padded));
    let plain = |dtype, size| case([dtype; 2], size, 0, Dense);
    let special = [
        // A long, narrow product is what a library would split, with a workspace.
        plain(Bf16, [16, 16, 4096]).integer(SCRATCH_LIMIT, LEAST_SCRATCH_LIMIT).named("no-workspace"),
        single(plain(F16, [37, 24, 40]), DEVICE_ALPHA, -0.3),
        single(accumulating(case([F16, F32], [40, 19, 33], 1, Padded), 1.0, 1.0), DEVICE_ALPHA, 0.01),
        single(accumulating(case([Bf16; 2], [3, 5, 0], 0, Padded), 1.0, 0.5), DEVICE_ALPHA, 2.0)
            .named("pitfall-empty"),
        single(accumulating(plain(F32, [130, 70, 300]), 1.0, 0.7), DEVICE_ALPHA, 1e-9).tier(Full),
        // cuBLASLt has kernels for this that round the product before they add it.
        accumulating(plain(Bf16, [96, 280, 24]), 1.0, 1.0).named("accumulates-in-f32"),
        accumulating(case([F16; 2], [512, 1024, 256], 1, Dense), 1.0, 1.0)
            .named("accumulates-in-f32")
            .tier(Full),
        // Large enough for a backend to pad them.
        accumulating(case([F16; 2], [259, 257, 261], 1, Ragged), -0.3, 0.7).named("odd-sizes"),
        accumulating(case([Bf16; 2], [259, 257, 261], 1, Ragged), -0.3, 0.7).named("odd-sizes").tier(Full),
        plain(F32, [0, 4, 4]).named("pitfall-empty"),
        plain(F16, [4, 0, 4]).named("pitfall-empty"),
        plain(F32, [3, 5, 0]).named("pitfall-empty"),
        accumulating(case([Bf16; 2], [3, 5, 0], 0, Padded), 2.0, 0.5).named("pitfall-empty"),
        plain(F16, [8, 8, 4096])
            .map(A, |a| a.uniform(50.0, 100.0))
            .map(B, |b| b.uniform(50.0, 100.0))
            .scalar(ALPHA, 1e-4)
            .named("sums-overflow-f16"),
        plain(F32, [4, 6, 8]).map(A, |a| a.strides(&[16, 2])).may_refuse(),
        plain(F32, [4, 6, 8]).map(B, |b| b.strides(&[0, 1])).named("pitfall-strided-gradient").may_refuse(),
    ];
    let odd = (0..24).map(|turn| {
        let size = [[259, 264, 272], [264, 259, 272], [272, 264, 259]][turn / 8];
        case([F16, pick(turn, &[F16, F16, F32])], size, turn, Dense).named("odd-sizes").tier(Full)
    });
    let huge = [[3, 16, 4096], [3, 4096, 16]].map(|size| {
        plain(Bf16, size).tiled(&[A, C], PAST_2_POW_31).named("pitfall-32-bit-offset").tier(Huge)
    });
    sized.chain(transposed).chain(special).chain(odd).chain(huge).collect()
}
