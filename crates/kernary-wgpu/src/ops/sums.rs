//! Reducing what workgroups have left in scratch.

use kernary_core::Refusal;
use kernary_core::formula::lowering::Reduction;

use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::Recipe;
use crate::shader::File;
use crate::tiles::runs;
use crate::wgsl;

/// `ACROSS` in `team/columns.wgsl`: 64 bytes of a 16-bit row.
const QUADS_ACROSS: usize = 8;
/// The threads that share the rows of a strip.
pub(super) const SHARES: usize = THREADS / QUADS_ACROSS;
/// The rows that a thread of `reduce_columns.wgsl` fetches at once.
const ITEMS: usize = 8;
/// More rows than this are too long a walk for one workgroup.
const MAX_ROWS: usize = 1024;
/// The most quads for a thread of `reduce_rows.wgsl`, each of which waits for memory.
const MAX_QUADS: usize = 16;
/// The spans of a row in one dispatch, which fit WebGPU's least binding.
const MAX_SPANS: usize = 1024;

/// For `team/columns.wgsl`: a workgroup for each strip of `width` columns.
pub(super) fn over_strips(kernel: &'static File, width: usize) -> Dispatch {
    Dispatch::new(kernel, width.div_ceil(4 * QUADS_ACROSS)).number("ACROSS", QUADS_ACROSS)
}

/// Room for `rows` parts of each element of `sums`.
pub(super) fn parts_for(recipe: &mut Recipe, sums: Option<Matrix>, rows: usize) -> Option<Matrix> {
    sums.map(|sums| recipe.padded_scratch(rows, sums.width))
}

/// Reduces the columns of one or two matrices of a shape, which came from [`parts_for`].
pub(super) fn push_columns(
    recipe: &mut Recipe,
    reduction: Reduction,
    mut parts: [Option<Matrix>; 2],
    results: [Option<Matrix>; 2],
) -> Result<(), Refusal> {
    let Some(Matrix { rows, width, stride, .. }) = parts[0].or(parts[1]) else { return Ok(()) };
    let in_binding = (recipe.capabilities.span_bytes() / size_of::<f32>() / stride.max(1)).max(2);
    let row_runs = runs(0..rows, in_binding.min(recipe.capabilities.loop_limit(2 * ITEMS) * ITEMS * SHARES));
    if row_runs.len() > 1 {
        let of_runs = results.map(|results| parts_for(recipe, results, row_runs.len()));
        for (number, run) in row_runs.enumerate() {
            push_columns(recipe, reduction, rows_of(parts, &run), rows_of(of_runs, &(number..number + 1)))?;
        }
        return push_columns(recipe, reduction, of_runs, results);
    }
    let dispatch = |parts, results, width| {
        over_strips(&wgsl::ops::REDUCE_COLUMNS, width)
            .number("ITEMS", if rows > SHARES { ITEMS } else { 1 })
            .flag("TAKES_MAX", reduction == Reduction::Max)
            .each_by_quads(["a_parts", "b_parts"], parts)
            .each_by_quads(["a", "b"], results)
    };
    // Seen as fewer and longer rows, a tall matrix keeps more workgroups busy, and leaves a short one.
    let joined = (rows / MAX_ROWS).next_power_of_two().min(1 << rows.trailing_zeros().min(6));
    if rows > MAX_ROWS && joined > 1 && stride == width.next_multiple_of(4) {
        let long = joined * stride;
        let wide =
            parts.map(|parts| Some(Matrix { rows: rows / joined, width: long, stride: long, ..parts? }));
        let shorter = parts.map(|parts| parts.map(|_| recipe.scratch(joined, stride)));
        recipe.push(dispatch(wide, shorter.map(|sums| sums.map(Matrix::joined)), long))?;
        parts = shorter.map(|parts| Some(Matrix { width, ..parts? }));
    }
    recipe.push(dispatch(parts, results, width))
}

/// Reduces each row of a matrix to a value.
#[derive(Clone, Copy)]
pub(super) struct Total {
    pub reduction: Reduction,
    /// Is added to the sum.
    pub earlier: Option<Matrix>,
    pub takes_root: bool,
}

impl Total {
    pub fn new(reduction: Reduction) -> Self {
        Self { reduction, earlier: None, takes_root: false }
    }

    /// `results` is a column.
    pub fn push(self, recipe: &mut Recipe, terms: Matrix, results: Matrix) -> Result<(), Refusal> {
        let span_len = recipe.capabilities.loop_limit(1).min(MAX_QUADS) * THREADS * 4;
        let dispatch = |total: Self, terms, results: Matrix| {
            Dispatch::in_teams(&wgsl::ops::REDUCE_ROWS, results.rows * results.width, THREADS)
                .flag("TAKES_MAX", total.reduction == Reduction::Max)
                .flag("TAKES_ROOT", total.takes_root)
                .quads("terms", terms)
                .elements("earlier", total.earlier)
                .elements("results", results)
                .count("span_len", span_len)
        };
        if terms.width <= span_len {
            return recipe.push(dispatch(self, terms, results));
        }
        let of_spans = recipe.scratch(terms.rows, terms.width.div_ceil(span_len));
        for spans in runs(0..of_spans.width, MAX_SPANS) {
            let own = terms.columns(&(spans.start * span_len..terms.width.min(spans.end * span_len)));
            recipe.push(dispatch(Self::new(self.reduction), own, of_spans.columns(&spans)))?;
        }
        self.push(recipe, of_spans, results)
    }
}
