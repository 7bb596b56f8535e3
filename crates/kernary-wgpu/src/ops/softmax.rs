//! Softmax, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{softmax as forward, softmax_backward as backward};

use crate::dispatch::{Dispatch, STRIPE_THREADS, quads_each, team_for};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::{File, wgsl};
use crate::tiles::row_runs;

const HELD: usize = 4;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use forward::*;
            gpu.kernel("softmax/team", &OP, &[X, Y, LOG], |p, recipe| {
                choose(p, recipe, wgsl!("ops/softmax"), ["x", "y"], ["x", "y"], LOG)
            })
        },
        {
            use backward::*;
            gpu.kernel("softmax_backward/team", &OP, &[Y, DY, DX, LOG], |p, recipe| {
                choose(p, recipe, wgsl!("ops/softmax_backward"), ["y", "dy", "dx"], ["x", "dy", "dx"], LOG)
            })
        },
    ]
}

/// For `exponentials.wgsl`.
pub(super) fn over_rows(files: &[File], rows: usize, width: usize) -> Dispatch {
    let held = quads_each([rows, width], HELD);
    let team = team_for(width.div_ceil(4), 2 * held, STRIPE_THREADS);
    Dispatch::in_stripes(&[&[wgsl!("ops/exponentials")], files].concat(), [rows, width], team, held)
}

fn choose<const N: usize>(
    p: &Problem,
    recipe: &mut Recipe,
    kernel: File,
    slots: [&str; N],
    names: [&'static str; N],
    log: Slot,
) -> Result<(), Refusal> {
    let matrices = Matrix::each_named(p, slots)?;
    let Some(x) = matrices[0].filter(|x| !x.is_empty()) else { return Ok(()) };
    row_runs(&recipe.capabilities, &matrices).into_iter().try_for_each(|run| {
        let dispatch = over_rows(&[kernel], run.len(), x.width).flag("LOG", p.has(log));
        recipe.push(dispatch.each_by_stripes(names, rows_of(matrices, &run)))
    })
}
