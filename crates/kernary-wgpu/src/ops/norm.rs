//! RMSNorm and LayerNorm, forward and backward, with and without a residual.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::Casting;
use kernary_core::{DType, Refusal};

use super::sums;
use crate::dispatch::{Dispatch, THREADS, quads_each, team_for};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::{File, wgsl};
use crate::tiles::row_runs;

/// Quads for a thread to hold, which leaves registers for many threads. Twice as many still fit.
const HELD: usize = 4;
const MAX_TEAM: usize = 512;
/// The most that the teams' parts of dweight take. It makes 768 workgroups, a few waves of a large GPU.
const PARTS_BYTES: usize = 12 << 20;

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
    fn new(recipe: &Recipe, x: Matrix) -> Self {
        let (quads, wanted) = (x.width.div_ceil(4), quads_each([x.rows, x.width], HELD));
        let size =
            team_for(quads, wanted, if recipe.capabilities.threads >= MAX_TEAM { MAX_TEAM } else { THREADS });
        let fits = quads <= size * 2 * wanted;
        Self { size, held: if fits { quads.div_ceil(size).max(1) } else { wanted }, fits }
    }

    fn in_workgroup(self) -> usize {
        (THREADS / self.size).max(1)
    }

    /// What both passes share. The norms name their slots alike.
    fn dispatch(self, p: &Problem, kernel: File, count: usize, dtype: DType) -> Result<Dispatch, Refusal> {
        let slot = |name| p.op().slot(name);
        let (weight, casting) =
            (Matrix::named(p, "weight")?, slot("casting").map(|slot| Casting::of(p, slot)));
        Ok(Dispatch::in_teams(&[wgsl!("ops/norm_row"), kernel], count, self.size)
            .number("HELD", self.held)
            .flag("FITS", self.fits)
            .flag("CENTERED", casting.is_none())
            .flag("HAS_OFFSET", slot("offset").is_some_and(|slot| p.has(slot)))
            .flag("ROUNDS_EARLY", casting == Some(Casting::Llama) && weight.is_some() && dtype != DType::F32)
            .scalar_or("eps", slot("eps"), 0.0)
            .scalar_or("offset", slot("offset"), 0.0)
            .scalar_or("branch_scale", slot("branch_scale"), 1.0)
            .quads("weight", weight))
    }
}

fn forward(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    const OPERANDS: [&str; 4] = ["x", "y", "residual", "sum"];
    let matrices = Matrix::each_named(p, OPERANDS)?;
    let Some(x) = matrices[0].filter(|x| !x.is_empty()) else { return Ok(()) };
    let teams = Teams::new(recipe, x);
    for run in row_runs(&recipe.capabilities, &matrices) {
        let dispatch = teams.dispatch(p, wgsl!("ops/norm"), run.len(), x.dtype)?;
        let dispatch = dispatch.each_by_quads(OPERANDS, rows_of(matrices, &run));
        recipe.push(dispatch.quads("bias", Matrix::named(p, "bias")?))?;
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
    let (teams, sums) = (Teams::new(recipe, x), Matrix::each_named(p, ["dweight", "dbias"])?);
    let runs = row_runs(&recipe.capabilities, &matrices);

    let most = match sums {
        [None, None] => usize::MAX,
        _ => (PARTS_BYTES / size_of::<f32>() / x.width.next_multiple_of(4) / runs.len().max(1)).max(1),
    };
    let count_for = |rows: usize| rows.min(most).next_multiple_of(teams.in_workgroup());
    let part_rows = runs.iter().map(|run| count_for(run.len())).sum();
    let parts = sums.map(|sums| sums::parts_for(recipe, sums, part_rows));
    let mut first = 0;
    for run in runs {
        let own = first..first + count_for(run.len());
        recipe.push(
            (teams.dispatch(p, wgsl!("ops/norm_backward"), own.len(), x.dtype)?)
                .each_by_quads(OPERANDS, rows_of(matrices, &run))
                .each_by_quads(["dweight_parts", "dbias_parts"], rows_of(parts, &own)),
        )?;
        first = own.end;
    }
    parts.into_iter().zip(sums).try_for_each(|(parts, sums)| sums::push_columns(recipe, parts, sums))
}
