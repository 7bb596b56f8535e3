//! GroupNorm, on data seen as `[samples, groups, channels of a group, positions]`.

use kernary_core::backend::Slot;
use kernary_core::ops::{group_norm, group_norm_backward};

use super::OpGraph;
use super::norm::Standardized;
use crate::graph::Float;
use crate::program::Step;

const WITHIN_A_GROUP: &[usize] = &[2, 3];
const WITHIN_A_CHANNEL: &[usize] = &[0, 3];

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        {
            use group_norm::*;
            OpGraph::new("group_norm/elementary", &OP, &[X, Y, WEIGHT, BIAS, GROUPS, EPS], forward)
        },
        {
            use group_norm_backward::*;
            let slots = &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, GROUPS, EPS];
            OpGraph::new("group_norm_backward/elementary", &OP, slots, backward)
        },
    ]
}

fn grouped(s: &Step<'_>, x: Slot, groups: Slot) -> [usize; 4] {
    let shape = s.region(x).shape();
    // Any number divides no channels.
    let groups = (s.p.integer(groups) as usize).min(shape[1].max(1));
    [shape[0], groups, shape[1] / groups, shape[2..].iter().product()]
}

fn per_channel<'g>(s: &'g Step<'_>, slot: Slot, [_, groups, channels, _]: [usize; 4]) -> Option<Float<'g>> {
    s.p.has(slot).then(|| s.floats(slot, &[1, groups, channels, 1]))
}

fn forward(s: &Step<'_>) {
    use group_norm::*;
    let shape = grouped(s, X, GROUPS);
    let unit = Standardized::new(s.floats(X, &shape), WITHIN_A_GROUP, s.epsilon(EPS)).unit;
    let weighted = per_channel(s, WEIGHT, shape).map_or(unit, |weight| unit * weight);
    s.write(Y, per_channel(s, BIAS, shape).map_or(weighted, |bias| weighted + bias));
}

fn backward(s: &Step<'_>) {
    use group_norm_backward::*;
    let shape = grouped(s, X, GROUPS);
    let (norm, dy) =
        (Standardized::new(s.floats(X, &shape), WITHIN_A_GROUP, s.epsilon(EPS)), s.floats(DY, &shape));
    s.write(DX, norm.gradient(per_channel(s, WEIGHT, shape).map_or(dy, |weight| dy * weight)));
    s.write(DWEIGHT, (dy * norm.unit).sum(WITHIN_A_CHANNEL));
    s.write(DBIAS, dy.sum(WITHIN_A_CHANNEL));
}
