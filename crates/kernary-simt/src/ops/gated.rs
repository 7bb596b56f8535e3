//! Gated activations, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{Approximate, geglu, geglu_backward, swiglu, swiglu_backward};

use super::Matrix;
use super::elementwise::Deal;
use crate::{Gpu, Recipe, Source, fields};

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use swiglu::*;
            gpu.kernel("swiglu/vector", &OP, &[GATE, UP, Y], |_, p| choose(p, "silu"))
        },
        {
            use swiglu_backward::*;
            gpu.kernel("swiglu_backward/vector", &OP, &[GATE, UP, DY, DGATE, DUP], |_, p| choose(p, "silu"))
        },
        {
            use geglu::*;
            gpu.kernel("geglu/vector", &OP, &[GATE, UP, Y, APPROXIMATE], |_, p| {
                choose(p, gelu(p, APPROXIMATE))
            })
        },
        {
            use geglu_backward::*;
            let slots = &[GATE, UP, DY, DGATE, DUP, APPROXIMATE];
            gpu.kernel("geglu_backward/vector", &OP, slots, |_, p| choose(p, gelu(p, APPROXIMATE)))
        },
    ]
}

fn gelu(p: &Problem, approximate: Slot) -> &'static str {
    if Approximate::of(p, approximate) == Approximate::Tanh { "gelu_tanh" } else { "gelu" }
}

const OPERANDS: [&str; 6] = ["gate", "up", "dy", "y", "dgate", "dup"];

fn choose(p: &Problem, activation: &'static str) -> Result<Recipe, Refusal> {
    let operands = Matrix::each(p, OPERANDS.map(|name| p.op().slot(name)))?;
    let present: Vec<_> = operands.into_iter().flatten().collect();
    let deal = Deal::joining_rows(&present);
    let source = (deal.define(Source::portable("gated.cu")))
        .dtype("T", present[0].dtype)
        .symbol("ACTIVATION", activation)
        .flag("BACKWARD", p.op().slot("dy").is_some());
    Ok(Recipe::of(source, &[deal.launch("gated")], move |args| {
        let [gate, up, dy, y, dgate, dup] = operands.map(|matrix| args.rows(matrix));
        fields! { gate, up, dy, y, dgate, dup, grid: deal.grid() }
    }))
}
