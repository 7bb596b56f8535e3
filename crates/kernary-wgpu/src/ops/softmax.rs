//! Softmax, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{softmax as forward, softmax_backward as backward};

use crate::dispatch::{Dispatch, STRIPE_THREADS, quads_each, team_for};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::File;
use crate::spans::Spans;
use crate::tiles::row_runs;
use crate::wgsl;

const HELD: usize = 4;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use forward::*;
            gpu.kernel("softmax/team", &OP, &[X, Y, LOG], |p, recipe| {
                choose(p, recipe, &wgsl::ops::SOFTMAX, [X, Y], ["x", "y"], LOG, 2)
            })
        },
        {
            use backward::*;
            gpu.kernel("softmax_backward/team", &OP, &[Y, DY, DX, LOG], |p, recipe| {
                choose(p, recipe, &wgsl::ops::SOFTMAX_BACKWARD, [Y, DY, DX], ["x", "dy", "dx"], LOG, 1)
            })
        },
    ]
}

/// Pushes a kernel on `exponentials.wgsl` that reduces in so many `stages`. `with_operands` completes it.
pub(super) fn push_rows(
    recipe: &mut Recipe,
    kernel: &'static File,
    [rows, width]: [usize; 2],
    stages: usize,
    with_operands: impl Fn(Dispatch) -> Dispatch,
) -> Result<(), Refusal> {
    let held = quads_each([rows, width], HELD);
    let team = team_for(width.div_ceil(4), 2 * held, STRIPE_THREADS);
    // A row's first quad may start three elements before it. Two readings and a writing move five tensors at most.
    let spans = Spans::new((width + 3).div_ceil(team * held * 4), recipe.capabilities.loop_limit(5 * held));
    spans.push(recipe, rows, 0..stages, || {
        Ok(with_operands(Dispatch::in_stripes(kernel, [rows.saturating_mul(spans.count), width], team, held)))
    })
}

fn choose<const N: usize>(
    p: &Problem,
    recipe: &mut Recipe,
    kernel: &'static File,
    slots: [Slot; N],
    names: [&'static str; N],
    log: Slot,
    stages: usize,
) -> Result<(), Refusal> {
    let matrices = Matrix::each(p, slots)?;
    let Some(x) = matrices[0].filter(|x| !x.is_empty()) else { return Ok(()) };
    row_runs(&recipe.capabilities, &matrices).into_iter().try_for_each(|run| {
        push_rows(recipe, kernel, [run.len(), x.width], stages, |dispatch| {
            dispatch.flag("LOG", p.has(log)).each_by_stripes(names, rows_of(matrices, &run))
        })
    })
}
