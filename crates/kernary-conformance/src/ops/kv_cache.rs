//! The ops on a cache of keys and values.

use kernary_core::DType::{self, Bf16, F16, F32, I32};
use kernary_core::backend::{OpDef, Slot};
use kernary_core::ops::families::Cache;
use kernary_core::ops::{cached_attention, kv_append};
use kernary_core::{Fault, FaultKind};

use super::OpSuite;
use super::attention::{Scoring, by_token, dims};
use super::shapes::PAST_2_POW_31;
use crate::Tier::{Full, Huge};
use crate::approx::{Approx, exact};
use crate::case::Case;
use crate::oracle::{Args, Expected, by_row};
use crate::spec::Place::Ragged;
use crate::spec::{Fill, tensor};

type Put<'a> = dyn FnMut(usize, usize, usize, &[Approx]) + 'a;

pub(super) static APPEND: OpSuite =
    OpSuite { op: &kv_append::OP, cases: || cases(&kv_append::OP), oracle: append };
pub(super) static ATTEND: OpSuite =
    OpSuite { op: &cached_attention::OP, cases: || cases(&cached_attention::OP), oracle: attend };

/// The state after the new tokens have been stored.
struct Appended {
    q: Vec<Approx>,
    caches: [Vec<Approx>; 2],
    /// For each token of each sequence.
    ranges: Vec<[usize; 2]>,
    faults: Vec<Fault>,
}

impl Appended {
    fn new(args: &Args<'_>) -> Self {
        let slots = Cache::of(args.case.op);
        let ([batch, _, tokens, dim], capacity) = (dims(args, slots.q), dims(args, slots.k_cache)[2]);
        let (lengths, limit) = (args.integers(slots.lengths), (capacity as i64 + 1 - tokens as i64).max(0));
        let position = |sequence: usize, token| {
            (0..limit).contains(&lengths[sequence]).then(|| lengths[sequence] as usize + token)
        };
        let [cos, sin] = [slots.cos, slots.sin].map(|slot| args.values_or(slot, 0.0, 0));
        let (pairs, is_interleaved) = (cos.len() / capacity.max(1), args.flag(slots.interleaved));
        // Calls `put` with the head among those of all sequences, the token, its position and its row.
        let each_row = |slot: Slot, put: &mut Put<'_>| {
            let (heads, values) = (dims(args, slot)[1], args.exact_values(slot));
            for (at, given) in values.chunks_exact(dim.max(1)).enumerate() {
                let Some(position) = position(at / tokens / heads, at % tokens) else { continue };
                let mut row = given.to_vec();
                for pair in (0..pairs).filter(|_| slot != slots.v) {
                    let (a, b) = if is_interleaved { (2 * pair, 2 * pair + 1) } else { (pair, pair + pairs) };
                    let (cos, sin) = (cos[position * pairs + pair], sin[position * pairs + pair]);
                    (row[a], row[b]) = (given[a] * cos - given[b] * sin, given[b] * cos + given[a] * sin);
                }
                put(at / tokens, at % tokens, position, &row);
            }
        };
        let mut q = vec![exact(0.0); args.array(slots.q).len()];
        each_row(slots.q, &mut |head, token, _, row| {
            q[(head * tokens + token) * dim..][..dim].copy_from_slice(row)
        });
        let caches = [(slots.k, slots.k_cache), (slots.v, slots.v_cache)].map(|(new, cache)| {
            let mut cache = args.exact_values(cache);
            each_row(new, &mut |head, _, position, row| {
                cache[(head * capacity + position) * dim..][..dim].copy_from_slice(row)
            });
            cache
        });
        let window = args.integer(slots.window) as usize;
        let ends = (0..batch * tokens)
            .map(|at| position(at / tokens, at % tokens).map_or(0, |position| position + 1));
        let bad = (0..batch).filter(|&sequence| position(sequence, 0).is_none());
        let faults =
            bad.map(|sequence| Fault::new(FaultKind::Length, sequence as u64, lengths[sequence], limit));
        Self {
            q,
            caches,
            ranges: ends.map(|end| [end.saturating_sub(window), end]).collect(),
            faults: faults.take(1).collect(),
        }
    }

    fn expected(self, args: &Args<'_>) -> Expected {
        let (slots, [k, v]) = (Cache::of(args.case.op), self.caches);
        Expected::default().near(slots.k_cache, k).near(slots.v_cache, v).faults(self.faults)
    }
}

fn append(args: &Args<'_>) -> Expected {
    let state = Appended::new(args);
    let (q, ranges) =
        (state.q.clone(), state.ranges.as_flattened().iter().map(|&end| exact(end as f64)).collect());
    state.expected(args).near(kv_append::Q_OUT, q).near(kv_append::KEY_RANGES, ranges)
}

fn attend(args: &Args<'_>) -> Expected {
    use cached_attention::*;
    let (state, scoring) = (Appended::new(args), Scoring::new(args, [Q, SCALE, SOFTCAP]));
    let ([batch, heads, tokens, dim], [_, kv_heads, capacity, _]) = (dims(args, Q), dims(args, K_CACHE));
    let stored =
        |values: &Vec<Approx>| Vec::from_iter(values.iter().map(|value| value.rounded(args.dtype(Q))));
    let (q, [k, v]) = (stored(&state.q), state.caches.each_ref().map(stored));
    let [keys, values] = [&k, &v].map(|cache| Vec::from_iter(cache.iter().map(|it| it.value)));
    let sinks = args.values_or(SINKS, f64::NEG_INFINITY, heads);
    let [y] = by_row(batch * heads * tokens, |row| {
        let [first, end] = state.ranges[row / tokens / heads * tokens + row % tokens];
        let start = row / tokens / (heads / kv_heads) * capacity;
        let seen = (start + first) * dim..(start + end) * dim;
        // A key that may have been rounded either way moves its product by no more than this error of `q` does.
        let doubt = |lane: usize| {
            let of_lane = k[seen.clone()].iter().skip(lane).step_by(dim).filter(|key| key.value != 0.0);
            of_lane.map(|key| key.error / key.value.abs()).fold(0.0, f64::max)
        };
        let q = Vec::from_iter(
            q[row * dim..][..dim].iter().enumerate().map(|(lane, q)| q.widened(q.value.abs() * doubt(lane))),
        );
        let [y, _] = scoring.attend(&q, [&keys[seen.clone()], &values[seen]], sinks[row / tokens % heads]);
        [y]
    });
    state.expected(args).near(Y, y)
}

/// With the first of `lengths` for the first sequence, and so on.
pub(crate) fn case(
    op: &'static OpDef,
    dtype: DType,
    [heads, kv_heads, tokens, capacity, dim]: [usize; 5],
    lengths: &[f64],
) -> Case {
    let (slots, batch) = (Cache::of(op), lengths.len());
    let [q, new, cache] = [[heads, tokens], [kv_heads, tokens], [kv_heads, capacity]]
        .map(|[a, b]| tensor(dtype, &[batch, a, b, dim]));
    let case = (Case::new(op).tensor(slots.q, q.clone()).tensor(slots.k, new.clone()).tensor(slots.v, new))
        .tensor(slots.lengths, tensor(I32, &[batch]).values(lengths))
        .tensor(slots.k_cache, cache.clone())
        .tensor(slots.v_cache, cache);
    match *op == kv_append::OP {
        true => {
            case.tensor(kv_append::Q_OUT, q).tensor(kv_append::KEY_RANGES, tensor(I32, &[batch, tokens, 2]))
        }
        false => case.tensor(cached_attention::Y, q),
    }
}

pub(crate) fn rotating(case: Case, dtype: DType, pairs: usize) -> Case {
    let slots = Cache::of(case.op);
    let capacity = case.specs_in(slots.k_cache).expect("a required slot")[0].layout.shape()[2];
    let table = tensor(dtype, &[capacity, pairs]).fill(Fill::Uniform(-1.0, 1.0));
    case.tensor(slots.cos, table.clone()).tensor(slots.sin, table)
}

fn cases(op: &'static OpDef) -> Vec<Case> {
    let slots = Cache::of(op);
    let case = |dtype, size, lengths: &[f64]| case(op, dtype, size, lengths);
    let new = [slots.q, slots.k, slots.v];
    let options = |case: Case| {
        use cached_attention::*;
        case.when(*op == OP, |case| {
            case.scalar(SCALE, 0.2).scalar(SOFTCAP, 3.0).tensor(SINKS, tensor(F32, &[2]))
        })
    };
    let per_sequence =
        Vec::from_iter(op.slots().iter().copied().filter(|slot| ![slots.cos, slots.sin].contains(slot)));
    vec![
        new.into_iter()
            .fold(rotating(case(Bf16, [4, 1, 1, 260, 16], &[0.0, 259.0]), F32, 8), |case, slot| {
                case.map(slot, by_token)
            }),
        options(rotating(case(F32, [2, 2, 3, 9, 7], &[2.0, 6.0]), F32, 2))
            .map(slots.k, |k| k.placed(Ragged))
            .flag(slots.interleaved)
            .integer(slots.window, 4),
        case(Bf16, [4, 1, 1, 5, 16], &[1.0, 5.0, -1.0]).named("full-cache"),
        case(Bf16, [4, 1, 0, 5, 16], &[5.0]).named("pitfall-empty"),
        rotating(case(F16, [2, 1, 70, 100, 48], &[0.0, 30.0]), F16, 16).flag(slots.interleaved).tier(Full),
        rotating(case(Bf16, [8, 2, 130, 400, 128], &[201.0]), F32, 64).integer(slots.window, 150).tier(Full),
        rotating(case(F16, [6, 3, 2, 1, 8], &[0.0]), F32, 4).named("full-cache").tier(Full),
        (rotating(case(Bf16, [1, 1, 2, 64, 64], &[0.0, 62.0, 7.0]), F32, 32)
            .tiled(&per_sequence, PAST_2_POW_31))
        .named("pitfall-32-bit-offset")
        .tier(Huge),
    ]
}
