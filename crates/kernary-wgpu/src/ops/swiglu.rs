//! SwiGLU, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::families::Gated;
use kernary_core::ops::{swiglu, swiglu_backward};

use crate::dispatch::Dispatch;
use crate::matrix::{Matrix, rows_of};
use crate::recipe::{Gpu, Recipe};
use crate::tiles::row_runs;
use crate::wgsl;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use swiglu::*;
            gpu.kernel("swiglu/quads", &OP, &[GATE, UP, Y], choose)
        },
        {
            use swiglu_backward::*;
            gpu.kernel("swiglu_backward/quads", &OP, &[GATE, UP, DY, DGATE, DUP], choose)
        },
    ]
}

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let &Gated { y, dgate, dup, gate, up, dy, .. } = Gated::of(p.op());
    let (matrices, first) = (Matrix::each(p, [y, dgate, dup, gate, up, dy])?, Matrix::of(p, gate)?);
    if first.is_empty() {
        return Ok(());
    }
    let is_dense = matrices.iter().flatten().all(|matrix| matrix.stride == matrix.width);
    row_runs(&recipe.capabilities, &matrices).into_iter().try_for_each(|run| {
        let block =
            rows_of(matrices, &run).map(|matrix| if is_dense { matrix.map(Matrix::joined) } else { matrix });
        let shape = if is_dense { [1, run.len() * first.width] } else { [run.len(), first.width] };
        let dispatch = Dispatch::over_quads(&wgsl::ops::SWIGLU, shape, 2);
        recipe.push(dispatch.each_by_quads(["y", "dgate", "dup", "gate", "up", "dy"], block))
    })
}
