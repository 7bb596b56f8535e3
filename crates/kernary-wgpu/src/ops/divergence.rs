//! KL and Jensen-Shannon divergences.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{KlReduction, jsd, kl_div};

use super::sums::Total;
use crate::dispatch::{Dispatch, Param, THREADS};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::shader::wgsl;
use crate::tiles::{blocks, row_runs, runs};

const TURNS: usize = 4;
const OPERANDS: [&str; 5] = ["x", "goal", "dx", "losses", "dlosses"];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use kl_div::*;
            let slots = &[X, TARGET, LOSS, DX, DLOSS, REDUCTION, LOG_TARGET, GRAD_SCALE];
            gpu.kernel("kl_div/quads", &OP, slots, |p, recipe| {
                choose(p, recipe, "target", KlReduction::of(p, REDUCTION))
            })
        },
        {
            use jsd::*;
            let slots = &[X, LOG_TARGET, LOSS, DX, DLOSS, LABELS, IGNORE_INDEX, BETA, GRAD_SCALE];
            gpu.kernel("jsd/quads", &OP, slots, |p, recipe| {
                choose(p, recipe, "log_target", KlReduction::BatchMean)
            })
        },
    ]
}

fn choose(p: &Problem, recipe: &mut Recipe, goal: &str, reduction: KlReduction) -> Result<(), Refusal> {
    let (slot, is_summed) = (|name| p.op().slot(name), reduction != KlReduction::None);
    let (beta, labels) = (slot("beta"), Matrix::column(p, slot("labels"))?);
    let ignore_index = || Param::Wide(slot("ignore_index").map_or(0, |slot| p.integer(slot)));
    let mut matrices = Matrix::each_named(p, ["x", goal, "dx", "loss", "dloss"])?;
    let [loss, dloss] = [3, 4].map(|index| matrices[index].take_if(|_| is_summed));
    let Some(x) = matrices[0] else { return Ok(()) };
    let share = match reduction {
        KlReduction::BatchMean => 1.0 / x.rows.max(1) as f64,
        KlReduction::Mean => 1.0 / (x.rows * x.width).max(1) as f64,
        _ => 1.0,
    };

    let counted_share = labels.map(|_| recipe.scratch(1, 2));
    let mut pieces: Vec<_> =
        blocks(&recipe.capabilities, matrices).into_iter().map(|block| (block, None)).collect();
    if labels.is_some() {
        for run in runs(0..x.rows, recipe.capabilities.walk(0) * THREADS) {
            let count = Dispatch::in_teams(&[wgsl!("ops/count_rows")], 1, THREADS)
                .param("ignore_index", ignore_index());
            recipe.push(count.run(&run).elements("labels", labels).elements("share", counted_share))?;
        }
        let piece = |run| (rows_of(matrices, &run), rows_of([labels], &run)[0]);
        pieces = row_runs(&recipe.capabilities, &matrices).into_iter().map(piece).collect();
    }

    let terms_of = |(block, labels): ([Option<Matrix>; 5], Option<Matrix>)| {
        let shape = block[0].map_or([0; 2], |x| [x.rows, x.width]);
        Dispatch::over_quads(&[wgsl!("tally"), wgsl!("ops/divergence")], shape, TURNS)
            .team(THREADS)
            .flag("IS_JSD", beta.is_some())
            .flag("GOAL_IS_LOG", slot("log_target").is_some_and(|slot| p.has(slot)))
            .each_by_quads(OPERANDS, block)
            .elements("labels", labels)
            .elements("dloss", dloss)
            .elements("counted_share", counted_share)
            .param("ignore_index", ignore_index())
            .float("share", move |_| share)
            .scalar_or("grad_scale", slot("grad_scale"), 1.0)
            .scalar_or("beta", beta, 0.0)
            .float("student_share", move |frame| 1.0 - beta.map_or(0.0, |beta| frame.scalar(beta)))
    };
    let dispatches: Vec<_> = pieces.into_iter().map(terms_of).collect();
    let parts =
        is_summed.then(|| recipe.scratch(1, dispatches.iter().map(|dispatch| dispatch.workgroups).sum()));
    let mut first = 0;
    for dispatch in dispatches {
        let own = first..first + dispatch.workgroups;
        recipe.push(dispatch.elements("parts", parts.map(|parts| parts.columns(&own))))?;
        first = own.end;
    }
    let total = Total { factor: share, device_factor: counted_share, ..Total::PLAIN };
    parts.map_or(Ok(()), |parts| total.push(recipe, parts, loss))
}
