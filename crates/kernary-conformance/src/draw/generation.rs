//! Attention, its cache, and the picking of tokens.

use kernary_core::DType::I32;
use kernary_core::ops::families::{Attention, Cache};
use kernary_core::ops::{argmax, batched_gemm, cached_attention, sample, top_k};

use super::rows::product_size;
use super::{Dice, Draft};
use crate::ops::grouped::by_columns;
use crate::ops::{self, attention, kv_cache};

/// The heads, those of the keys, and their width.
fn heads(dice: &Dice) -> [usize; 3] {
    let kv_heads = dice.within(1..3);
    [kv_heads * dice.pick(&[1, 1, 2, 5]), kv_heads, dice.width(256).clamp(1, 256)]
}

/// A length at which an oracle stays quick.
fn length(dice: &Dice, [heads, _, dim]: [usize; 3]) -> usize {
    dice.size((32 * dice.elements / heads / dim).isqrt().clamp(4, 300))
}

pub(super) fn attention(case: &mut Draft<'_>, dice: &Dice) {
    let (slots, dtype, shape @ [heads, kv_heads, dim]) =
        (Attention::of(case.op()), dice.float(), heads(dice));
    let (queries, keys) = (length(dice, shape), length(dice, shape));
    let mut drawn = attention::case(case.op(), dtype, [dice.size(3), heads, kv_heads, queries, keys, dim]);
    if dice.one_in(2) {
        let ranges = Vec::from_iter(
            (0..=queries / 20).map(|_| [0, 1].map(|end| dice.within(0..keys + 3) * (1 + end) / 2)),
        );
        drawn = attention::with_ranges(drawn, |sequence, query| {
            ranges[query / 20].map(|end| end as f64 - sequence as f64)
        });
    }
    case.vary(drawn.when(dice.one_in(3), |drawn| attention::with_sinks(drawn, dice.or_f32(dtype))));
    for slot in attention::heads_slots(case.op()).filter(|_| dice.one_in(4)) {
        case.case = case.case.clone().map(slot, |spec| dice.permuted(spec, 1));
    }
    case.scalar(slots.scale, &[0.05, 0.3]);
    case.scalar(slots.softcap, &[1.5, 30.0]);
    case.flag(slots.causal);
    if dice.one_in(3) {
        case.integer(slots.window, dice.within(1..keys + 2) as i64);
    }
}

pub(super) fn cache(case: &mut Draft<'_>, dice: &Dice) {
    let (slots, dtype, shape @ [heads, kv_heads, dim]) = (Cache::of(case.op()), dice.float(), heads(dice));
    let (tokens, room) = (if dice.one_in(2) { 1 } else { length(dice, shape) }, length(dice, shape));
    let lengths = Vec::from_iter(
        (0..dice.size(3)).map(|_| dice.within(0..room + 1 + usize::from(dice.one_in(8))) as f64),
    );
    let drawn = kv_cache::case(case.op(), dtype, [heads, kv_heads, tokens, tokens + room, dim], &lengths);
    case.vary(drawn.clone());
    if !dice.one_in(4) {
        case.vary(kv_cache::rotating(drawn, dice.or_f32(dtype), dice.pick(&[dim / 2, dim / 4])));
    }
    if case.has(&[slots.cos]) {
        case.flag(slots.interleaved);
    }
    if dice.one_in(3) {
        case.integer(slots.window, dice.within(1..room + 2) as i64);
    }
    if *case.op() == cached_attention::OP {
        case.scalar(cached_attention::SOFTCAP, &[1.5]);
        case.scalar(cached_attention::SCALE, &[0.05, 0.3]);
        case.maybe(cached_attention::SINKS, dice.dense(dice.or_f32(dtype), &[heads]).normal(2.0, 1.0));
    }
}

pub(super) fn ranking(case: &mut Draft<'_>, dice: &Dice) {
    let width = dice.width(dice.elements).max(1);
    let x = dice.rows(dice.float(), &[dice.folded(dice.count(width)), vec![width]].concat()).normal(0.0, 2.0);
    let per_row = &x.layout.shape()[..x.layout.shape().len() - 1];
    let indices = |shape: &[usize]| dice.dense(I32, shape);
    if *case.op() == top_k::OP {
        let shape = [per_row, &[dice.size(20).min(width)]].concat();
        case.tensor(top_k::INDICES, indices(&shape));
        case.maybe(top_k::VALUES, dice.dense(x.layout.dtype(), &shape));
        case.tensor(top_k::X, x);
    } else if *case.op() == sample::OP {
        case.tensor(sample::COUNTERS, indices(per_row).uniform(-9.0, 1e6));
        case.tensor(sample::TOKENS, indices(per_row));
        case.tensor(sample::LOGITS, x);
        for (slot, values) in [(sample::TOP_K, 1..60), (sample::SEED, 0..1 << 30)] {
            if dice.one_in(2) {
                case.integer(slot, dice.within(values) as i64);
            }
        }
        case.scalar(sample::TEMPERATURE, &[0.0, 0.6, 2.0]);
        case.scalar(sample::TOP_P, &[0.3, 0.9]);
    } else {
        case.tensor(argmax::INDICES, indices(per_row));
        case.tensor(argmax::X, x);
    }
}

pub(super) fn batched_gemm(case: &mut Draft<'_>, dice: &Dice) {
    use batched_gemm::*;
    let (dtype, [m, n, k]) = (dice.float(), product_size(dice));
    case.vary(ops::batched_gemm::case([dtype, dice.or_f32(dtype)], [dice.size(4), m, n, k]));
    let is_added = case.scalar(BETA, &[1.0, -0.5]);
    case.scalar(ALPHA, &[0.5]);
    let drawn = case.case.clone().when(is_added, |drawn| drawn.map(C, |c| c.normal(0.0, 5.0)));
    case.case = drawn.when(dice.one_in(2), |drawn| drawn.map(dice.pick(&[A, B, C]), by_columns));
}
