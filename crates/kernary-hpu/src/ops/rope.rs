//! Rotary position embedding.

use kernary_core::backend::Slot;
use kernary_core::ops::rope::*;

use super::{OpGraph, countable};
use crate::graph::{Float, fused};
use crate::program::Step;

const LANES: usize = 3;

pub(super) fn graphs() -> [OpGraph; 2] {
    const FUSED: &[Slot] = &[Q, Q_OUT, Q_IN_PLACE, K, K_OUT, K_IN_PLACE, COS, SIN, BACKWARD];
    [
        OpGraph::new("rope/fused", &OP, FUSED, |s| rope(s, true))
            .only_if(|p| countable(COS, "rows", p.layout(COS).shape()[..2].iter().product())),
        OpGraph::new("rope/elementary", &OP, OP.slots_through(LANE_TABLES), |s| rope(s, false)),
    ]
}

fn rope(s: &Step<'_>, is_fused: bool) {
    let mut tables = s.region(COS).shape();
    tables.insert(1, 1);
    let (cos, sin, turned) = (s.floats(COS, &tables), s.floats(SIN, &tables), 2 * Arguments(s.p).pairs());
    let sin = if s.flag(BACKWARD) { -sin } else { sin };
    let flows = [(Q, Q_OUT), (Q_IN_PLACE, Q_IN_PLACE), (K, K_OUT), (K_IN_PLACE, K_IN_PLACE)];
    for (from, to) in flows.into_iter().filter(|&(from, _)| s.p.has(from)) {
        let shape = s.region(from).shape();
        let x = s.floats(from, &shape);
        let (front, rest) = (x.slice(LANES, 0..turned), x.slice(LANES, turned..shape[LANES]));
        let front =
            if is_fused { fused::rotate_halves(front, cos, sin) } else { rotate(s, front, [cos, sin]) };
        s.write(to, Float::concat(LANES, &[front, rest]));
    }
}

/// The first and the second lane of each pair, along one more axis.
fn split<'g>(s: &Step<'_>, lanes: Float<'g>) -> (usize, [Float<'g>; 2]) {
    let (outer, pairs) = (&lanes.shape()[..LANES], Arguments(s.p).pairs());
    let (axis, inner) = if s.flag(INTERLEAVED) { (LANES + 1, [pairs, 2]) } else { (LANES, [2, pairs]) };
    (axis, [0..1, 1..2].map(|side| lanes.reshape(&[outer, &inner].concat()).slice(axis, side)))
}

fn rotate<'g>(s: &Step<'_>, x: Float<'g>, tables: [Float<'g>; 2]) -> Float<'g> {
    let (axis, [a, b]) = split(s, x);
    let [[cos_a, cos_b], [sin_a, sin_b]] = tables.map(|table| match s.flag(LANE_TABLES) {
        true => split(s, table).1,
        false => [table.reshape(&[&table.shape()[..LANES], &a.shape()[LANES..]].concat()); 2],
    });
    // The gradient takes the transposed matrix, in which the sines change places.
    let (sin_a, sin_b) = if s.flag(BACKWARD) { (sin_b, sin_a) } else { (sin_a, sin_b) };
    Float::concat(axis, &[a * cos_a - b * sin_a, b * cos_b + a * sin_b]).reshape(&x.shape())
}
