//! The steps of a mixture of experts.
//!
//! A graph's shapes are fixed, so the grouped products cut each group into blocks as high as an average group, and pad its
//! last. However the rows are dealt, that makes at most twice as many blocks as groups.

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::families::Grouped;
use kernary_core::ops::{expert_routing, gather_sum, grouped_gemm, grouped_outer};
use kernary_core::{FaultKind, Refusal};

use super::sequences::{count_up_to, running_maxima, running_sums, running_sums_by_key, sorted};
use super::{OpGraph, countable};
use crate::graph::{Float, Home, Int, Mask, Raw, Region};
use crate::program::Step;

pub(super) fn graphs() -> [OpGraph; 4] {
    [
        OpGraph::new(
            "expert_routing/elementary",
            &expert_routing::OP,
            expert_routing::OP.slots_through(expert_routing::PLACES),
            route,
        ),
        OpGraph::new(
            "grouped_gemm/mme",
            &grouped_gemm::OP,
            grouped_gemm::OP.slots_through(grouped_gemm::BIAS),
            gemm,
        )
        .only_if(has_countable_blocks),
        OpGraph::new(
            "grouped_outer/mme",
            &grouped_outer::OP,
            grouped_outer::OP.slots_through(grouped_outer::B_ROWS),
            outer,
        )
        .only_if(has_countable_blocks),
        OpGraph::new(
            "gather_sum/elementary",
            &gather_sum::OP,
            gather_sum::OP.slots_through(gather_sum::WEIGHTS),
            sum,
        ),
    ]
}

fn route(s: &Step<'_>) {
    use expert_routing::*;
    let ([tokens, each], experts, index) =
        (s.matrix_shape(TOP_K_INDEX), s.p.layout(ENDS).len(), s.integers(TOP_K_INDEX));
    let is_valid = index.is_below(experts + 1);
    s.report_value(FaultKind::Expert, !is_valid, index, experts + 1);
    let (keys, choices) = sorted(is_valid.select(index.low, experts as i32 + 1));
    let token_of_choice = s.range(tokens).column().broadcast(&[tokens, each]).flat();
    let ends = count_up_to(keys, s.range(experts));
    for (slot, list) in [
        (ENDS, ends),
        (CHOICES, choices),
        (TOKENS, token_of_choice.gather(choices)),
        (PLACES, sorted(choices).1),
    ] {
        s.put(&s.region(slot), list.raw());
    }
}

/// Those of the matrix in `slot`, and zeros for any that it lacks.
fn rows_or_zeros<'g>(s: &'g Step<'_>, slot: Slot, rows: Int<'g>) -> Raw<'g> {
    let shape @ [height, _] = s.matrix_shape(slot);
    let is_valid = rows.greater(-1) & rows.less(height as i32);
    let found = s.load(&s.region(slot), &shape).gather(is_valid.select(rows, 0));
    is_valid.column().select(found, found.zeros(&[1, 1]))
}

fn sum(s: &Step<'_>) {
    use gather_sum::*;
    let ([sums, terms], [height, width], rows) =
        (s.matrix_shape(ROWS), s.matrix_shape(TABLE), s.integers(ROWS));
    let values = rows_or_zeros(s, TABLE, rows.low).float();
    let values = s
        .vector(WEIGHTS)
        .map_or(values, |weights| values * rows.is_below(height).select(weights, 0.0).column());
    s.write(Y, values.reshape(&[sums, terms, width]).sum(&[1]));
}

fn row_count(p: &Problem) -> usize {
    let slots = Grouped::of(p.op());
    p.optional(slots.a_rows).unwrap_or_else(|| p.layout(slots.a)).shape()[0]
}

fn has_countable_blocks(p: &Problem) -> Result<(), Refusal> {
    let &Grouped { a, ends, .. } = Grouped::of(p.op());
    countable(a, "rows with their padding", 4 * (row_count(p) + p.layout(ends).len()))
}

struct Blocks<'g> {
    height: usize,
    /// For each group: its rows, and its blocks.
    starts: Int<'g>,
    ends: Int<'g>,
    first_blocks: Int<'g>,
    end_blocks: Int<'g>,
    /// For each block. Spare ones belong to the last group, and are all padding.
    groups: Int<'g>,
    /// For each row of each block: the row that it stands for, or 0 if it is padding.
    places: Int<'g>,
    is_filled: Mask<'g>,
}

impl<'g> Blocks<'g> {
    /// With no rows, groups or columns, this writes the result instead.
    fn new(s: &'g Step<'_>) -> Option<Self> {
        let (slots, rows) = (Grouped::of(s.p.op()), row_count(s.p));
        let (given, result) = (s.integers(slots.ends), s.p.layout(slots.c));
        let ends = given.low;
        if ends.len() > 0 && !result.is_empty() {
            let is_bad = !given.is_below(rows + 1) | ends.less(ends.shifted(1));
            s.report_value(FaultKind::GroupEnd, is_bad, given, rows + 1);
        }
        if rows == 0 || ends.len() == 0 || result.is_empty() {
            s.write(slots.c, s.filled(0.0, &[result.len()]));
            return None;
        }
        let (ends, height) = (running_maxima(ends).at_most(rows as i32), rows.div_ceil(ends.len()));
        let starts = ends.shifted(1);
        let counts = count_up_to(s.range(ends.len()) * height as i32, ends - starts - 1);
        let (end_blocks, blocks) = (running_sums(counts), s.range(rows.min(rows / height + ends.len())));
        let (first_blocks, groups) =
            (end_blocks - counts, count_up_to(end_blocks, blocks).at_most(ends.len() as i32 - 1));
        let places = (starts.gather(groups) + (blocks - first_blocks.gather(groups)) * height as i32)
            .column()
            + s.range(height);
        let is_filled = places.less(ends.gather(groups).column()).flat();
        Some(Self {
            height,
            starts,
            ends,
            first_blocks,
            end_blocks,
            groups,
            places: is_filled.select(places.flat(), 0),
            is_filled,
        })
    }

    /// The blocks of the rows that are taken from `matrix`.
    fn of(&self, s: &'g Step<'_>, matrix: Slot, listed: Slot) -> Vec<Raw<'g>> {
        let rows = if s.p.has(listed) { s.integers(listed).low.gather(self.places) } else { self.places };
        let all = rows_or_zeros(s, matrix, self.is_filled.select(rows, -1));
        (0..self.groups.len())
            .map(|block| all.slice(0, block * self.height..(block + 1) * self.height))
            .collect()
    }
}

fn gemm(s: &Step<'_>) {
    use grouped_gemm::*;
    let Some(blocks) = Blocks::new(s) else { return };
    let transposed = s.p.layout(B).transpose(1, 2).ok().filter(|layout| layout.is_contiguous());
    let stored = transposed.unwrap_or(s.p.layout(B));
    let (groups, shape) = (stored.shape()[0], &stored.shape()[1..]);
    let matrices = s.load(&Region::of(Home::Operand(B, 0), stored), &[groups, shape[0] * shape[1]]);
    let products = blocks.of(s, A, A_ROWS).into_iter().enumerate().map(|(block, a)| {
        let b = matrices.gather(blocks.groups.slice(0, block..block + 1)).reshape(shape);
        Float::product(a, b, [false, transposed.is_some()])
    });
    let products = Float::concat(0, &Vec::from_iter(products));

    let rows = s.range(row_count(s.p));
    let group = count_up_to(blocks.ends, rows);
    let (is_grouped, group) = (group.less(groups as i32), group.at_most(groups as i32 - 1));
    let places =
        blocks.first_blocks.gather(group) * blocks.height as i32 + rows - blocks.starts.gather(group);
    let sums = products.gather(is_grouped.select(places, 0));
    let sums = if s.p.has(BIAS) { sums + s.matrix(BIAS).gather(group) } else { sums };
    s.write(C, is_grouped.column().select(sums, 0.0));
}

fn outer(s: &Step<'_>) {
    use grouped_outer::*;
    let Some(blocks) = Blocks::new(s) else { return };
    let factors = blocks.of(s, A, A_ROWS).into_iter().zip(blocks.of(s, B, B_ROWS));
    let products =
        factors.map(|(a, b)| Float::product(a, b, [true, false])).map(|it| it.reshape(&[1, it.len()]));
    let sums = running_sums_by_key(Float::concat(0, &Vec::from_iter(products)), blocks.groups);
    let totals = sums.gather((blocks.end_blocks - 1).at_least(0));
    s.write(C, blocks.ends.greater(blocks.starts).column().select(totals, 0.0));
}
