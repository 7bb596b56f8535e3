//! AdamW.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::adamw::*;

use super::optimizer::Step;
use super::tensor_list::THREADS;
use crate::{Arch, Gpu, Launch, Recipe};

const SLOTS: &[Slot] = &[
    PARAMS,
    GRADS,
    M,
    V,
    STEP,
    COPIES,
    SYNCED_COPIES,
    TENSOR_STEPS,
    MAX_V,
    GRAD_NORM,
    LR_FACTOR,
    LOSS_SCALE_FACTOR,
    LR,
    BETA1,
    BETA2,
    EPS,
    WEIGHT_DECAY,
    LOSS_SCALE,
    MAX_GRAD_NORM,
    MAXIMIZE,
    SKIP_NON_FINITE,
    STOCHASTIC_ROUNDING,
    SEED,
];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("adamw/one_pass", &OP, SLOTS, choose)]
}

fn choose(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    Ok(Step::new(arch, p, "adamw.cu")?.recipe(|batch| [Launch::new("adamw", batch.chunks, THREADS)]))
}
