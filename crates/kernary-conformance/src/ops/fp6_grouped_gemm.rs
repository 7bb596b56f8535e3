use kernary_core::DType::{self, Bf16, E2m3, E3m2, F16, F32, I32};
use kernary_core::backend::Slot;
use kernary_core::ops::fp6_gemm as single;
use kernary_core::ops::fp6_grouped_gemm::*;

use super::fp6::codes;
use super::fp6_weight::{Weight, product};
use super::grouped::{bad_ends, groups, last_rows, listed, taken};
use super::shapes::{PAST_2_POW_31, for_floats, pick};
use super::{OpSuite, fp6_gemm};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::exact;
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::{Padded, Ragged};
use crate::spec::{Fill, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn oracle(args: &Args<'_>) -> Expected {
    let ((a, rows), n, weight) = (taken(args, A, A_ROWS), args.rows(C).1, Weight::of(args, WEIGHT, SCALES));
    let ([held, k], groups) = (weight.shape, groups(args, rows));
    let (bias, weights) =
        (args.values_or(BIAS, 0.0, held), Vec::from_iter((0..held).map(|row| weight.row(row))));
    let [c] = by_row(rows, |row| match groups.iter().position(|rows| rows.contains(&row)) {
        Some(group) => [(group * n..(group + 1) * n)
            .map(|at| {
                product(&a[row * k..][..k], &weights[at % held], weight.scales[at % held], bias[at % held])
            })
            .collect()],
        None => [vec![exact(0.0); n]],
    });
    Expected::default().near(C, c).faults(bad_ends(args, rows))
}

/// Sets a weight of random codes, whose products with standard normal rows are of the order of 1.
pub(crate) fn with_weight(
    case: Case,
    [weight, scales]: [Slot; 2],
    (format, in_blocks): (DType, bool),
    [n, k]: [usize; 2],
) -> Case {
    let scale = 0.25 / (k.max(1) as f64).sqrt();
    if in_blocks {
        let least = 125.0 + scale.log2();
        return case.tensor(weight, codes(format, [n, k]).packed_with(Fill::Uniform(least, least + 3.0)));
    }
    case.tensor(weight, codes(format, [n, k]).packed())
        .tensor(scales, tensor(F32, &[n]).uniform(scale / 4.0, scale))
}

/// The bits of `form` choose: block scales; to gather `a`; a bias; e2m3.
fn case(form: usize, dtype: DType, ends: &[f64], [rows, n, k]: [usize; 3]) -> Case {
    const HEIGHT: usize = 11;
    let has = |bit: usize| form >> bit & 1 == 1;
    with_weight(
        Case::new(&OP),
        [WEIGHT, SCALES],
        (pick(form / 8, &[E3m2, E2m3]), has(0)),
        [ends.len() * n, k],
    )
    .tensor(A, tensor(dtype, &[if has(1) { HEIGHT } else { rows }, k]))
    .tensor(ENDS, tensor(I32, &[ends.len()]).values(ends))
    .tensor(C, tensor(dtype, &[rows, n]))
    .when(has(1), |case| case.tensor(A_ROWS, listed(&[rows], HEIGHT)))
    .when(has(2), |case| case.tensor(BIAS, tensor(dtype, &[ends.len(), n])))
}

fn cases() -> Vec<Case> {
    // Some groups are empty, one has one row, one has several pieces, and the last rows are in none.
    const FEW: &[f64] = &[0.0, 17.0, 17.0, 18.0, 20.0];
    let many =
        |count: u32, divisor| Vec::from_iter((1..=count).map(|group| f64::from(group * group / divisor)));
    let (sparse, crowded) = (many(70, 400), many(150, 60));
    let sizes: &[(_, &[f64], _)] = &[
        (Quick, FEW, [23, 80, 264]),
        (Quick, &[70.0, 71.0, 90.0], [93, 48, 72]),
        (Quick, &[3.0, 4.0, 9.0], [9, 7, 67]),
        (Full, &[1.0], [1, 16, 1]),
        (Full, &sparse, [12, 16, 776]),
        (Full, &crowded, [380, 240, 24]),
        (Full, &[9.0, 30.0, 31.0], [31, 144, 520]),
        (Full, &[5.0, 45.0, 50.0], [60, 144, 904]),
        (Full, &[130.0, 131.0, 900.0], [1000, 144, 456]),
    ];
    let sized = for_floats(sizes).flat_map(|(turn, dtype, &(tier, ends, size))| {
        [turn * 6 % 16, 15 - turn * 6 % 16].map(|form| case(form, dtype, ends, size).tier(tier))
    });
    let small = |form, dtype| case(form, dtype, FEW, [23, 32, 72]);
    let placed = |case: Case, place| case.map(A, |a| a.placed(place)).map(C, |c| c.placed(place));
    let special = [
        small(7, Bf16).map(ENDS, |ends| ends.values(&[-5.0, 10.0, 4.0, 2e9, 7.0])).named("ends-out-of-order"),
        case(
            2,
            F16,
            &Vec::from_iter((0..100).map(|group| f64::from(group * 37 % 41 + group / 2 - 20))),
            [60, 16, 40],
        )
        .named("ends-out-of-order")
        .tier(Full),
        small(1, F16).map(A, |a| a.with([17 * 72, 21 * 72], f64::NAN)).named("nan-stays-in-its-row"),
        // Scales so far apart are applied to each block's sums.
        small(7, F16)
            .map(WEIGHT, |weight| weight.packed_with(Fill::Uniform(90.0, 125.0)))
            .named("far-apart-scales"),
        placed(small(15, Bf16), Ragged),
        placed(small(4, F16), Padded).tier(Full),
        case(5, F16, &[0.0, 0.0], [0, 16, 8]).named("pitfall-empty"),
        case(6, Bf16, &[], [5, 16, 8]).named("pitfall-empty").tier(Full),
        case(7, Bf16, &[2.0, 4.0], [5, 16, 0]).named("pitfall-empty").tier(Full),
        case(4, F32, &[2.0, 4.0], [5, 0, 8]).named("pitfall-empty").tier(Full),
    ];
    sized.chain(special).chain(values()).chain(huge()).collect()
}

/// Those of the single product, as one group, with the scales that keep a weight within f32.
fn values() -> impl Iterator<Item = Case> {
    let cases = fp6_gemm::values().into_iter().filter(|case| case.name != Some("extreme-magnitudes"));
    cases.enumerate().map(|(turn, of_one)| {
        let rows = of_one.specs_in(single::X).expect("the op requires it")[0].layout.shape()[0];
        let pairs = [(single::X, A), (single::WEIGHT, WEIGHT), (single::SCALES, SCALES), (single::Y, C)];
        let specs = pairs.into_iter().filter_map(|(from, to)| Some((to, of_one.specs_in(from)?[0].clone())));
        let tier = if of_one.name == Some("every-code") || turn % 5 == 0 { of_one.tier } else { Full };
        (specs.fold(Case { name: of_one.name, tier, ..Case::new(&OP) }, |case, (slot, spec)| {
            case.tensor(slot, spec)
        }))
        .tensor(ENDS, tensor(I32, &[1]).values(&[rows as f64]))
        .map(WEIGHT, |mut weight| {
            if let Some(Fill::Cycle(scales)) = &mut weight.block_scales {
                scales.iter_mut().for_each(|scale| *scale = scale.clamp(5.0, 250.0));
            }
            weight
        })
    })
}

fn huge() -> [Case; 3] {
    // Three matrices of 512 by 4096, so many times, take more than 2³² bytes once they are packed.
    const REPEATS: usize = 1025;
    let last_groups =
        tensor(I32, &[3 * REPEATS]).values(&[0.0]).with([3 * REPEATS - 2], 3.0).with([3 * REPEATS - 1], 8.0);
    [
        case(1, Bf16, &[0.0; 3], [8, 512, 4096]).tiled(&[WEIGHT], REPEATS).tensor(ENDS, last_groups),
        (case(3, Bf16, &[3.0, 8.0], [8, 16, 4096]).tensor(A, tensor(Bf16, &[3, 4096]).tiled(PAST_2_POW_31)))
            .map(A_ROWS, last_rows),
        case(0, F16, &[3.0 * PAST_2_POW_31 as f64], [3, 4096, 64]).tiled(&[A, C], PAST_2_POW_31),
    ]
    .map(|case| case.named("pitfall-32-bit-offset").tier(Huge))
}
