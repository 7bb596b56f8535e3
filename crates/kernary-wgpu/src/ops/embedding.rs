//! Embedding lookup and its gradient.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{embedding as forward, embedding_backward as backward};
use kernary_core::{FaultKind, Refusal};

use super::{copy, sums};
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::tiles::{row_runs, runs};
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel(
            "embedding/gather",
            &forward::OP,
            &[forward::TABLE, forward::INDICES, forward::Y],
            look_up,
        ),
        {
            use backward::*;
            gpu.kernel("embedding_backward/sorted", &OP, &[DY, INDICES, DTABLE, ACCUMULATE], add_rows)
        },
    ]
}

/// Reports an index outside `0..entries` as a fault of this `kind`, and writes any `keys` to [`sort`].
pub(super) fn check_indices(
    recipe: &mut Recipe,
    kind: FaultKind,
    indices: Option<Matrix>,
    entries: usize,
    keys: Option<Matrix>,
) -> Result<(), Refusal> {
    let len = indices.map_or(0, |indices| indices.rows);
    runs(0..len, recipe.capabilities.loop_limit(0) * THREADS).try_for_each(|run| {
        let dispatch = Dispatch::new(&wgsl::ops::EMBEDDING_INDICES, len.min(1))
            .may_fault()
            .run(&run)
            .count("kind", kind as usize);
        recipe.push(dispatch.elements("indices", indices).elements("keys", keys).count("entries", entries))
    })
}

fn look_up(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (table, y) = (Matrix::of(p, forward::TABLE)?, Matrix::of(p, forward::Y)?);
    let by_position = [Some(y), Matrix::column(p, forward::INDICES)?];
    check_indices(recipe, FaultKind::Index, by_position[1], table.rows, None)?;
    let mut parts = row_runs(&recipe.capabilities, &[Some(table)]);
    // Even an empty table has zeros to give.
    parts.extend(parts.is_empty().then_some(0..0));
    for run in row_runs(&recipe.capabilities, &by_position) {
        let [own_y, indices] = rows_of(by_position, &run);
        for part in &parts {
            recipe.push(
                Dispatch::over_quads(&wgsl::ops::EMBEDDING, [run.len(), y.width], 4)
                    .quads("y", own_y)
                    .quads("table", table.rows(part))
                    .elements("indices", indices)
                    .count("entries", table.rows)
                    .count("first_entry", part.start),
            )?;
        }
    }
    Ok(())
}

fn add_rows(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use backward::*;
    let (dy, dtable) = (Matrix::of(p, DY)?, Matrix::of(p, DTABLE)?);
    let keys = recipe.scratch(dy.rows, 2);
    check_indices(recipe, FaultKind::Index, Matrix::column(p, INDICES)?, dtable.rows, Some(keys))?;
    sort(recipe, keys)?;
    if !p.has(ACCUMULATE) {
        copy::push(recipe, None, copy::element(p, DTABLE), copy::axes(p, [DTABLE; 2]), None)?;
    }
    // One thread may have every key, and takes four in an iteration.
    let unaligned_quads = if dy.is_aligned(4) && dtable.is_aligned(4) { 0 } else { 4 };
    let windows = runs(0..dy.rows, 4 * recipe.capabilities.loop_limit(unaligned_quads));
    let carried = sums::parts_for(recipe, Some(dtable).filter(|_| windows.len() > 1), 2);
    for part in row_runs(&recipe.capabilities, &[Some(dtable)]) {
        for (number, window) in windows.clone().enumerate() {
            recipe.push(
                Dispatch::over_quads(&wgsl::ops::EMBEDDING_BACKWARD, [window.len(), dy.width], 1)
                    .quads("dtable", dtable.rows(&part))
                    .quads("dy", dy)
                    .quads("carried", carried)
                    .elements("keys", keys)
                    .count("first_entry", part.start)
                    .count("side", number % 2)
                    .run(&window),
            )?;
        }
    }
    Ok(())
}

/// A step merges sorted runs into ones of `merged` keys, by comparing keys `gap` apart.
pub(super) fn sort(recipe: &mut Recipe, keys: Matrix) -> Result<(), Refusal> {
    let padded = keys.rows.next_power_of_two();
    let steps: Vec<_> = (1..=padded.ilog2())
        .flat_map(|merged| (0..merged).rev().map(move |gap| [1 << merged, 1 << gap]))
        .collect();
    let stays_in_workgroup = |&[_, gap]: &[usize; 2]| gap <= THREADS;
    steps.chunk_by(|a, b| stays_in_workgroup(a) && stays_in_workgroup(b)).try_for_each(|joined| {
        recipe.push(
            Dispatch::new(&wgsl::ops::SORT_KEYS, (padded / 2).div_ceil(THREADS))
                .elements("keys", keys)
                .count("merged", joined[0][0])
                .count("gap", joined[0][1])
                .count("steps", joined.len()),
        )
    })
}
