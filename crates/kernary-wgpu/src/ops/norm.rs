//! The backward passes of RMSNorm and LayerNorm, and their forward passes with a residual. Without one, the formula
//! is within 8% on an H200. Backward it is up to 15% slower.

use std::cmp::Reverse;
use std::ops::Range;

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::formula::lowering::Reduction;
use kernary_core::ops::families::Norm;
use kernary_core::ops::{Casting, add_layer_norm, add_layer_norm_backward, layer_norm_backward};
use kernary_core::{DType, Refusal};

use super::sums;
use crate::dispatch::Dispatch;
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::File;
use crate::spans::Spans;
use crate::teams::{HELD, PARTS_BYTES, Teams};
use crate::tiles::{row_runs, runs};
use crate::wgsl;

/// The most quads for a thread to hold while its team can grow. The backward pass keeps four times as much for each.
const FORWARD_HELD: usize = 8;
const BACKWARD_HELD: usize = 6;
/// The most quads that a thread moves for a stripe, over all its readings. The backward pass reduces for each row
/// that it walks, which is counted in.
const FORWARD_QUADS: usize = 10 * HELD;
const BACKWARD_QUADS: usize = 20 * HELD;

macro_rules! kernel {
    ($gpu:expr, $op:ident, $choose:ident, $slots:expr) => {{
        use kernary_core::ops::$op::*;
        $gpu.kernel(concat!(stringify!($op), "/team"), &OP, &$slots, $choose)
    }};
}

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        kernel!(
            gpu,
            add_rms_norm,
            forward,
            [X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING]
        ),
        kernel!(gpu, add_layer_norm, forward, [X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, BIAS, EPS]),
        kernel!(gpu, rms_norm_backward, backward, [X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING]),
        kernel!(gpu, layer_norm_backward, backward, [X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS]),
        kernel!(
            gpu,
            add_rms_norm_backward,
            backward,
            [SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING]
        ),
        kernel!(
            gpu,
            add_layer_norm_backward,
            backward,
            [SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS]
        ),
    ]
}

/// What both passes share.
fn dispatch(
    p: &Problem,
    kernel: &'static File,
    teams: Teams,
    count: usize,
    x: Matrix,
) -> Result<Dispatch, Refusal> {
    let slots = Norm::of(p.op());
    let is_llama = !is_centered(p) && Casting::of(p, slots.casting) == Casting::Llama;
    Ok(Dispatch::in_stripes(kernel, [count, x.width], teams.size, teams.held)
        .flag("FITS", teams.fits)
        .flag("CENTERED", is_centered(p))
        .flag("HAS_OFFSET", p.has(slots.offset))
        .flag("ROUNDS_EARLY", is_llama && p.has(slots.weight) && x.dtype != DType::F32)
        .scalar(slots.eps)
        .scalar(slots.offset)
        .scalar(slots.branch_scale)
        .each_by_stripes(["weight"], Matrix::each(p, [slots.weight])?))
}

fn is_centered(p: &Problem) -> bool {
    [&layer_norm_backward::OP, &add_layer_norm::OP, &add_layer_norm_backward::OP].contains(&p.op())
}

/// The stages before the last. Only LayerNorm needs the mean.
fn stages(p: &Problem) -> Range<usize> {
    usize::from(!is_centered(p))..2
}

fn forward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    const OPERANDS: [&str; 4] = ["x", "y", "residual", "sum"];
    let slots = Norm::of(p.op());
    let matrices = Matrix::each(p, [slots.x, slots.y, slots.residual, slots.sum])?;
    let Some(x) = matrices[0].filter(|x| !x.is_empty()) else { return Ok(()) };
    let teams = Teams::on_rows(&recipe.capabilities, [x.rows, x.width], FORWARD_HELD);
    let spans = Spans::new(x.width, recipe.capabilities.loop_limit(FORWARD_QUADS) * teams.stripe());
    for run in row_runs(&recipe.capabilities, &matrices) {
        spans.push(recipe, run.len(), stages(p), || {
            Ok((dispatch(p, &wgsl::ops::NORM, teams, run.len() * spans.count, x)?)
                .flag("EARLY_AFFINE", teams.fetch_early())
                .each_by_stripes(OPERANDS, rows_of(matrices, &run))
                .each_by_stripes(["bias"], Matrix::each(p, [slots.bias])?))
        })?;
    }
    Ok(())
}

fn backward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    const OPERANDS: [&str; 5] = ["x", "dx", "dy", "dsum", "dbranch"];
    let slots @ &Norm { x, sum, dx, dy, dsum, dresidual, .. } = Norm::of(p.op());
    // Without a residual there is no branch, and `dresidual` is never set.
    let by_row =
        if dresidual.exists() { [sum, dresidual, dy, dsum, dx] } else { [x, dx, dy, dsum, dresidual] };
    let matrices = Matrix::each(p, by_row)?;
    let Some(x) = matrices[0].filter(|x| x.width > 0) else { return Ok(()) };
    let (teams, sums) = (
        Teams::on_rows(&recipe.capabilities, [x.rows, x.width], BACKWARD_HELD),
        Matrix::each(p, [slots.dweight, slots.dbias])?,
    );
    let stripes = recipe.capabilities.loop_limit(BACKWARD_QUADS);
    let spans = Spans::new(x.width, stripes * teams.stripe());

    let in_workgroup = teams.in_workgroup();
    let affordable = PARTS_BYTES / size_of::<f32>() / x.width.next_multiple_of(4);
    let most = teams.resident_workgroups().min(affordable).max(1);
    let walkers_for = |run: &Range<usize>| run.len().div_ceil(in_workgroup).min(most);
    let most_rows = most * in_workgroup * (stripes / spans.len.div_ceil(teams.stripe()));
    // Later runs add to the parts of the first, so it must have the most.
    let mut bound_runs = row_runs(&recipe.capabilities, &matrices);
    bound_runs.sort_by_key(|run| Reverse(run.len()));
    let parts = sums.map(|sums| sums::parts_for(recipe, sums, bound_runs.first().map_or(0, walkers_for)));

    let mut passes = vec![(matrices, parts)];
    if let (2.., [x, _, dy, dsum, dbranch @ Some(_)]) = (spans.count, matrices) {
        // With the spans' parts, all the results would pass WebGPU's eight bindings.
        passes[0].0[4] = None;
        passes.push(([x, None, dy, dsum, dbranch], [None; 2]));
    }
    for (number, run) in bound_runs.into_iter().flat_map(|run| runs(run, most_rows)).enumerate() {
        let walkers = walkers_for(&run);
        for &(matrices, parts) in &passes {
            spans.push(recipe, run.len(), stages(p), || {
                Ok((dispatch(p, &wgsl::ops::NORM_BACKWARD, teams, walkers * spans.count * in_workgroup, x)?)
                    .number("ACROSS", teams.size)
                    .flag("ADDS", number > 0)
                    .count("walkers", walkers)
                    .each_by_stripes(OPERANDS, rows_of(matrices, &run))
                    .each_by_quads(["dweight_parts", "dbias_parts"], parts))
            })?;
        }
    }
    sums::push_columns(recipe, Reduction::Sum, parts, sums)
}
