use std::collections::BTreeSet;

use kernary_core::DType::{self, Bf16, F16, F32, I32, I64};
use kernary_core::ops::{embedding as forward, embedding_backward as backward};
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::shapes::{PAST_2_POW_31, for_floats, pick};
use crate::Tier::{Full, Huge, Quick};
use crate::approx::{exact, repeated_sum, sum};
use crate::array::Array;
use crate::case::Case;
use crate::oracle::{Args, Expected, Want, by_row};
use crate::spec::Place::{Dense, Padded, Ragged, Shifted};
use crate::spec::{Fill, Spec, tensor};

pub(super) static FORWARD: OpSuite =
    OpSuite { op: &forward::OP, cases: forward_cases, oracle: forward_oracle };
pub(super) static BACKWARD: OpSuite =
    OpSuite { op: &backward::OP, cases: backward_cases, oracle: backward_oracle };

/// The entry that each index names, and the fault for the first that names none.
fn look_up(indices: &Array, entries: usize) -> (Vec<Option<usize>>, Expected) {
    let entry = |at| usize::try_from(indices.integer(at)).ok().filter(|&entry| entry < entries);
    let found: Vec<_> = (0..indices.len()).map(entry).collect();
    let fault = |at| Fault::new(FaultKind::Index, at as u64, indices.integer(at), entries as i64);
    let expected = Expected::default().faults(found.iter().position(Option::is_none).map(fault));
    (found, expected)
}

fn forward_oracle(args: &Args<'_>) -> Expected {
    use forward::*;
    let (table, (entries, width)) = (args.array(TABLE), args.rows(TABLE));
    let (found, expected) = look_up(args.array(INDICES), entries * args.repeats(TABLE, 0));
    let (mut y, bytes) = (Array::filled(table.dtype, &args.array(Y).shape, 0), width * table.dtype.size());
    for (at, entry) in found.into_iter().enumerate() {
        if let Some(entry) = entry {
            y.bytes[at * bytes..][..bytes].copy_from_slice(&table.bytes[entry % entries * bytes..][..bytes]);
        }
    }
    expected.want(Y, Want::Bits(y))
}

fn backward_oracle(args: &Args<'_>) -> Expected {
    use backward::*;
    let ((entries, width), dy, before) = (args.rows(DTABLE), args.values(DY), args.values(DTABLE));
    let (blocks, repeats) = (args.repeats(DTABLE, 0), args.repeats(DY, 0));
    let (found, mut expected) = look_up(args.array(INDICES), entries * blocks);
    let block = |number: usize| {
        let mut uses = vec![Vec::new(); entries];
        let places = found.iter().enumerate().filter_map(|(at, entry)| Some((at, (*entry)?)));
        places.filter(|(_, entry)| entry / entries == number).for_each(|(at, e)| uses[e % entries].push(at));
        let [rows] = by_row(entries, |entry| {
            let element = |column| {
                let held = args.flag(ACCUMULATE).then(|| exact(before[entry * width + column]));
                let terms = uses[entry].iter().map(|at| exact(dy[at * width + column]));
                match repeats {
                    1 => sum(terms.chain(held)),
                    _ => repeated_sum(terms, repeats) + held.unwrap_or_default(),
                }
            };
            [(0..width).map(element).collect()]
        });
        rows
    };
    if blocks == 1 {
        return expected.near(DTABLE, block(0));
    }
    let used: BTreeSet<_> = found.iter().flatten().map(|entry| entry / entries).collect();
    expected.odd_blocks = used.into_iter().map(|number| (number, Want::Near(block(number)))).collect();
    // No index reaches the block after the last.
    expected.near(DTABLE, block(blocks))
}

/// Cases from a turn, the table, the indices and a row for each index.
fn cases(case: impl Fn(usize, Spec, Spec, Spec) -> Case) -> Vec<Case> {
    let case = |turn, dtype: DType, table: [usize; 2], indices: Spec, place| {
        let rows = tensor(dtype, &[indices.layout.shape(), &table[1..]].concat());
        case(turn, tensor(dtype, &table).placed(place), indices, rows.placed(place))
    };
    let sizes: &[(_, [usize; 2], &[usize], _)] = &[
        (Quick, [1, 1], &[], Dense),
        (Quick, [11, 7], &[40], Ragged),
        (Quick, [256, 128], &[2, 35], Dense),
        (Quick, [5, 275], &[300], Padded),
        (Quick, [9, 768], &[5], Shifted),
        (Quick, [700, 2], &[1100], Dense),
        (Full, [50257, 16], &[3000], Dense),
        (Full, [262_208, 2], &[40000], Dense),
        (Full, [3, 4], &[70000], Dense),
        (Full, [300, 4096], &[520], Padded),
        (Full, [4, 20001], &[9], Dense),
    ];
    let sized = for_floats(sizes).map(|(turn, dtype, &(tier, table, indices, place))| {
        let indices = tensor(pick(turn, DType::INDICES), indices).uniform(0.0, table[0] as f64);
        case(turn, dtype, table, indices.with([0], table[0] as f64 - 1.0), place).tier(tier)
    });
    let given = |dtype, indices: &[f64]| tensor(dtype, &[indices.len()]).values(indices);
    let special = [
        case(0, F32, [4, 8], given(I64, &[]), Dense).named("pitfall-empty"),
        case(1, F16, [4, 8], given(I64, &[]), Dense).named("pitfall-empty"),
        case(0, F32, [4, 0], given(I32, &[1.0, 3.0]), Dense).named("pitfall-empty"),
        case(0, F32, [4, 8], given(I32, &[1.0, 4.0, 3.0, -1.0]), Dense).named("bad-index"),
        case(1, Bf16, [4, 8], given(I64, &[1.0, -100.0, 3.0]), Dense).named("bad-index"),
        case(0, F16, [4, 8], given(I64, &[0.0, (1u64 << 32) as f64]), Dense).named("bad-index"),
        case(0, F32, [0, 8], given(I64, &[0.0]), Dense).named("bad-index"),
        case(0, F32, [4, 8], tensor(I32, &[3000]).values(&[2.0]).with(1700..3000, 9.0), Dense)
            .named("lowest-bad-row"),
        case(0, F32, [4, 8], given(I64, &[1.0, 3.0]).strides(&[2]), Dense).may_refuse(),
    ];
    sized.chain(special).collect()
}

fn forward_cases() -> Vec<Case> {
    use forward::*;
    let case =
        |_, table, indices, y| Case::new(&OP).tensor(TABLE, table).tensor(INDICES, indices).tensor(Y, y);
    let indices = tensor(I64, &[5]).values(&[524_288.0, 0.0, 262_144.0, 524_287.0, 1.0]);
    let huge = [4096, 4099].map(|width| {
        let huge = case(0, tensor(Bf16, &[3, width]), indices.clone(), tensor(Bf16, &[5, width]));
        huge.tiled(&[TABLE, INDICES, Y], PAST_2_POW_31).named("pitfall-32-bit-offset").tier(Huge)
    });
    [cases(case), huge.into()].concat()
}

fn backward_cases() -> Vec<Case> {
    use backward::*;
    let case = |turn, table: Spec, indices, dy: Spec| {
        let (layout, dtype) = (table.layout, pick(turn, &[dy.layout.dtype(), dy.layout.dtype(), F32]));
        let dtable = tensor(dtype, layout.shape()).strides(layout.strides()).offset(table.offset);
        let case = Case::new(&OP).tensor(DY, dy).tensor(INDICES, indices);
        match turn % 2 {
            0 => case.tensor(DTABLE, dtable.fill(Fill::Poison)),
            _ => case.tensor(DTABLE, dtable).flag(ACCUMULATE),
        }
    };
    let rows = |count| tensor(Bf16, &[count, 4096]);
    let indices = |values: &[f64]| tensor(I64, &[values.len()]).values(values);
    // Small integers keep a sum of equal rows exact, however long it is.
    let whole_numbers = rows(3).values(&[1.0, -2.0, 3.0, 0.0, -1.0]);
    let huge = [
        case(0, rows(3), indices(&[524_288.0, 262_144.0, 524_288.0, 524_286.0]), rows(4))
            .tiled(&[DTABLE], PAST_2_POW_31),
        case(2, rows(4), indices(&[3.0, 0.0, 1.0]), whole_numbers).tiled(&[DY, INDICES], PAST_2_POW_31),
    ];
    [cases(case), huge.map(|case| case.named("pitfall-32-bit-offset").tier(Huge)).into()].concat()
}
