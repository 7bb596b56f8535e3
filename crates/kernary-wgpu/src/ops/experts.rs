//! The steps of a mixture of experts.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::families::Grouped;
use kernary_core::ops::{expert_routing, gather_sum, grouped_gemm, grouped_outer};
use kernary_core::{FaultKind, Refusal};

use super::copy;
use super::embedding::{check_indices, sort};
use super::product::{DEPTH, SIDE};
use crate::dispatch::{Dispatch, THREADS};
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::tiles::{row_runs, tiles};
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel(
            "expert_routing/sorted",
            &expert_routing::OP,
            expert_routing::OP.slots_through(expert_routing::PLACES),
            route,
        ),
        gpu.kernel(
            "grouped_gemm/tiled",
            &grouped_gemm::OP,
            grouped_gemm::OP.slots_through(grouped_gemm::BIAS),
            grouped,
        ),
        gpu.kernel(
            "grouped_outer/tiled",
            &grouped_outer::OP,
            grouped_outer::OP.slots_through(grouped_outer::B_ROWS),
            grouped,
        ),
        gpu.kernel(
            "gather_sum/quads",
            &gather_sum::OP,
            gather_sum::OP.slots_through(gather_sum::WEIGHTS),
            sum,
        ),
    ]
}

fn require_at_most(limit: usize, things: &str, count: usize) -> Result<(), Refusal> {
    if count > limit {
        Err(Refusal::new(format!("takes up to {limit} {things}, got {count}")))
    } else {
        Ok(())
    }
}

fn route(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use expert_routing::*;
    let (index, experts) = (p.layout(TOP_K_INDEX), p.layout(ENDS).len());
    let keys = recipe.scratch(index.len(), 2);
    check_indices(recipe, FaultKind::Expert, Matrix::column(p, TOP_K_INDEX)?, experts + 1, Some(keys))?;
    sort(recipe, keys)?;
    let mut dispatch = Dispatch::new(&wgsl::ops::EXPERT_ROUTING, index.len().max(experts).div_ceil(THREADS));
    for slot in [ENDS, CHOICES, TOKENS, PLACES] {
        dispatch = dispatch.elements(slot.name(), Matrix::column(p, slot)?);
    }
    recipe.push(dispatch.elements("keys", keys).count("each", index.shape()[1]))
}

fn sum(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use gather_sum::*;
    let (table, y, terms) = (Matrix::of(p, TABLE)?, Matrix::of(p, Y)?, p.layout(ROWS).shape()[1]);
    require_at_most(recipe.capabilities.loop_limit(1), "terms in a sum", terms)?;
    let lists = [Matrix::column(p, ROWS)?, Matrix::column(p, WEIGHTS)?];
    for run in row_runs(&recipe.capabilities, &[Some(y)]) {
        let [rows, weights] =
            lists.map(|list| list.map(|list| list.rows(&(run.start * terms..run.end * terms))));
        recipe.push(
            Dispatch::over_quads(&wgsl::ops::GATHER_SUM, [run.len(), y.width], 1)
                .quads("y", y.rows(&run))
                .quads("table", table)
                .elements("rows", rows)
                .elements("weights", weights)
                .count("terms", terms),
        )?;
    }
    Ok(())
}

fn grouped(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (slots, is_outer) = (Grouped::of(p.op()), *p.op() == grouped_outer::OP);
    let (stacked, plain) = if is_outer { (slots.c, slots.b) } else { (slots.b, slots.c) };
    let (layout, a) = (p.layout(stacked), Matrix::of(p, slots.a)?);
    let &[groups, height, n] = layout.shape() else { unreachable!("core checks the rank") };
    let rows = p.optional(slots.a_rows).map_or(a.rows, |listed| listed.len());
    let [m, k] = if is_outer { [height, rows] } else { [rows, height] };
    // The walk over the groups may take half as many iterations as the sum.
    let iterations = recipe.capabilities.loop_limit(0);
    require_at_most(iterations / 2, "groups", groups)?;
    require_at_most(iterations * DEPTH, "terms in a sum", k)?;

    let strides = [0, 1, 2].map(|dim| if layout.shape()[dim] > 1 { layout.strides()[dim] } else { 0 });
    let runs = tiles(
        &recipe.capabilities,
        [groups.max(1), height, n],
        1,
        &[strides.map(|it| it * layout.dtype().size())],
    );
    for [run, ..] in runs {
        let run = run.start..run.end.min(groups);
        let matrices = copy::element(p, stacked)
            .moving(&run, strides[0])
            .moving(&(0..height), strides[1])
            .moving(&(0..n), strides[2]);
        let len = run.len() + usize::from(!is_outer && run.end == groups);
        let down = if is_outer { len * m.div_ceil(SIDE) } else { m.min(m / SIDE + len) };
        let mut dispatch = Dispatch::new(&wgsl::ops::GROUPED, down * n.div_ceil(SIDE))
            .number("DEPTH", DEPTH)
            .may_fault()
            .count("kind", FaultKind::GroupEnd as usize)
            .flag("OUTER", is_outer)
            .flag("A_TERMS_ARE_NEAR", !is_outer)
            .flag("B_TERMS_ARE_NEAR", !is_outer && strides[1] == 1)
            .elements("a", a)
            .elements(stacked.name(), Some(matrices).filter(|_| !layout.is_empty()))
            .elements(plain.name(), Matrix::of(p, plain)?)
            .elements("bias", Matrix::optional(p, slots.bias)?)
            .run(&(run.start..run.start + len));
        for slot in [slots.ends, slots.a_rows, slots.b_rows] {
            dispatch = dispatch.elements(slot.name(), Matrix::column(p, slot)?);
        }
        let names = ["m", "n", "k", "rows", "group_stride", "row_stride", "column_stride"];
        let counts = names.into_iter().zip([m, n, k, rows].into_iter().chain(strides));
        recipe.push(counts.fold(dispatch, |dispatch, (name, count)| dispatch.count(name, count)))?;
    }
    Ok(())
}
