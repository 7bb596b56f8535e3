//! Dispatching a shader over tiles of the matrix that fit the adapter's bindings, and finishing its reductions.

use std::ops::Range;
use std::sync::Arc;

use kernary_core::Refusal;
use kernary_core::formula::lowering::{Extent, Id, Sweep};

use super::body::Body;
use super::pass::{Pass, Schedule, access, is_label, is_single, matrix};
use crate::capabilities::Capabilities;
use crate::dispatch::Dispatch;
use crate::matrix::Matrix;
use crate::ops::sums::{self, Total};
use crate::params::Param;
use crate::recipe::Recipe;
use crate::teams::PARTS_BYTES;
use crate::tiles::{aligned_cut, runs};
use crate::wgsl;

/// The most teams in a dispatch, so that they can be counted in 32 bits.
const MAX_TEAMS: usize = 1 << 30;

/// One shader of a pass.
pub(super) struct Stage<'a> {
    pass: &'a Pass,
    body: Body,
    text: Arc<str>,
    /// The columns that it goes over, which are none if it only finishes rows.
    width: usize,
}

/// The rows and columns of one dispatch.
type Tile = [Range<usize>; 2];

/// A reduction on its way to its `target`.
struct Pending {
    id: Id,
    extent: Extent,
    target: Matrix,
    /// Has a result for each tile, if several share in one of the target.
    of_tiles: Option<Matrix>,
}

impl<'a> Stage<'a> {
    pub fn new(pass: &'a Pass, sweeps: Range<usize>) -> Self {
        let width =
            if pass.sweeps[sweeps.clone()].iter().any(Sweep::has_loop) { pass.formula.width } else { 0 };
        let body = Body::new(pass, sweeps);
        Self { pass, text: body.code.text.as_str().into(), body, width }
    }

    pub fn bindings(&self) -> usize {
        let Body { tensors, reads_reduced, of_teams, of_columns, .. } = &self.body;
        let in_scratch = [*reads_reduced, !of_teams.is_empty(), !of_columns.is_empty()];
        tensors.len() + in_scratch.into_iter().filter(|&is_bound| is_bound).count()
    }

    /// `reduced` has a column for each of the pass's staged reductions.
    pub fn push(&self, recipe: &mut Recipe, reduced: Matrix) -> Result<(), Refusal> {
        let (Pass { formula, .. }, capabilities) = (self.pass, recipe.capabilities);
        let width = if self.width > self.pass.most_columns {
            aligned_cut(self.pass.most_columns)
        } else {
            self.width
        };
        let rows = self.most_rows(&capabilities, width, reduced);
        let (row_runs, column_runs) = (runs(0..formula.rows, rows), runs(0..self.width, width.max(1)));

        let rows = rows.min(formula.rows);
        let walkers = self.walkers(&capabilities, rows, width);
        let parts = recipe.padded_scratch(self.body.of_teams.len(), rows * self.spans(width));
        let column_parts = recipe.padded_scratch(self.body.of_columns.len() * walkers, width);
        let grid = [row_runs.len(), column_runs.len()];
        let mut pending =
            |ids: &[Id]| Vec::from_iter(ids.iter().map(|&id| self.pending(recipe, id, grid, reduced)));
        let (of_teams, of_columns) = (pending(&self.body.of_teams), pending(&self.body.of_columns));

        for (i, rows) in row_runs.enumerate() {
            for (j, columns) in column_runs.clone().enumerate() {
                let (count, width, spans) = (rows.len(), columns.len(), self.spans(columns.len()));
                let (tile, walkers) =
                    ([rows.clone(), columns], walkers.min(self.walkers(&capabilities, count, width)));
                let stride = width.next_multiple_of(4);
                let column_parts = Matrix { rows: of_columns.len() * walkers, width, stride, ..column_parts };
                recipe.push(
                    (self.dispatch(&tile, walkers))
                        .quads("column_parts", Some(column_parts).filter(|_| !of_columns.is_empty()))
                        .elements("parts", Some(parts).filter(|_| !of_teams.is_empty()))
                        .elements("reduced", self.body.reads_reduced.then(|| reduced.rows(&rows))),
                )?;
                for (index, pending) in of_teams.iter().enumerate() {
                    let [rows, width] =
                        if pending.extent.has_rows() { [count, spans] } else { [1, count * spans] };
                    let terms = Matrix { rows, width, stride: width, ..parts.rows(&(index..index + 1)) };
                    Total::new(self.pass.reduction(pending.id).0).push(
                        recipe,
                        terms,
                        pending.of_tile(&tile, [i, j]),
                    )?;
                }
                self.reduce_columns(recipe, &of_columns, |index, pending| {
                    Some([
                        column_parts.rows(&(index * walkers..(index + 1) * walkers)),
                        pending.of_tile(&tile, [i, j]),
                    ])
                })?;
            }
        }

        for &Pending { id, extent, target, of_tiles } in &of_teams {
            if let Some(terms) = of_tiles.map(|terms| if extent.has_rows() { terms } else { terms.joined() })
            {
                Total::new(self.pass.reduction(id).0).push(recipe, terms, target)?;
            }
        }
        column_runs.into_iter().try_for_each(|columns| {
            self.reduce_columns(recipe, &of_columns, |_, pending| {
                Some([pending.of_tiles?, pending.target].map(|matrix| matrix.columns(&columns)))
            })
        })
    }

    /// The teams on a row of a tile.
    fn spans(&self, width: usize) -> usize {
        let reach = width + if self.pass.shifts { 3 } else { 0 };
        if self.pass.schedule == Schedule::Streamed {
            1
        } else {
            reach.div_ceil(self.pass.teams.stripe()).max(1)
        }
    }

    /// The workgroups on a span of a tile.
    fn walkers(&self, capabilities: &Capabilities, rows: usize, width: usize) -> usize {
        let (teams, reductions) = (self.pass.teams, self.body.of_columns.len());
        let all = rows.div_ceil(teams.in_workgroup());
        if reductions == 0 {
            return all;
        }
        let bytes = PARTS_BYTES.min(capabilities.span_bytes() / reductions);
        let affordable = bytes / size_of::<f32>() / width.next_multiple_of(4).max(1);
        all.min((teams.resident_workgroups() / self.spans(width)).min(affordable).max(1))
    }

    /// The most rows in a tile of `width` columns.
    fn most_rows(&self, capabilities: &Capabilities, width: usize, reduced: Matrix) -> usize {
        let (Pass { formula, teams, .. }, bytes, spans) =
            (self.pass, capabilities.span_bytes(), self.spans(width));
        let mut most = MAX_TEAMS / spans;
        if !self.body.of_columns.is_empty() {
            most = self.walkers(capabilities, most, width) * teams.in_workgroup() * self.pass.most_iterations;
        }
        if let Some(bytes) = PARTS_BYTES.min(bytes).checked_div(self.body.of_teams.len()) {
            most = most.min(bytes / 16 * 4 / spans);
        }
        let tensors = self.body.tensors.iter().filter(|&&t| formula.tensors[t].extent.has_rows());
        for row in tensors.map(|&t| self.part(t, &[0..1, 0..width])).chain([reduced.rows(&(0..1))]) {
            let further = (bytes.saturating_sub(row.span_bytes()) / row.dtype.size()).checked_div(row.stride);
            most = most.min(further.map_or(usize::MAX, |further| further + 1));
        }
        if most < formula.rows { aligned_cut(most) } else { most.max(1) }
    }

    /// What `tile` needs of a tensor.
    fn part(&self, t: usize, [rows, columns]: &Tile) -> Matrix {
        let formula = &self.pass.formula;
        let (whole, extent) = (matrix(formula, t), formula.tensors[t].extent);
        match extent {
            _ if is_single(formula, t) => whole,
            // Labels are along a row only in a pass over vectors, which has one row.
            Extent::PerElement if is_label(formula, t) => whole.rows(columns),
            Extent::PerElement => whole.rows(rows).columns(columns),
            Extent::PerRow => whole.rows(rows),
            Extent::PerColumn => whole.columns(columns),
            Extent::One => whole,
        }
    }

    fn dispatch(&self, tile @ [rows, columns]: &Tile, walkers: usize) -> Dispatch {
        let (Pass { formula, teams, .. }, spans) = (self.pass, self.spans(columns.len()));
        let count = walkers * spans * teams.in_workgroup();
        let mut dispatch =
            Dispatch::in_stripes(&wgsl::ops::FORMULA, [count, columns.len()], teams.size, teams.held)
                .number("ACROSS", teams.size)
                .count("rows", rows.len())
                .count("width", columns.len())
                .count("spans", spans)
                .count("walkers", walkers)
                .param("first_column", Param::Wide(columns.start as i64));
        dispatch.generated = Some(Arc::clone(&self.text));
        // Room for a shift may be a span past the end of the row.
        dispatch.stripes.iter_mut().for_each(|stripes| stripes.is_full &= !self.pass.shifts);
        // Outputs gain the most from a second binding, so they ask first.
        let (outputs, inputs): (Vec<usize>, _) =
            self.body.tensors.iter().partition(|&&t| formula.is_written(t));
        for t in outputs.into_iter().chain(inputs) {
            dispatch = dispatch.tensor(format!("t{t}"), Some(self.part(t, tile)), access(formula, t));
        }
        for &index in &self.body.uniforms {
            let uniform = formula.uniforms[index].clone();
            dispatch = dispatch
                .param(format!("u{index}"), Param::Float(Arc::new(move |frame| uniform.value(frame))));
        }
        dispatch
    }

    fn pending(&self, recipe: &mut Recipe, id: Id, grid: [usize; 2], reduced: Matrix) -> Pending {
        let (formula, extent) = (&self.pass.formula, self.pass.formula.nodes[id].extent);
        let target = match self.pass.staged_reductions.iter().position(|&staged| staged == id) {
            Some(column) => reduced.columns(&(column..column + 1)),
            None => {
                let store = formula.stores.iter().find(|store| store.value == id);
                matrix(formula, store.expect("a pass stores each reduction that spans rows").tensor)
            }
        };
        let of_tiles = match (extent, grid) {
            (Extent::PerRow, [_, 1]) | (Extent::PerColumn, [1, _]) | (_, [1, 1]) => None,
            (Extent::PerRow, [_, across]) => Some(recipe.scratch(target.rows, across)),
            (Extent::PerColumn, [down, _]) => Some(recipe.padded_scratch(down, target.width)),
            (Extent::One | Extent::PerElement, [down, across]) => Some(recipe.scratch(down, across)),
        };
        Pending { id, extent, target, of_tiles }
    }

    /// Reduces two at a time. `operands` gives the terms and the results of each, if it has any.
    fn reduce_columns(
        &self,
        recipe: &mut Recipe,
        pending: &[Pending],
        operands: impl Fn(usize, &Pending) -> Option<[Matrix; 2]>,
    ) -> Result<(), Refusal> {
        let job = |(index, it): (usize, &Pending)| Some((self.pass.reduction(it.id).0, operands(index, it)?));
        let jobs = Vec::from_iter(pending.iter().enumerate().filter_map(job));
        jobs.chunk_by(|a, b| a.0 == b.0).flat_map(|alike| alike.chunks(2)).try_for_each(|pair| {
            let [parts, results] = [0, 1].map(|side| [0, 1].map(|index| Some(pair.get(index)?.1[side])));
            sums::push_columns(recipe, pair[0].0, parts, results)
        })
    }
}

impl Pending {
    /// Where the results of `tile` go, which is at `[i, j]` among the tiles.
    fn of_tile(&self, [rows, columns]: &Tile, [i, j]: [usize; 2]) -> Matrix {
        let own =
            |is_kept, kept: &Range<usize>, number| if is_kept { kept.clone() } else { number..number + 1 };
        (self.of_tiles.unwrap_or(self.target)).rows(&own(self.extent.has_rows(), rows, i)).columns(&own(
            self.extent.has_columns(),
            columns,
            j,
        ))
    }
}
