//! Extending a cache. Synapse's scatters promise no order, so every position of the cache picks its old row or a new
//! one.

use kernary_core::FaultKind;
use kernary_core::backend::Slot;
use kernary_core::ops::kv_append::*;

use super::{OpGraph, countable};
use crate::graph::{Float, Int, Mask};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 1] {
    let graph = OpGraph::new("kv_append/elementary", &OP, OP.slots_through(WINDOW), append);
    [graph.only_if(|p| countable(K, "rows", p.layout(K).shape()[..3].iter().product()))]
}

/// Which sequences have room, as `[batch, 1]`, and their lengths, with 0 for the others.
fn lengths<'g>(s: &'g Step<'_>) -> (Mask<'g>, Int<'g>) {
    let (op, lengths) = (Arguments(s.p), s.integers(LENGTHS));
    let has_room = lengths.is_below(op.length_limit());
    (has_room.column(), has_room.select(lengths.low, 0).column())
}

/// The new rows of `slot`, at the positions of `[batch, tokens]`.
fn rotated<'g>(s: &'g Step<'_>, slot: Slot, positions: Int<'g>) -> Float<'g> {
    let (op, shape) = (Arguments(s.p), s.region(slot).shape());
    let (x, pairs) = (s.floats(slot, &shape), op.pairs());
    if pairs == 0 || slot == V || shape[2] > op.capacity() {
        return x;
    }
    let (axis, inner, half) =
        if op.interleaved() { (4, [pairs, 2], [pairs, 1]) } else { (3, [2, pairs], [1, pairs]) };
    let angles = [shape[0], 1, shape[2], half[0], half[1]];
    let [cos, sin] = [COS, SIN].map(|table| s.matrix(table).gather(positions.flat()).reshape(&angles));
    let front = x.slice(3, 0..2 * pairs);
    let [a, b] = [0..1, 1..2].map(|side| front.reshape(&[&shape[..3], &inner].concat()).slice(axis, side));
    let turned = Float::concat(axis, &[a * cos - b * sin, b * cos + a * sin]).reshape(&front.shape());
    Float::concat(3, &[turned, x.slice(3, 2 * pairs..shape[3])])
}

fn append(s: &Step<'_>) {
    let (op, shape) = (Arguments(s.p), s.region(K_CACHE).shape());
    let ([batch, kv_heads, capacity, dim], tokens) =
        (std::array::from_fn(|axis| shape[axis]), op.q().shape()[2]);
    for (new, cache) in [(K, K_CACHE), (V, V_CACHE)].into_iter().filter(|_| tokens > 0) {
        s.earlier(|s| {
            let (has_room, lengths) = lengths(s);
            let rows = rotated(s, new, lengths + s.range(tokens)).reshape(&[batch * kv_heads * tokens, dim]);
            let token = (s.range(capacity) - lengths).reshape(&[batch, 1, capacity, 1]);
            let is_new = has_room.reshape(&[batch, 1, 1, 1]) & token.greater(-1) & token.less(tokens as i32);
            let source = (s.range(batch * kv_heads) * tokens as i32).reshape(&[batch, kv_heads, 1, 1])
                + is_new.select(token, 0);
            s.write(
                cache,
                is_new.select(rows.gather(source.flat()).reshape(&shape), s.floats(cache, &shape)),
            );
        });
    }
    let (has_room, lengths) = lengths(s);
    s.report_value(FaultKind::Length, !has_room.flat(), s.integers(LENGTHS), op.length_limit());
    let positions = lengths + s.range(tokens);
    s.write(Q_OUT, has_room.reshape(&[batch, 1, 1, 1]).select(rotated(s, Q, positions), 0.0));
    let ends = has_room.select(positions + 1, 0).reshape(&[batch, tokens, 1]);
    let firsts = (ends - op.window().min(i32::MAX.into()) as i32).at_least(0);
    s.put(&s.region(KEY_RANGES), Int::concat(2, &[firsts, ends]).raw());
}
