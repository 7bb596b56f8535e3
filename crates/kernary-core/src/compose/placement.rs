//! Where in scratch the temporaries of a program lie.

use std::cmp::Reverse;
use std::ops::Range;

use super::program::Whole;
use crate::Layout;

/// Temporaries start at multiples of this, which suits every vendor's GEMM.
pub(super) const ALIGNMENT: usize = 256;

/// Even an empty tensor takes room, so that its place lies in an allocation.
pub(super) fn size(layout: Layout) -> usize {
    layout.span_bytes().max(1).next_multiple_of(ALIGNMENT)
}

pub(super) struct Placement {
    /// For each tensor that is a temporary, its offset.
    pub offsets: Vec<usize>,
    /// For each step, where the temporaries that are then alive end.
    pub ends: Vec<usize>,
}

/// From the largest down, each temporary takes the lowest gap that is free throughout its lifetime.
pub(super) fn place(tensors: &[Whole], lifetimes: &[Range<usize>], steps: usize) -> Placement {
    let size = |position: usize| size(tensors[position].operand.layout);
    let is_needed =
        |&position: &usize| tensors[position].argument.is_none() && !lifetimes[position].is_empty();
    let mut order = Vec::from_iter((0..tensors.len()).filter(is_needed));
    order.sort_by_key(|&position| Reverse(size(position)));

    let mut placement = Placement { offsets: vec![0; tensors.len()], ends: vec![0; steps] };
    // The bytes and the lifetime of those that have a place, by offset.
    let mut placed = Vec::<(Range<usize>, &Range<usize>)>::new();
    for position in order {
        let (mut bytes, lifetime) = (0..size(position), &lifetimes[position]);
        for (taken, other) in &placed {
            let meets = |a: &Range<usize>, b: &Range<usize>| a.start < b.end && b.start < a.end;
            if meets(lifetime, other) && meets(&bytes, taken) {
                bytes = taken.end..taken.end.saturating_add(size(position));
            }
        }
        placement.offsets[position] = bytes.start;
        placement.ends[lifetime.clone()].iter_mut().for_each(|end| *end = bytes.end.max(*end));
        placed.insert(placed.partition_point(|(taken, _)| taken.start < bytes.start), (bytes, lifetime));
    }
    placement
}
