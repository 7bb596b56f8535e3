//! AdamW.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::adamw::*;

use super::optimizer::Step;
use super::tensor_list::THREADS;
use crate::{Arch, Gpu, Launch, Recipe};

const SLOTS: &[Slot] = OP.slots_through(TENSOR_STEPS);

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("adamw/one_pass", &OP, SLOTS, choose)]
}

fn choose(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    Ok(Step::new(arch, p, "adamw.cu")?.recipe(|batch| [Launch::new("adamw", batch.chunks, THREADS)]))
}
