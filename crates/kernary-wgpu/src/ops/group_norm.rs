//! GroupNorm, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::formula::lowering::Reduction;
use kernary_core::ops::families::Norm;
use kernary_core::ops::{group_norm as forward, group_norm_backward as backward};

use super::sums;
use crate::dispatch::{Dispatch, THREADS, team_for};
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::spans::Spans;
use crate::tiles::row_runs;
use crate::wgsl;

const QUADS_EACH: usize = 8;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use forward::*;
            gpu.kernel("group_norm/team", &OP, &[X, Y, WEIGHT, BIAS, GROUPS, EPS], choose)
        },
        {
            use backward::*;
            let slots = &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, GROUPS, EPS];
            gpu.kernel("group_norm_backward/team", &OP, slots, choose)
        },
    ]
}

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let slots = Norm::of(p.op());
    let data = [slots.x, slots.dy, slots.y, slots.dx];
    p.require_contiguous(&data)?;
    let (layout, groups) = (p.layout(slots.x), p.integer(slots.groups) as usize);
    let (channels, pixels) = (layout.shape()[1], layout.shape()[2..].iter().product::<usize>());
    let (samples, group_channels) =
        (if layout.is_empty() { 0 } else { layout.shape()[0] }, channels / groups);
    let in_rows_of =
        |count, width| data.map(|slot| p.has(slot).then(|| Matrix::shaped(p, slot, [count, width], width)));
    let by_channel = in_rows_of(samples * channels, pixels);

    let sums = Matrix::each(p, [slots.dweight, slots.dbias])?;
    let parts = sums.map(|sums| sums::parts_for(recipe, sums, samples));
    let statistics = sums.iter().any(Option::is_some).then(|| recipe.scratch(samples * groups, 2));
    for run in row_runs(&recipe.capabilities, &in_rows_of(samples * groups, group_channels * pixels)) {
        let rows = run.start * group_channels..run.end * group_channels;
        let (own @ [x, dy, ..], [statistics]) = (rows_of(by_channel, &rows), rows_of([statistics], &run));
        let quads = group_channels * pixels.div_ceil(4);
        let team = team_for(quads, QUADS_EACH, THREADS);
        let spans = Spans::new(quads, recipe.capabilities.loop_limit(7) * team);
        spans.push(recipe, run.len(), 0..2, || {
            Ok(Dispatch::in_teams(&wgsl::ops::GROUP_NORM, run.len() * spans.count, team)
                .each_by_quads(["x", "dy", "y", "dx"], own)
                .elements("weight", Matrix::column(p, slots.weight)?)
                .elements("bias", Matrix::column(p, slots.bias)?)
                .elements("statistics", statistics)
                .count("first_group", run.start)
                .count("groups", groups)
                .count("group_channels", group_channels)
                .scalar(slots.eps))
        })?;
        if statistics.is_some() {
            let team = team_for(pixels.div_ceil(4), QUADS_EACH, THREADS);
            let spans = Spans::new(pixels, recipe.capabilities.loop_limit(2) * team * 4);
            spans.push(recipe, rows.len(), 0..1, || {
                Ok(Dispatch::in_teams(&wgsl::ops::GROUP_NORM_CHANNELS, rows.len() * spans.count, team)
                    .each_by_quads(["x", "dy"], [x, dy])
                    .elements("statistics", statistics)
                    .elements("dweight_parts", parts[0])
                    .elements("dbias_parts", parts[1])
                    .count("first_row", rows.start)
                    .count("channels", channels)
                    .count("group_channels", group_channels))
            })?;
        }
    }
    sums::push_columns(recipe, Reduction::Sum, parts, sums)
}
