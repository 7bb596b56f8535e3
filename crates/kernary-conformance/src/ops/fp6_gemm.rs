use kernary_core::DType::{self, Bf16, E2m3, E3m2, F16, F32};
use kernary_core::ops::fp6_gemm::*;

use super::OpSuite;
use super::fp6::{code_values, codes};
use super::shapes::{for_floats, pick};
use crate::Tier::{Full, Quick};
use crate::approx::dot;
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let ((m, k), (n, _), values) = (args.rows(X), args.rows(WEIGHT), code_values(args.dtype(WEIGHT)));
    let (x, scales, bias) = (args.values(X), args.values(SCALES), args.values_or(BIAS, 0.0, n));
    let [by_channel] = by_row(n, |channel| {
        let codes = &args.array(WEIGHT).bytes[channel * k..][..k];
        let weight: Vec<_> = codes.iter().map(|&code| values[usize::from(code % 64)]).collect();
        [(0..m).map(|row| dot(&x[row * k..][..k], &weight) * scales[channel] + bias[channel]).collect()]
    });
    Expected::default().near(Y, (0..m * n).map(|at| by_channel[at % n * m + at / n]).collect())
}

fn case(dtype: DType, format: DType, [m, n, k]: [usize; 3]) -> Case {
    Case::new(&OP)
        .tensor(X, tensor(dtype, &[m, k]))
        .tensor(WEIGHT, codes(format, [n, k]).packed())
        .tensor(SCALES, tensor(F32, &[n]).uniform(0.001, 0.02))
        .tensor(Y, tensor(dtype, &[m, n]))
}

fn cases() -> Vec<Case> {
    let sizes = [
        (Quick, [1, 1, 1], Dense),
        (Quick, [3, 37, 129], Ragged),
        (Quick, [8, 256, 512], Dense),
        (Quick, [17, 37, 129], Padded),
        (Quick, [70, 40, 256], Dense),
        (Full, [1, 100, 3424], Dense),
        (Full, [9, 100, 3424], Shifted),
        (Full, [16, 256, 512], Padded),
        (Full, [33, 100, 3424], Padded),
        (Full, [33, 1, 1], Dense),
        (Full, [300, 256, 512], Dense),
        (Full, [300, 37, 129], Dense),
        (Full, [1, 4096, 4096], Dense),
        (Full, [16, 4096, 4096], Dense),
        (Full, [3, 520, 8192], Dense),
        (Full, [9, 520, 8192], Padded),
        (Full, [17, 520, 8192], Dense),
        (Full, [70, 520, 8192], Dense),
    ];
    let sized = for_floats(&sizes).map(|(turn, dtype, &(tier, size, place))| {
        let case = case(dtype, pick(turn, DType::FP6), size).tier(tier);
        let case = [X, Y].into_iter().fold(case, |case, slot| case.map(slot, |spec| spec.placed(place)));
        let bias = pick(turn, &[None, Some(dtype), Some(F32)])
            .map(|dtype| tensor(dtype, &[size[1]]).offset(turn % 2));
        bias.into_iter().fold(case, |case, bias| case.tensor(BIAS, bias))
    });
    // Row `i` of `x` picks column `i`, and the cycle of 65 puts every code in every column.
    let cycle: Vec<_> = (0..65).map(|code| f64::from(code % 64)).collect();
    let every_code = for_floats(DType::FP6).map(|(_, dtype, &format)| {
        case(dtype, format, [16, 65, 64])
            .map(X, |x| x.values(&[0.0]).with((0..16).map(|row| row * 68 + row % 4), 1.0))
            .map(WEIGHT, |weight| weight.values(&cycle))
            .map(SCALES, |scales| scales.values(&[1.0]))
            .named("every-code")
    });
    // Decoding by bit tricks leaves a power of two to be made up for, which must not overflow or underflow.
    let extremes =
        [(F16, 2e-7, 1e3), (F16, 2e4, 1e-4), (Bf16, 1e-30, 3e38), (Bf16, 1e33, 2e-38), (F32, 1e-30, 3e38)];
    let extremes = extremes.into_iter().flat_map(|(dtype, activation, scale)| {
        [E3m2, E2m3].map(|format| {
            case(dtype, format, [3, 32, 128])
                .map(X, |x| x.normal(0.0, activation))
                .map(SCALES, |scales| scales.values(&[scale]))
                .named("extreme-magnitudes")
        })
    });
    let small = || case(F16, E3m2, [3, 32, 128]);
    let special = [
        case(F16, E3m2, [2, 100, 3424]).named("pitfall-any-n-and-k"),
        case(F16, E3m2, [0, 8, 64]).named("pitfall-empty"),
        case(Bf16, E2m3, [2, 0, 64]).named("pitfall-empty"),
        case(F16, E3m2, [2, 8, 0]).tensor(BIAS, tensor(F16, &[8])).named("pitfall-empty"),
        case(F16, E3m2, [70000, 3, 8]).named("pitfall-many-rows").tier(Full),
        small()
            .map(SCALES, |scales| scales.fill(Fill::Magnitudes(1e-12, 1e6)).offset(1))
            .named("extreme-scales"),
        small().tensor(X, tensor(F16, &[2, 3, 128])).tensor(Y, tensor(F16, &[2, 3, 32])),
        small().map(X, |x| x.with([130], f64::NAN)).named("nan-stays-in-its-row"),
        small().map(Y, |y| y.placed(Ragged)),
        small().map(X, |x| x.strides(&[1, 3])).may_refuse(),
        small().map(WEIGHT, |weight| weight.offset(1)).may_refuse(),
    ];
    sized.chain(every_code).chain(extremes).chain(special).collect()
}
