use kernary_core::DType::{self, Bf16, F16, F32};
use kernary_core::backend::Slot;
use kernary_core::ops::rope::*;

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, pick, sweep};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::Approx;
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::{Spec, tensor};

pub(super) static SUITE: OpSuite = OpSuite { op: &OP, cases, oracle };

fn rotated(args: &Args<'_>, slot: Slot) -> Vec<Approx> {
    let (x, cos, sin) = (args.exact_values(slot), args.values(COS), args.values(SIN));
    let ((rows, dim), (angles, entries), shape) = (args.rows(slot), args.rows(COS), &args.array(slot).shape);
    let (heads, seq, is_interleaved) = (shape[1], shape[2], args.flag(INTERLEAVED));
    let pairs = if args.flag(LANE_TABLES) { entries / 2 } else { entries };
    let [y] = by_row(rows, |row| {
        let (mut head, table) =
            (x[row * dim..][..dim].to_vec(), (row / (heads * seq) * seq + row % seq) % angles);
        for pair in 0..pairs {
            let (first, second) =
                if is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
            let [i, j] = if args.flag(LANE_TABLES) { [first, second] } else { [pair; 2] }
                .map(|at| table * entries + at);
            let (a, b) = (head[first], head[second]);
            (head[first], head[second]) = match args.flag(BACKWARD) {
                false => (a * cos[i] - b * sin[i], a * sin[j] + b * cos[j]),
                true => (a * cos[i] + b * sin[j], b * cos[j] - a * sin[i]),
            };
        }
        [head]
    });
    y
}

fn oracle(args: &Args<'_>) -> Expected {
    let flows = [(Q, Q_OUT), (Q_IN_PLACE, Q_IN_PLACE), (K, K_OUT), (K_IN_PLACE, K_IN_PLACE)];
    let given = flows.into_iter().filter(|(from, _)| args.has(*from));
    given.fold(Expected::default(), |expected, (from, to)| expected.near(to, rotated(args, from)))
}

/// How the queries and keys lie in memory.
#[derive(Clone, Copy)]
enum Order {
    HeadsFirst,
    PositionsFirst,
    /// As parts of the output of one projection: queries, keys and values for each position.
    Fused,
    /// `HeadsFirst`, one element past an aligned address.
    Shifted,
}

/// The size is batch, query heads, key heads, positions, lanes and pairs. With no key heads there are no keys.
fn case(
    turn: usize,
    dtype: DType,
    [batch, queries, keys, seq, dim, pairs]: [usize; 6],
    order: Order,
) -> Case {
    let heads = |count: usize, first: usize| {
        let dense = tensor(dtype, &[batch, count, seq, dim]);
        let by_position = |all: usize| dense.clone().strides(&[seq * all * dim, dim, all * dim, 1]);
        match order {
            Order::HeadsFirst => dense,
            Order::PositionsFirst => by_position(count),
            Order::Fused => by_position(queries + 2 * keys).offset(first * dim),
            Order::Shifted => dense.offset(1),
        }
    };
    let operand = |case: Case, [input, output, in_place]: [Slot; 3], spec: Spec, is_in_place| match order {
        _ if is_in_place => case.tensor(in_place, spec),
        Order::Fused => case.tensor(output, tensor(dtype, spec.layout.shape())).tensor(input, spec),
        _ => case.tensor(output, spec.clone()).tensor(input, spec),
    };
    let case = operand(Case::new(&OP), [Q, Q_OUT, Q_IN_PLACE], heads(queries, 0), matches!(turn % 5, 2 | 4));
    let case = case.when(keys > 0, |case| {
        operand(case, [K, K_OUT, K_IN_PLACE], heads(keys, queries), matches!(turn % 5, 2 | 3))
    });

    let shape = [pick(turn, &[1, batch, batch]), seq, pairs];
    let table = tensor(pick(turn / 2, &[dtype, F32]), &shape).uniform(-1.0, 1.0);
    // Hugging Face's tables hold each angle twice.
    let table = if turn % 4 == 1 { table.strides(&[seq * 2 * pairs, 2 * pairs, 1]) } else { table };
    let case = case.tensor(COS, table.clone()).tensor(SIN, table);
    case.when(matches!(turn % 7, 2 | 3 | 5), |case| case.flag(INTERLEAVED))
        .when(turn % 3 == 1, |case| case.flag(BACKWARD))
}

fn cases() -> Vec<Case> {
    use Order::*;
    let sizes = [
        (Quick, ([2, 3, 1, 5, 24, 12], HeadsFirst)),
        (Quick, ([2, 4, 2, 7, 128, 64], PositionsFirst)),
        (Quick, ([2, 4, 2, 3, 64, 32], Fused)),
        (Quick, ([3, 2, 3, 5, 80, 16], PositionsFirst)),
        (Quick, ([2, 3, 1, 4, 80, 10], Fused)),
        (Quick, ([2, 2, 0, 9, 2, 1], Shifted)),
        (Full, ([2, 32, 8, 67, 128, 64], Fused)),
        (Full, ([2, 32, 8, 33, 128, 64], HeadsFirst)),
        (Full, ([1, 8, 1, 130, 256, 128], PositionsFirst)),
        (Full, ([2, 16, 16, 9, 256, 32], HeadsFirst)),
        (Full, ([3, 71, 1, 11, 64, 32], PositionsFirst)),
        (Full, ([2, 5, 2, 13, 80, 40], HeadsFirst)),
        (Full, ([2, 3, 2, 5, 128, 64], Shifted)),
        (Full, ([2, 3, 2, 5, 25, 7], Fused)),
        (Full, ([70, 4, 0, 1, 24, 12], PositionsFirst)),
        (Full, ([1, 2, 1, 3, 4100, 2049], HeadsFirst)),
    ];
    let sized =
        sweep(&sizes).map(|(turn, dtype, tier, &(size, order))| case(turn, dtype, size, order).tier(tier));
    let plain = |dtype, size| case(0, dtype, size, HeadsFirst);
    let table = |function: fn(f64) -> f64| tensor(F32, &[1, 2, 1]).values(&[257.0, 256.0].map(function));
    let small = [2, 3, 2, 5, 64, 32];
    let special = [
        plain(F32, [0, 2, 1, 3, 8, 4]).named("pitfall-empty"),
        plain(F16, [2, 0, 1, 3, 8, 4]).named("pitfall-empty"),
        plain(Bf16, [2, 2, 1, 0, 8, 4]).named("pitfall-empty").tier(Full),
        plain(Bf16, [2, 2, 1, 3, 8, 0]).named("no-pairs").tier(Full),
        plain(Bf16, [1, 1, 0, 2, 2, 1])
            .map(Q, |q| q.values(&[1.0, 0.0]))
            .tensor(COS, table(f64::cos))
            .tensor(SIN, table(f64::sin))
            .named("pitfall-position-257"),
        plain(F32, [1, 1, 1, 65536, 4, 2]).named("pitfall-many-rows").tier(Full),
        plain(F32, [81920, 1, 0, 1, 4, 2]).named("pitfall-many-rows").tier(Full),
        plain(F32, [1, 81920, 1, 1, 4, 2]).named("pitfall-many-rows").tier(Full),
        plain(Bf16, small).map(K_OUT, |k| k.offset(1)).named("pitfall-misaligned").tier(Full),
        plain(F16, small).map(SIN, |sin| sin.offset(1)).named("pitfall-misaligned").tier(Full),
        plain(F32, small)
            .map(Q, |q| q.strides(&[0, 0, 64, 1]))
            .named("pitfall-strided-gradient")
            .may_refuse(),
        plain(F32, small)
            .map(Q, |q| q.strides(&[1920, 640, 128, 2]))
            .named("pitfall-strided-gradient")
            .may_refuse(),
        plain(Bf16, [1, 3, 1, 32, 128, 64])
            .tiled(&[Q, Q_OUT, K, K_OUT], PAST_2_POW_31)
            .named("pitfall-32-bit-offset")
            .tier(Huge),
    ];
    // Each pairing in each direction, with whole vectors and with none.
    let by_lane =
        [(0, Quick), (1, Quick), (2, Quick), (10, Quick), (3, Full), (4, Full), (5, Full), (19, Full)].map(
            |(turn, tier)| {
                let size @ [batch, .., seq, _, pairs] = pick(turn, &[small, [2, 3, 1, 4, 25, 7], small]);
                let table = tensor(pick(turn, &[Bf16, F32]), &[pick(turn, &[1, batch]), seq, 2 * pairs])
                    .uniform(-1.0, 1.0);
                case(turn, Bf16, size, PositionsFirst)
                    .tensor(COS, table.clone())
                    .tensor(SIN, table)
                    .flag(LANE_TABLES)
                    .tier(tier)
            },
        );
    // These tables would also fit the call without the flag.
    let narrow = tensor(F32, &[1, 4, 8]).uniform(-1.0, 1.0);
    let narrow =
        case(0, Bf16, [2, 3, 1, 4, 16, 4], PositionsFirst).tensor(COS, narrow.clone()).tensor(SIN, narrow);
    sized.chain(special).chain(by_lane).chain([narrow.flag(LANE_TABLES)]).collect()
}
