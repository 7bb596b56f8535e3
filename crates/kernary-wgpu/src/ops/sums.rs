//! Adding up what workgroups have left in scratch.

use kernary_core::Refusal;

use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::Recipe;
use crate::shader::{File, wgsl};
use crate::tiles::runs;

/// `ACROSS` in `team/columns.wgsl`: 64 bytes of a 16-bit row.
const QUADS_ACROSS: usize = 8;
/// The threads that share the rows of a strip.
pub(super) const SHARES: usize = THREADS / QUADS_ACROSS;
/// The rows that a thread of `sum_columns.wgsl` fetches at once.
const TURNS: usize = 8;
/// More rows than this are too long a walk for one workgroup.
const MAX_ROWS: usize = 1024;

/// For `team/columns.wgsl`: a workgroup for each strip of `width` columns.
pub(super) fn over_strips(files: &[File], width: usize) -> Dispatch {
    let workgroups = width.div_ceil(4 * QUADS_ACROSS);
    Dispatch::new(&[&[wgsl!("team/columns")], files].concat(), workgroups).number("ACROSS", QUADS_ACROSS)
}

/// Room for `rows` parts of each element of `sums`.
pub(super) fn parts_for(recipe: &mut Recipe, sums: Option<Matrix>, rows: usize) -> Option<Matrix> {
    sums.map(|sums| Matrix { width: sums.width, ..recipe.scratch(rows, sums.width.next_multiple_of(4)) })
}

/// Adds up the rows of the parts of dweight and dbias, which came from [`parts_for`].
pub(super) fn push_columns(
    recipe: &mut Recipe,
    mut parts: [Option<Matrix>; 2],
    sums: [Option<Matrix>; 2],
) -> Result<(), Refusal> {
    let Some(Matrix { rows, width, stride, .. }) = parts[0].or(parts[1]) else { return Ok(()) };
    let row_runs = runs(0..rows, recipe.capabilities.walk(2 * TURNS) * TURNS * SHARES);
    if row_runs.len() > 1 {
        let of_runs = sums.map(|sums| parts_for(recipe, sums, row_runs.len()));
        for (number, run) in row_runs.enumerate() {
            push_columns(recipe, rows_of(parts, &run), rows_of(of_runs, &(number..number + 1)))?;
        }
        return push_columns(recipe, of_runs, sums);
    }
    let dispatch = |parts, sums, width| {
        over_strips(&[wgsl!("ops/sum_columns")], width)
            .number("TURNS", if rows > SHARES { TURNS } else { 1 })
            .each_by_quads(["dweight_parts", "dbias_parts"], parts)
            .each_by_quads(["dweight", "dbias"], sums)
    };
    // Seen as fewer and longer rows, a tall matrix keeps more workgroups busy, and leaves a short one.
    let joined = (rows / MAX_ROWS).next_power_of_two().min(1 << rows.trailing_zeros().min(6));
    if rows > MAX_ROWS && joined > 1 {
        let long = joined * stride;
        let wide =
            parts.map(|parts| Some(Matrix { rows: rows / joined, width: long, stride: long, ..parts? }));
        let shorter = parts.map(|parts| parts.map(|_| recipe.scratch(joined, stride)));
        recipe.push(dispatch(wide, shorter.map(|sums| sums.map(Matrix::joined)), long))?;
        parts = shorter.map(|parts| Some(Matrix { width, ..parts? }));
    }
    recipe.push(dispatch(parts, sums, width))
}

/// `result = earlier + factor · Σ terms`, where `device_factor` stands in for `factor`.
#[derive(Clone, Copy)]
pub(super) struct Total {
    pub factor: f64,
    pub device_factor: Option<Matrix>,
    pub earlier: Option<Matrix>,
    pub takes_root: bool,
}

impl Total {
    pub const PLAIN: Self = Self { factor: 1.0, device_factor: None, earlier: None, takes_root: false };

    pub fn push(self, recipe: &mut Recipe, terms: Matrix, result: Option<Matrix>) -> Result<(), Refusal> {
        let terms = terms.joined();
        let term_runs = runs(0..terms.width, recipe.capabilities.walk(1) * THREADS * 4);
        if term_runs.len() > 1 {
            let of_runs = recipe.scratch(1, term_runs.len());
            for (number, run) in term_runs.enumerate() {
                Self::PLAIN.push(
                    recipe,
                    terms.columns(&run),
                    Some(of_runs.columns(&(number..number + 1))),
                )?;
            }
            return self.push(recipe, of_runs, result);
        }
        recipe.push(
            Dispatch::in_teams(&[wgsl!("tally"), wgsl!("ops/sum")], 1, THREADS)
                .flag("TAKES_ROOT", self.takes_root)
                .quads("terms", terms)
                .elements("device_factor", self.device_factor)
                .elements("earlier", self.earlier)
                .elements("result", result)
                .float("factor", move |_| self.factor),
        )
    }
}
