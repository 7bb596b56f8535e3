//! Gated activations, forward and backward.

use bytemuck::{Pod, Zeroable};
use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{swiglu, swiglu_backward};

use super::Matrix;
use super::elementwise::{self, Deal, Grid};
use crate::recipe::RowsParam;
use crate::{Gpu, Recipe, Source, source_file};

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
    ]
}

const OPERANDS: [&str; 6] = ["gate", "up", "dy", "y", "dgate", "dup"];

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    operands: [RowsParam; OPERANDS.len()],
    grid: Grid,
}

fn choose(p: &Problem, activation: &'static str) -> Result<Recipe, Refusal> {
    let mut operands = [None; OPERANDS.len()];
    for (operand, name) in operands.iter_mut().zip(OPERANDS) {
        *operand = Matrix::optional(p, p.op().slot(name))?;
    }
    let present: Vec<_> = operands.into_iter().flatten().collect();
    let deal = Deal::joining_rows(&present);
    let source = (deal.define(Source::new(&[elementwise::HEADER, source_file!("gated.cu")])))
        .dtype("T", present[0].dtype)
        .symbol("ACTIVATION", activation)
        .flag("BACKWARD", p.op().slot("dy").is_some());
    Ok(Recipe::of(source, &[deal.launch("gated")], move |args| Params {
        operands: operands.map(|matrix| args.rows(matrix)),
        grid: deal.grid,
    }))
}
