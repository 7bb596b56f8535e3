//! RMSNorm and LayerNorm, forward and backward, with and without a residual.

use std::cmp::Reverse;
use std::ops::Range;

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::Casting;
use kernary_core::{DType, Refusal};

use super::sums;
use crate::dispatch::{Dispatch, STRIPE_THREADS, THREADS, quads_each, team_for};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::{File, wgsl};
use crate::spans::Spans;
use crate::tiles::{row_runs, runs};

/// The most quads for a thread to hold while its team can grow. The backward pass keeps four times as much for each.
const FORWARD_HELD: usize = 8;
const BACKWARD_HELD: usize = 6;
/// What a thread holds of a narrow row, and of each stripe of one that is too wide.
const HELD: usize = 4;
/// So many neighbours read a whole cache line of 16-bit data.
const NARROW_TEAM: usize = 8;
const MAX_TEAM: usize = 512;
/// Teams up to this size fetch the weights before the reductions. Larger ones have no registers to spare.
const EARLY_TEAM: usize = 32;
/// The most that the workgroups' parts of dweight take.
const PARTS_BYTES: usize = 12 << 20;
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
        kernel!(gpu, rms_norm, forward, [X, Y, WEIGHT, EPS, OFFSET, CASTING]),
        kernel!(gpu, layer_norm, forward, [X, Y, WEIGHT, BIAS, EPS]),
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

/// How teams hold rows of one width.
#[derive(Clone, Copy)]
struct Teams {
    size: usize,
    held: usize,
    fits: bool,
}

impl Teams {
    fn new(recipe: &Recipe, x: Matrix, most_held: usize) -> Self {
        let (quads, each) = (x.width.div_ceil(4), |wanted| quads_each([x.rows, x.width], wanted));
        let largest = if recipe.capabilities.threads >= MAX_TEAM { MAX_TEAM } else { THREADS };
        let size = team_for(quads, each(most_held), largest).max(team_for(quads, HELD, NARROW_TEAM));
        let (needed, fits) = (quads.div_ceil(size), quads <= size * 2 * each(HELD));
        // An even number can move in pairs.
        let held = if needed > 1 { needed.next_multiple_of(2) } else { 1 };
        Self { size, held: if fits { held } else { each(HELD) }, fits }
    }

    fn stripe(self) -> usize {
        self.size * self.held * 4
    }

    /// The backward pass's threads: as many as the registers of an H200 hold at once.
    fn backward_threads(self) -> usize {
        match self.held {
            ..=4 => 4 << 14,
            5..=6 => 3 << 14,
            _ => 2 << 14,
        }
    }

    /// What both passes share. The norms name their slots alike.
    fn dispatch(self, p: &Problem, files: &[File], count: usize, x: Matrix) -> Result<Dispatch, Refusal> {
        let slot = |name| p.op().slot(name);
        let (weight, casting) =
            (Matrix::named(p, "weight")?, slot("casting").map(|slot| Casting::of(p, slot)));
        Ok(Dispatch::in_stripes(
            &[&[wgsl!("ops/norm_row")], files].concat(),
            [count, x.width],
            self.size,
            self.held,
        )
        .flag("FITS", self.fits)
        .flag("CENTERED", casting.is_none())
        .flag("HAS_OFFSET", slot("offset").is_some_and(|slot| p.has(slot)))
        .flag("ROUNDS_EARLY", casting == Some(Casting::Llama) && weight.is_some() && x.dtype != DType::F32)
        .scalar_or("eps", slot("eps"), 0.0)
        .scalar_or("offset", slot("offset"), 0.0)
        .scalar_or("branch_scale", slot("branch_scale"), 1.0)
        .each_by_stripes(["weight"], [weight]))
    }
}

/// The stages before the last. Only LayerNorm, which has no casting, needs the mean.
fn stages(p: &Problem) -> Range<usize> {
    usize::from(p.op().slot("casting").is_some())..2
}

fn forward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    const OPERANDS: [&str; 4] = ["x", "y", "residual", "sum"];
    let matrices = Matrix::each_named(p, OPERANDS)?;
    let Some(x) = matrices[0].filter(|x| !x.is_empty()) else { return Ok(()) };
    let teams = Teams::new(recipe, x, FORWARD_HELD);
    let spans = Spans::new(x.width, recipe.capabilities.walk(FORWARD_QUADS) * teams.stripe());
    for run in row_runs(&recipe.capabilities, &matrices) {
        spans.push(recipe, run.len(), stages(p), || {
            Ok((teams.dispatch(p, &[wgsl!("ops/norm")], run.len() * spans.count, x)?)
                .flag("EARLY_AFFINE", teams.fits && teams.size <= EARLY_TEAM)
                .each_by_stripes(OPERANDS, rows_of(matrices, &run))
                .each_by_stripes(["bias"], [Matrix::named(p, "bias")?]))
        })?;
    }
    Ok(())
}

fn backward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    const OPERANDS: [&str; 5] = ["x", "dx", "dy", "dsum", "dbranch"];
    let has_residual = p.op().slot("dresidual").is_some();
    let matrices = Matrix::each_named(
        p,
        if has_residual { ["sum", "dresidual", "dy", "dsum", "dx"] } else { OPERANDS },
    )?;
    let Some(x) = matrices[0].filter(|x| x.width > 0) else { return Ok(()) };
    let (teams, sums) = (Teams::new(recipe, x, BACKWARD_HELD), Matrix::each_named(p, ["dweight", "dbias"])?);
    let stripes = recipe.capabilities.walk(BACKWARD_QUADS);
    let spans = Spans::new(x.width, stripes * teams.stripe());

    let in_workgroup = (STRIPE_THREADS / teams.size).max(1);
    let affordable = PARTS_BYTES / size_of::<f32>() / x.width.next_multiple_of(4);
    let most = (teams.backward_threads() / (in_workgroup * teams.size)).min(affordable).max(1);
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
    let files = [wgsl!("team/columns"), wgsl!("ops/norm_backward")];
    for (number, run) in bound_runs.into_iter().flat_map(|run| runs(run, most_rows)).enumerate() {
        let walkers = walkers_for(&run);
        for &(matrices, parts) in &passes {
            spans.push(recipe, run.len(), stages(p), || {
                Ok((teams.dispatch(p, &files, walkers * spans.count * in_workgroup, x)?)
                    .number("ACROSS", teams.size)
                    .flag("ADDS", number > 0)
                    .count("walkers", walkers)
                    .each_by_stripes(OPERANDS, rows_of(matrices, &run))
                    .each_by_quads(["dweight_parts", "dbias_parts"], parts))
            })?;
        }
    }
    sums::push_columns(recipe, parts, sums)
}
