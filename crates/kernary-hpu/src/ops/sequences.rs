//! Sorting, running sums and searches, as networks with a logarithmic number of passes.
//!
//! Synapse's scatter kernels do not promise an order for their sums. These only gather, so their bits are fixed.

use std::iter::once;

use crate::graph::{Float, Int};

/// The powers of two below `limit`.
fn doublings(limit: usize) -> impl DoubleEndedIterator<Item = usize> {
    (0..limit.next_power_of_two().trailing_zeros()).map(|power| 1 << power)
}

/// The keys in ascending order, and the position that each came from. This is a bitonic sort, and stable.
pub(super) fn sorted(mut keys: Int<'_>) -> (Int<'_>, Int<'_>) {
    let own = keys.graph().range(keys.len());
    let mut origins = own;
    // Two sorted runs merge by comparing one with the other's mirror image, and then over ever shorter distances.
    for flipped in doublings(keys.len()).flat_map(|run| once(2 * run - 1).chain(doublings(run).rev())) {
        let partner = own ^ flipped as i32;
        let partner = partner.less(keys.len() as i32).select(partner, own);
        let (theirs, their_origins) = (keys.gather(partner), origins.gather(partner));
        let is_after = theirs.less(keys) | (theirs.equals(keys) & their_origins.less(origins));
        let swaps = own.less(partner).int().equals(is_after.int());
        (keys, origins) = (swaps.select(theirs, keys), swaps.select(their_origins, origins));
    }
    (keys, origins)
}

/// Each element plus all before it.
pub(super) fn running_sums(values: Int<'_>) -> Int<'_> {
    doublings(values.len()).fold(values, |sums, distance| sums + sums.shifted(distance))
}

/// The greatest of 0, each element and all before it.
pub(super) fn running_maxima(values: Int<'_>) -> Int<'_> {
    doublings(values.len()).fold(values.at_least(0), |tops, distance| tops.at_least(tops.shifted(distance)))
}

/// Each row plus all before it that have the same one of the sorted `keys`.
pub(super) fn running_sums_by_key<'g>(rows: Float<'g>, keys: Int<'g>) -> Float<'g> {
    doublings(keys.len()).fold(rows, |sums, distance| {
        sums + keys.equals(keys.shifted(distance)).column().select(sums.shifted(distance), 0.0)
    })
}

/// How many of the `sorted` keys are at most each of `limits`.
pub(super) fn count_up_to<'g>(sorted: Int<'g>, limits: Int<'g>) -> Int<'g> {
    let len = sorted.len() as i32;
    doublings(sorted.len() + 1).rev().fold(limits.zeros(&limits.shape()), |count, stride| {
        let more = count + stride as i32;
        let fits = more.less_or_equal(len) & sorted.gather(more.at_most(len) - 1).less_or_equal(limits);
        fits.select(more, count)
    })
}
