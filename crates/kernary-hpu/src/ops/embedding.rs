//! Embedding lookups and their gradient.

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::{embedding, embedding_backward};
use kernary_core::{FaultKind, Refusal};

use super::sequences::{count_up_to, running_sums_by_key, sorted};
use super::{OpGraph, countable};
use crate::graph::{Int, Mask};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 2] {
    [
        {
            use embedding::*;
            OpGraph::new("embedding/elementary", &OP, &[TABLE, INDICES, Y], forward)
                .only_if(|p| is_countable(p, TABLE, INDICES))
        },
        {
            use embedding_backward::*;
            OpGraph::new("embedding_backward/elementary", &OP, &[DY, INDICES, DTABLE, ACCUMULATE], backward)
                .only_if(|p| is_countable(p, DTABLE, INDICES))
        },
    ]
}

fn is_countable(p: &Problem, table: Slot, indices: Slot) -> Result<(), Refusal> {
    countable(table, "rows", p.layout(table).shape()[0])?;
    countable(indices, "elements", p.layout(indices).len())
}

/// The indices, and which of them name one of the `entries`. Any other is reported.
fn checked<'g>(s: &'g Step<'_>, slot: Slot, entries: usize) -> (Int<'g>, Mask<'g>) {
    let indices = s.integers(slot);
    let is_valid = indices.is_below(entries);
    s.report_value(FaultKind::Index, !is_valid, indices, entries);
    (indices.low, is_valid)
}

fn forward(s: &Step<'_>) {
    use embedding::*;
    let shape = s.matrix_shape(TABLE);
    let (table, (indices, is_valid)) = (s.load(&s.region(TABLE), &shape), checked(s, INDICES, shape[0]));
    let rows = table.gather(is_valid.select(indices, 0));
    s.put(&s.region(Y), is_valid.column().select(rows, rows.zeros(&[1, 1])));
}

/// Sorts the rows by index and sums each run, whose last row an entry of the table then finds by bisection.
fn backward(s: &Step<'_>) {
    use embedding_backward::*;
    let [entries, _] = s.matrix_shape(DTABLE);
    let (indices, is_valid) = checked(s, INDICES, entries);
    let (keys, origins) = sorted(is_valid.select(indices, -1));
    let sums = running_sums_by_key(s.matrix(DY).gather(origins), keys);
    let entry = s.range(entries);
    let last = (count_up_to(keys, entry) - 1).at_least(0);
    let gradient = keys.gather(last).equals(entry).column().select(sums.gather(last), 0.0);
    s.write(DTABLE, if s.flag(ACCUMULATE) { s.matrix(DTABLE) + gradient } else { gradient });
}
