//! Listing the rows that are not ignored.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::kept_rows::*;

use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::params::Param;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::runs;
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("kept_rows/scan", &OP, &[LABELS, ROWS, KEPT_LABELS, PLACES, IGNORE_INDEX], choose)]
}

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let longest = p.layout(LABELS).len().max(p.layout(ROWS).len());
    // The kernel has three loops over a window.
    let windows = runs(0..longest, recipe.capabilities.loop_limit(0) * THREADS / 2);
    let totals = (windows.len() > 1).then(|| recipe.scratch(windows.len(), 2));
    for only_counts in totals.map(|_| true).into_iter().chain([false]) {
        for (number, window) in windows.clone().enumerate() {
            let mut dispatch = Dispatch::new(&wgsl::ops::KEPT_ROWS, 1).may_fault();
            for slot in [LABELS, ROWS, KEPT_LABELS, PLACES] {
                dispatch = dispatch.elements(slot.name(), Matrix::column(p, slot)?);
            }
            recipe.push(
                (dispatch.elements("totals", totals).run(&window))
                    .count("window", number)
                    .count("only_counts", only_counts.into())
                    .param("ignore_index", Param::Wide(p.integer(IGNORE_INDEX))),
            )?;
        }
    }
    Ok(())
}
