//! Picking columns from rows: `top_k` and `sample`. One workgroup has a whole row, so its work cannot be cut.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{sample, top_k};
use kernary_core::{DType, FaultKind, Refusal};

use crate::capabilities::require_iterations;
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::params::Param;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::row_runs;
use crate::wgsl;

/// What a reduction over a workgroup takes of a thread's loops.
const REDUCTION: usize = 66;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("top_k/row", &top_k::OP, top_k::OP.slots_through(top_k::VALUES), rank),
        gpu.kernel("sample/row", &sample::OP, sample::OP.slots_through(sample::SEED), draw),
    ]
}

fn rank(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use top_k::*;
    let matrices = Matrix::each(p, [X, INDICES, VALUES])?;
    let (width, k) = (p.rows(X)?.width, p.rows(INDICES)?.width);
    let rescans = width.div_ceil(THREADS * THREADS);
    let iterations = width.div_ceil(THREADS) + k * (rescans + 20);
    require_iterations(iterations, recipe.capabilities.iterations, "take fewer values")?;
    for run in row_runs(&recipe.capabilities, &matrices).into_iter().filter(|_| k > 0) {
        let [x, indices, values] = rows_of(matrices, &run);
        let dispatch = Dispatch::new(&wgsl::ops::TOP_K, run.len()).count("k", k).count("rescans", rescans);
        recipe.push(dispatch.elements("x", x).elements("indices", indices).elements("values", values))?;
    }
    Ok(())
}

fn draw(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use sample::*;
    let (logits, top_k) = (Matrix::of(p, LOGITS)?, p.integer(TOP_K));
    let matrices = [Some(logits), Matrix::column(p, COUNTERS)?, Matrix::column(p, TOKENS)?];
    let (cuts, len) = ([top_k < logits.width as i64, p.has(TOP_P)], logits.width.div_ceil(THREADS));
    let sweeps = if logits.dtype == DType::Bf16 {
        8
    } else if logits.dtype == DType::F16 {
        10
    } else {
        16
    };
    require_iterations(
        (2 * sweeps + 4) * (len + REDUCTION),
        recipe.capabilities.iterations,
        "use shorter rows",
    )?;
    for run in row_runs(&recipe.capabilities, &matrices) {
        let [x, counters, tokens] = rows_of(matrices, &run);
        recipe.push(
            (Dispatch::in_teams(&wgsl::ops::SAMPLE, run.len(), THREADS).may_fault())
                .flag("CUTS_BY_COUNT", cuts[0])
                .flag("CUTS_BY_WEIGHT", cuts[1])
                .number("SWEEPS", sweeps)
                .elements("x", x)
                .elements("counters", counters)
                .elements("tokens", tokens)
                .count("first", run.start)
                .count("len", len)
                .count("kind", FaultKind::Logits as usize)
                .param("seed", Param::Wide(p.integer(SEED)))
                .float("top_k", move |_| top_k as f64)
                .scalar(TEMPERATURE)
                .scalar(TOP_P),
        )?;
    }
    Ok(())
}
