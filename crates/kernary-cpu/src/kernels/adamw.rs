//! AdamW, in one pass over parts of the tensors.
//!
//! `p · (1 − η·weight_decay) − η·quotient` is `p − η·u` for LAMB's `u`, a form that keeps a decay too small to
//! change `1 − η·weight_decay` in f32.

use kernary_core::Result;
use kernary_core::ops::adamw::*;

use super::optimizer::{COST, Parameter, State, Step, advance, descend};
use super::{CpuKernel, dense};
use crate::blocks::blocks;
use crate::operands::Operands;
use crate::parallel::{self, GRAIN};
use crate::simd::{Isa, Vector, vectorized};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "adamw/parts",
    op: &OP,
    last_slot: TENSOR_STEPS,
    accept: |p| dense(p, &[], &[PARAMS, GRADS, M, V, COPIES, SYNCED_COPIES, MAX_V]),
    run,
};

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let Some((mut step, counts)) = Step::begin(isa, operands, CLIP_EPS) else { return Ok(()) };
    if operands.flag(MAXIMIZE) {
        step.moments.grad_factor *= -1.0;
    }
    let len: usize = operands.problem.operands(PARAMS).iter().map(|param| param.layout.len()).sum();
    let parts = Parameter::all(operands, counts).flat_map(|tensor| tensor.split(GRAIN));
    parallel::for_each(len.saturating_mul(COST), parts, |part| {
        let step = step.corrected(&part);
        let State { cols, grad, p, m, v, max_v, noise } = &mut State::new(&step, part);
        for cols in blocks(cols.clone()) {
            p.follow_copy(&cols);
            let ahead = [[grad.ahead(0, cols.end), m.ahead(&cols)], [v.ahead(&cols), p.ahead(&cols)]];
            let (first, mut second) = (m.get(&cols), v.get(&cols));
            advance(isa, step.moments, ahead[0], grad.get(0, cols.clone()), [first, second]);
            if let Some(max_v) = max_v {
                let greatest = max_v.get(&cols);
                raise(isa, second, greatest);
                second = greatest;
            }
            descend(isa, step.direction, step.lr as f32, ahead[1], [first, second], p.get(&cols));
            let noise = noise.draw(&cols);
            [&mut *p, m, v].into_iter().chain(max_v.as_mut()).for_each(|stored| stored.keep(&cols, noise));
        }
    });
    Ok(())
}

vectorized! {
    fn raise(v: &[f32], max_v: &mut [f32]) {
        V::each([v], [max_v], |[v], [max_v]| *max_v = max_v.max(v));
    }
}
