//! Gated activations, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{Approximate, geglu, geglu_backward, swiglu, swiglu_backward};

use crate::dispatch::Dispatch;
use crate::matrix::Matrix;
use crate::recipe::{Gpu, Recipe};
use crate::shader::wgsl;
use crate::tiles::blocks;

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
        {
            use geglu::*;
            gpu.kernel("geglu/quads", &OP, &[GATE, UP, Y, APPROXIMATE], choose)
        },
        {
            use geglu_backward::*;
            gpu.kernel("geglu_backward/quads", &OP, &[GATE, UP, DY, DGATE, DUP, APPROXIMATE], choose)
        },
    ]
}

const OPERANDS: [&str; 6] = ["y", "dgate", "dup", "gate", "up", "dy"];

fn choose(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let approximate = p.op().slot("approximate").map(|slot| Approximate::of(p, slot));
    for block in blocks(&recipe.capabilities, Matrix::each_named(p, OPERANDS)?) {
        let Some(shape) = block.iter().flatten().next() else { continue };
        let dispatch = Dispatch::over_quads(&[wgsl!("ops/gated")], [shape.rows, shape.width], 2)
            .flag("IS_GELU", approximate.is_some())
            .flag("IS_TANH", approximate == Some(Approximate::Tanh));
        recipe.push(dispatch.each_by_quads(OPERANDS, block))?;
    }
    Ok(())
}
