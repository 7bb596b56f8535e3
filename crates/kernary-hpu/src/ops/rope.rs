//! Rotary position embedding.

use kernary_core::backend::Slot;
use kernary_core::ops::rope::*;

use super::{OpGraph, countable};
use crate::graph::{Float, fused};
use crate::program::Step;

const LANES: usize = 3;

pub(super) fn graphs() -> [OpGraph; 2] {
    const SLOTS: &[Slot] = &[INTERLEAVED, Q, Q_OUT, Q_IN_PLACE, K, K_OUT, K_IN_PLACE, COS, SIN, BACKWARD];
    [
        OpGraph::new("rope/fused", &OP, &SLOTS[1..], |s| rope(s, true))
            .only_if(|p| countable(COS, "rows", p.layout(COS).shape()[..2].iter().product())),
        OpGraph::new("rope/elementary", &OP, SLOTS, |s| rope(s, false)),
    ]
}

fn rope(s: &Step<'_>, is_fused: bool) {
    let mut tables = s.region(COS).shape();
    tables.insert(1, 1);
    let (cos, sin, turned) = (s.floats(COS, &tables), s.floats(SIN, &tables), 2 * tables[LANES]);
    let sin = if s.flag(BACKWARD) { -sin } else { sin };
    let flows = [(Q, Q_OUT), (Q_IN_PLACE, Q_IN_PLACE), (K, K_OUT), (K_IN_PLACE, K_IN_PLACE)];
    for (from, to) in flows.into_iter().filter(|&(from, _)| s.p.has(from)) {
        let shape = s.region(from).shape();
        let x = s.floats(from, &shape);
        let (front, rest) = (x.slice(LANES, 0..turned), x.slice(LANES, turned..shape[LANES]));
        let front = if is_fused {
            fused::rotate_halves(front, cos, sin)
        } else if s.flag(INTERLEAVED) {
            let in_pairs = |x: Float<'_>, width| [&x.shape()[..LANES], &[turned / 2, width]].concat();
            let [cos, sin] = [cos, sin].map(|table| table.reshape(&in_pairs(table, 1)));
            rotate(front.reshape(&in_pairs(front, 2)), cos, sin).reshape(&front.shape())
        } else {
            rotate(front, cos, sin)
        };
        s.write(to, Float::concat(LANES, &[front, rest]));
    }
}

/// Turns the first half of the last axis with the second.
fn rotate<'g>(x: Float<'g>, cos: Float<'g>, sin: Float<'g>) -> Float<'g> {
    let axis = x.shape().len() - 1;
    let half = x.shape()[axis] / 2;
    let (a, b) = (x.slice(axis, 0..half), x.slice(axis, half..2 * half));
    Float::concat(axis, &[a * cos - b * sin, b * cos + a * sin])
}
