use kernary_core::DType::{self, Bf16, E2m3, E3m2, E4m3, F16, F32};
use kernary_core::ops::fp6_gemm::*;
use kernary_core::ops::fp6_pack::BLOCK;

use super::fp6::{PAST_2_POW_32_PACKED, codes};
use super::fp6_weight::{Weight, product};
use super::linear::short_dot;
use super::shapes::{PAST_2_POW_31, for_floats, pick};
use super::{OpSuite, mx};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{Approx, dot, round};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

/// A row in E4M3, and as integers of 8 bits.
fn in_8_bits(x: &[f64]) -> [Vec<f64>; 2] {
    let greatest = |values: &[f64]| values.iter().fold(0.0, |top: f64, value| top.max(value.abs()));
    let scale = (greatest(x) / 448.0).log2().ceil().max(-126.0).exp2();
    let integers = x.chunks(BLOCK).flat_map(|block| {
        let top = greatest(block).max(1e-30);
        block.iter().map(move |&value| {
            f64::from((value as f32 * (127.0 / top as f32)).round_ties_even()) * top / 127.0
        })
    });
    [x.iter().map(|value| round(value / scale, E4m3) * scale).collect(), integers.collect()]
}

/// Anything between the results that a kernel may give.
fn any_of(results: [Approx; 3]) -> Approx {
    let [low, high] = [-1.0, 1.0].map(|side| results.map(|it| it.value + side * it.error));
    Approx::between(low.into_iter().fold(low[0], f64::min), high.into_iter().fold(high[0], f64::max))
}

fn oracle(args: &Args<'_>) -> Expected {
    let ((m, k), packed) = (args.rows(X), Weight::of(args, WEIGHT, SCALES));
    let (n, scales) = (packed.shape[0], &packed.scales);
    let (x, bias) = (args.values(X), args.values_or(BIAS, 0.0, n));
    let (format, rule) = (args.choice(ACTIVATION_FORMAT), args.choice(ACTIVATION_SCALE_RULE));
    let x = Vec::from_iter(x.chunks(k.max(1)).flat_map(|row| mx::rounded(row, args.dtype(X), format, rule)));
    let rounded =
        args.flag(ROUND_ACTIVATIONS).then(|| Vec::from_iter((0..m).map(|row| in_8_bits(&x[row * k..][..k]))));
    let [by_channel] = by_row(n, |channel| {
        let weight = packed.row(channel);
        let result = |row: usize| {
            let x = &x[row * k..][..k];
            if let Some([codes, integers]) = rounded.as_ref().map(|rows| &rows[row]) {
                let sum = any_of([dot(x, &weight), short_dot(codes, &weight, k), dot(integers, &weight)]);
                return sum * scales[channel] + bias[channel];
            }
            product(x, &weight, scales[channel], bias[channel])
        };
        [(0..m).map(result).collect()]
    });
    Expected::default().near(Y, (0..m * n).map(|at| by_channel[at % n * m + at / n]).collect())
}

fn unscaled(dtype: DType, format: DType, [m, n, k]: [usize; 3]) -> Case {
    Case::new(&OP)
        .tensor(X, tensor(dtype, &[m, k]))
        .tensor(WEIGHT, codes(format, [n, k]).packed())
        .tensor(Y, tensor(dtype, &[m, n]))
}

fn per_channel(dtype: DType, format: DType, size: [usize; 3]) -> Case {
    unscaled(dtype, format, size).tensor(SCALES, tensor(F32, &[size[1]]).uniform(0.001, 0.02))
}

fn block_scaled(dtype: DType, format: DType, size: [usize; 3]) -> Case {
    with_block_scales(unscaled(dtype, format, size), Fill::Uniform(117.0, 122.0))
}

fn with_block_scales(case: Case, scales: Fill) -> Case {
    case.map(WEIGHT, |weight| weight.packed_with(scales.clone()))
}

/// The cases that are about the values of codes and scales.
pub(super) fn values() -> Vec<Case> {
    [per_channel_values(), exact_block_scales(), extreme_block_scales()].concat()
}

fn cases() -> Vec<Case> {
    let values = values();
    // Other kernels take many rows.
    let with_many_rows = values.iter().filter(|case| case.dtype() != Some(F32));
    let with_many_rows = with_many_rows.map(|case| case.clone().tiled(&[X, Y], 41).tier(Full)).collect();
    [
        shapes(per_channel),
        shapes(block_scaled),
        values,
        with_many_rows,
        rounding(),
        whole_instructions(),
        mx_activations(),
    ]
    .concat()
}

fn shapes(case: fn(DType, DType, [usize; 3]) -> Case) -> Vec<Case> {
    let sizes = [
        (Quick, [1, 1, 1], Dense),
        (Quick, [3, 37, 129], Ragged),
        (Quick, [8, 256, 512], Dense),
        (Quick, [17, 37, 129], Padded),
        (Quick, [70, 40, 256], Dense),
        (Quick, [101, 48, 136], Padded),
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
    let small = || case(F16, E3m2, [3, 32, 128]);
    // With one row of `x`, the channels are the first dimension of `y` too.
    let many_channels = |k, repeats| {
        let case = case(F16, E3m2, [1, 3, k]).tensor(X, tensor(F16, &[k])).tensor(Y, tensor(F16, &[3]));
        case.tensor(BIAS, tensor(F16, &[3])).tiled(&[WEIGHT, SCALES, BIAS, Y], repeats)
    };
    let many_tokens = |n, k| case(Bf16, E2m3, [3, n, k]).tiled(&[X, Y], PAST_2_POW_31);
    let huge = [many_channels(4096, PAST_2_POW_32_PACKED), many_tokens(16, 4096), many_tokens(4096, 64)]
        .map(|case| case.named("pitfall-32-bit-offset").tier(Huge));
    let special = [
        many_channels(136, 13).named("tiled").tier(Full),
        case(F16, E3m2, [2, 100, 3424]).named("pitfall-any-n-and-k"),
        case(F16, E3m2, [2, 16, 8192]).named("split-k"),
        case(F16, E3m2, [0, 8, 64]).named("pitfall-empty"),
        case(Bf16, E2m3, [2, 0, 64]).named("pitfall-empty"),
        case(F16, E3m2, [2, 8, 0]).tensor(BIAS, tensor(F16, &[8])).named("pitfall-empty"),
        case(F16, E3m2, [70000, 3, 8]).named("pitfall-many-rows").tier(Full),
        small().tensor(X, tensor(F16, &[2, 3, 128])).tensor(Y, tensor(F16, &[2, 3, 32])),
        small().map(X, |x| x.with([130], f64::NAN)).named("nan-stays-in-its-row"),
        case(Bf16, E2m3, [270, 16, 40]),
        small().map(Y, |y| y.placed(Ragged)),
        small().map(X, |x| x.strides(&[1, 3])).may_refuse(),
        small().map(WEIGHT, |weight| weight.offset(1)).may_refuse(),
    ];
    sized.chain(special).chain(huge).collect()
}

fn rounding() -> Vec<Case> {
    // Rows of `x` that both roundings leave as they are, so only the weight's widening can be off.
    let picks = |k: usize| {
        let ones = (0..k).map(move |column| column * k + column);
        move |x: Spec| x.values(&[0.0]).with(ones.clone(), 1.0)
    };
    let every_code = DType::FP6.iter().flat_map(|&format| {
        (7..14).map(move |span| {
            let scales = Fill::Cycle(vec![120.0, 120.0 - f64::from(span), 119.0, 121.0 - f64::from(span)]);
            let case = with_block_scales(unscaled(Bf16, format, [384, 32, 128]), scales);
            case.map(X, picks(128)).named("scales-at-the-span-of-e4m3").tier(Full)
        })
    });
    let cases = [
        block_scaled(Bf16, E2m3, [270, 16, 48]).map(X, |x| x.with([50], 300.0)),
        per_channel(F16, E3m2, [270, 16, 32]).tensor(BIAS, tensor(F16, &[16])),
        block_scaled(F32, E2m3, [3, 37, 129]),
        block_scaled(Bf16, E2m3, [1, 100, 3424]).tier(Full),
        block_scaled(Bf16, E2m3, [45, 70, 200])
            .map(X, |x| x.with([230], f64::NAN))
            .named("nan-stays-in-its-row")
            .tier(Full),
        block_scaled(Bf16, E2m3, [600, 272, 1040]).map(X, |x| x.fill(Fill::Magnitudes(1e-3, 1e3))).tier(Full),
        block_scaled(Bf16, E2m3, [3, 16, 4096])
            .tiled(&[X, Y], PAST_2_POW_31)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    // The check on first use falls back on these, so there is one for each variant of a kernel.
    let variants = [(Bf16, E2m3, Quick), (Bf16, E3m2, Full), (F16, E2m3, Full), (F16, E3m2, Full)]
        .map(|(dtype, format, tier)| block_scaled(dtype, format, [129, 32, 128]).tier(tier));
    cases.into_iter().chain(every_code).chain(variants).map(|case| case.flag(ROUND_ACTIVATIONS)).collect()
}

/// Those that are large enough for matrix units that take MXFP6 as it is.
fn whole_instructions() -> Vec<Case> {
    let cases = [(F16, E3m2, F16), (Bf16, E2m3, F32)].into_iter().flat_map(|(dtype, format, bias)| {
        let ragged = block_scaled(dtype, format, [133, 37, 272])
            .map(X, |x| x.placed(Padded).with((0..133).step_by(3).map(|row| row * 273), 40.0))
            .map(X, |x| x.with([300], f64::NAN))
            .map(Y, |y| y.placed(Ragged));
        [ragged.tensor(BIAS, tensor(bias, &[37])), block_scaled(dtype, format, [129, 150, 128])]
    });
    // Row `i` of `x` picks column `i`, and the cycles put every code in every column, under scales far apart.
    let every_code = DType::FP6.iter().flat_map(|&format| {
        [(0, 60), (85, 0), (170, -60)].map(|(least, exponent)| {
            let scales = Fill::Cycle(Vec::from_iter((least..least + 85).map(f64::from)));
            with_block_scales(unscaled(Bf16, format, [130, 64, 128]), scales)
                .map(X, |x| x.values(&[0.0]).with((0..128).map(|row| row * 129), 2f64.powi(exponent)))
                .map(WEIGHT, |weight| weight.values(&Vec::from_iter((0..129).map(|at| f64::from(at % 64)))))
        })
    });
    cases
        .chain(every_code)
        .map(|case| case.flag(ROUND_ACTIVATIONS).named("whole-instructions").tier(Full))
        .collect()
}

fn mx_activations() -> Vec<Case> {
    let in_format = |case: Case, format: DType| case.choice(ACTIVATION_FORMAT, format.name());
    let edges = for_floats(&mx::FORMATS).flat_map(|(turn, dtype, &(format, beyond, tie))| {
        // Blocks whose greatest value is at the edge of either rule, and whose others are every sort of tie.
        let block = |(index, top): (usize, f64)| {
            let others = (1..BLOCK)
                .map(move |i| beyond * (32 + i) as f64 / 64.0 * (-0.5f64).powi((1 + i * index % 19) as i32));
            [top].into_iter().chain(others).map(move |value| value / f64::from(1 << (1 + index % 3)))
        };
        let tops = [tie, -tie * 63.0 / 64.0, beyond / 2.0, beyond * 255.0 / 256.0].repeat(4);
        let x = Vec::from_iter(tops.into_iter().enumerate().flat_map(block));
        // The weight is the identity, so each result is one rounded value. In e2m3, code 8 means 1.
        let case = with_block_scales(unscaled(dtype, E2m3, [8, 64, 64]), Fill::Cycle(vec![127.0]))
            .map(WEIGHT, |weight| weight.values(&[0.0]).with((0..64).map(|row| row * 65), 8.0))
            .map(X, |spec| spec.values(&x))
            .named("ties-of-activations");
        let case = in_format(case, format);
        let tiers = if dtype == Bf16 { pick(turn, &[[Quick, Full], [Full, Quick]]) } else { [Full; 2] };
        [case.clone().tier(tiers[0]), case.choice(ACTIVATION_SCALE_RULE, "floor").tier(tiers[1])]
    });
    let small = |dtype| block_scaled(dtype, E3m2, [3, 32, 128]);
    let others = [
        per_channel(F16, E3m2, [3, 37, 129]).map(X, |x| x.placed(Ragged)).tensor(BIAS, tensor(F32, &[37])),
        small(F32).tensor(X, tensor(F32, &[2, 3, 128]).placed(Padded)).tensor(Y, tensor(F32, &[2, 3, 32])),
        small(Bf16)
            .map(X, |x| x.with([130], f64::NAN).with([300], f64::INFINITY))
            .named("nan-stays-in-its-row"),
        block_scaled(Bf16, E2m3, [0, 8, 64]).named("pitfall-empty"),
        block_scaled(Bf16, E2m3, [2, 8, 0]).named("pitfall-empty").tier(Full),
        small(Bf16)
            .map(X, |x| x.normal(0.0, 1e-30).with(0..BLOCK, 0.0))
            .named("extreme-magnitudes")
            .tier(Full),
        small(F32).map(X, |x| x.normal(0.0, 1e36)).named("extreme-magnitudes").tier(Full),
        small(F16).map(X, |x| x.normal(0.0, 2e-6)).named("extreme-magnitudes").tier(Full),
        block_scaled(Bf16, E2m3, [300, 32, 128]).flag(ROUND_ACTIVATIONS).tier(Full),
        block_scaled(Bf16, E2m3, [3, 16, 4096])
            .tiled(&[X, Y], PAST_2_POW_31)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    edges.chain(others.map(|case| in_format(case, E2m3))).collect()
}

fn per_channel_values() -> Vec<Case> {
    // Row `i` of `x` picks column `i`, and the cycle of 65 puts every code in every column.
    let cycle: Vec<_> = (0..65).map(|code| f64::from(code % 64)).collect();
    let every_code = for_floats(DType::FP6).map(|(_, dtype, &format)| {
        per_channel(dtype, format, [16, 80, 64])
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
            per_channel(dtype, format, [3, 32, 128])
                .map(X, |x| x.normal(0.0, activation))
                .map(SCALES, |scales| scales.values(&[scale]))
                .named("extreme-magnitudes")
        })
    });
    let spread = per_channel(F16, E3m2, [3, 32, 128])
        .map(SCALES, |scales| scales.fill(Fill::Magnitudes(1e-12, 1e6)).offset(1))
        .named("extreme-scales");
    every_code.chain(extremes).chain([spread]).collect()
}

/// Each row of `x` picks one column, with a power of two that brings the product into the range of its dtype as far
/// as one can.
fn exact_block_scales() -> Vec<Case> {
    let table = |[rows, columns]: [usize; 2], entry: &dyn Fn(usize, usize) -> f64| -> Vec<f64> {
        (0..rows * columns).map(|at| entry(at / columns, at % columns)).collect()
    };
    let cases = for_floats(DType::FP6).flat_map(|(_, dtype, &format)| {
        // For the lower half of the scales, and for the upper.
        let powers = if dtype == F16 { [15, -24] } else { [20, -20] }.map(|exponent| 2f64.powi(exponent));
        let scaled = |[m, n, k]: [usize; 3],
                      half_of_block: &dyn Fn(usize) -> usize,
                      scale: &dyn Fn(usize, usize) -> f64| {
            let pick = |row, column| match column == row * k / m {
                true => powers[half_of_block(column / BLOCK)],
                false => 0.0,
            };
            with_block_scales(unscaled(dtype, format, [m, n, k]), Fill::Cycle(table([n, k / BLOCK], scale)))
                .map(X, |x| x.values(&table([m, k], &pick)))
                .map(WEIGHT, |weight| {
                    weight.values(&table([n, k], &|row, column| ((row + column) % 64) as f64))
                })
        };
        let case = |size, half_of_block: &dyn Fn(usize) -> usize, step: usize| {
            scaled(size, half_of_block, &|row, block| {
                (half_of_block(block) * 127 + (row + block * step) % 128) as f64
            })
        };
        // Around the most that f16 can span, for kernels that apply the scales to the weights.
        let apart = |distance: usize| {
            let scale = |_, block| (120 - block * distance) as f64;
            scaled([8, 64, 64], &|_| 0, &scale).named("scales-at-the-span-of-f16").tier(Full)
        };
        [
            apart(22),
            apart(23),
            case([64, 128, 64], &|_| 0, 0).named("every-code-and-scale"),
            case([64, 128, 64], &|_| 1, 0).named("every-code-and-scale"),
            case([16, 128, 160], &|block| block % 2, 127).named("far-apart-scales"),
        ]
    });
    cases.collect()
}

fn extreme_block_scales() -> Vec<Case> {
    let extremes = [
        (F16, 2e-7, 134.0..139.0),
        (F16, 2e4, 108.0..114.0),
        (Bf16, 1e-30, 249.0..255.0),
        (Bf16, 1e33, 0.0..5.0),
        (F32, 1e-30, 249.0..255.0),
        (F32, 1e33, 0.0..5.0),
        (F16, 1.0, 90.0..130.0),
        (Bf16, 1.0, 60.0..200.0),
    ];
    let extremes = extremes.into_iter().flat_map(|(dtype, activation, scales)| {
        [E3m2, E2m3].map(|format| {
            with_block_scales(unscaled(dtype, format, [3, 32, 128]), Fill::Uniform(scales.start, scales.end))
                .map(X, |x| x.normal(0.0, activation))
                .named("extreme-magnitudes")
        })
    });
    // The scale of a block of zeros, of either sign, has no bearing on the other blocks of its row.
    let zero_blocks = [F16, Bf16].map(|dtype| {
        let zeros = |block: usize| {
            (0..32).flat_map(move |row| (0..BLOCK).map(move |i| row * 128 + block * BLOCK + i))
        };
        with_block_scales(unscaled(dtype, E3m2, [3, 32, 128]), Fill::Cycle(vec![120.0, 0.0, 254.0, 118.0]))
            .map(WEIGHT, |weight| weight.with(zeros(1), 0.0).with(zeros(2), 32.0).with(0..128, 0.0))
            .named("zero-blocks")
    });
    extremes.chain(zero_blocks).collect()
}
