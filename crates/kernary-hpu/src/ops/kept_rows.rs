//! Compaction of a batch: a running count of the kept rows, in which each place finds its row by bisection.

use kernary_core::FaultKind;
use kernary_core::ops::kept_rows::*;

use super::OpGraph;
use super::sequences::{count_up_to, running_sums};
use crate::graph::Wide;
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 1] {
    [OpGraph::new("kept_rows/elementary", &OP, &[LABELS, ROWS, KEPT_LABELS, PLACES, IGNORE_INDEX], kept_rows)]
}

fn kept_rows(s: &Step<'_>) {
    let (labels, ignore_index, places) =
        (s.integers(LABELS), s.p.integer(IGNORE_INDEX), s.p.layout(ROWS).len());
    let (is_kept, bound) = (!labels.equals(ignore_index), places as i32);
    let (counts, kept) = (running_sums(is_kept.int()), is_kept.int().total());
    s.put(&s.region(PLACES), (is_kept & counts.less_or_equal(bound)).select(counts - 1, bound).raw());

    let is_filled = s.range(places).less(kept);
    let rows = kept.greater(0).select(count_up_to(counts, is_filled.select(s.range(places), 0)), 0);
    s.put(&s.region(ROWS), rows.raw());

    let overflows = kept.greater(bound);
    s.report_value(FaultKind::KeptRows, overflows, kept.into(), places);
    let listed = Wide::select(is_filled, labels.gather(rows), Wide::constant(s, ignore_index));
    let spoiled = Wide::constant(s, if ignore_index == -1 { -2 } else { -1 });
    s.put(&s.region(KEPT_LABELS), Wide::select(overflows, spoiled, listed).words());
}
