//! LAMB and AdamW.

use kernary_core::backend::{Frame, KernelDef, Problem, Slot};
use kernary_core::ops::families::Optimizer;
use kernary_core::ops::{BiasCorrection, adamw, lamb};
use kernary_core::{DType, Refusal};

use super::lists::{CHUNK, Family, Lists};
use crate::dispatch::{Dispatch, Segment, THREADS};
use crate::matrix::{Home, Matrix};
use crate::params::Param;
use crate::recipe::{Gpu, Recipe};
use crate::shader::File;
use crate::wgsl;

const LISTS: [&str; 6] = ["params", "m", "v", "grads", "max_v", "copies"];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let [of_lamb, of_adamw] =
        [&lamb::OP, &adamw::OP].map(|op| op.slots_through(Optimizer::of(op).tensor_steps));
    vec![
        gpu.kernel("lamb/two_pass", &lamb::OP, of_lamb, choose_lamb),
        gpu.kernel("adamw/one_pass", &adamw::OP, of_adamw, choose_adamw),
    ]
}

/// What only one of the optimizers has a slot for.
#[derive(Clone, Copy)]
struct Variant {
    correction: BiasCorrection,
    maximizes: bool,
    averages_grads: bool,
    eps_is_inside: bool,
}

struct Step<'a> {
    p: &'a Problem,
    slots: &'static Optimizer,
    variant: Variant,
    lists: Lists<{ LISTS.len() }>,
    coefficients: Matrix,
}

/// A number that follows from a scalar.
fn derived(slot: Slot, formula: impl Fn(f64) -> f64) -> impl Fn(&Frame<'_>) -> f64 {
    move |frame| formula(frame.scalar(slot))
}

impl<'a> Step<'a> {
    /// Pushes the dispatches that count the step.
    fn begin(p: &'a Problem, recipe: &mut Recipe, variant: Variant) -> Result<Self, Refusal> {
        let slots @ &Optimizer { params, m, v, grads, max_v, .. } = Optimizer::of(p.op());
        let copies = if p.has(slots.synced_copies) { slots.synced_copies } else { slots.copies };
        let lists = Lists::new(p, &recipe.capabilities, [params, m, v, grads, max_v, copies])?;
        let counts = p.operands(slots.tensor_steps);
        let step = Self { p, slots, variant, lists, coefficients: recipe.scratch(1 + counts.len(), 6) };

        let of_call = Dispatch::new(&wgsl::ops::OPTIMIZER_BEGIN_CALL, 1);
        recipe.push(step.count(of_call.elements("steps", Matrix::column(p, slots.step)?))?)?;
        if p.has(slots.tensor_steps) {
            let counted = (0..counts.len()).filter(|&tensor| !counts[tensor].layout.is_empty());
            let words =
                counted.map(|tensor| Segment { tensor, start: 0, len: 2, first_chunk: 0, workgroups: 1 });
            let of_tensors =
                Dispatch::over_segments(&wgsl::ops::OPTIMIZER_BEGIN_TENSORS, &Vec::from_iter(words), 1);
            let steps = Matrix::new(Home::List(slots.tensor_steps), DType::I64.size(), DType::I32, [1, 2], 0);
            recipe.push(step.count(of_tensors.elements("steps", steps))?)?;
        }
        Ok(step)
    }

    /// Completes a dispatch of `optimizer_begin.wgsl`, which has its `steps`.
    fn count(&self, mut begin: Dispatch) -> Result<Dispatch, Refusal> {
        let Self { p, slots, variant, .. } = *self;
        for slot in [slots.grad_norm, slots.lr_factor, slots.loss_scale_factor] {
            begin = begin.elements(slot.name(), Matrix::column(p, slot)?);
        }
        let (clip_eps, log_of) = (slots.clip_eps, |beta| derived(beta, |beta| beta.ln().max(-100.0)));
        Ok(Dispatch { threads: 1, ..begin }
            .elements("coefficients", self.coefficients)
            .flag("COUNTS", !p.has(slots.shard_squares))
            .flag("CLIPS", p.has(slots.max_grad_norm))
            .flag("SKIPS_NON_FINITE", p.has(slots.skip_non_finite))
            .flag("CORRECTS_MOMENTS", variant.correction == BiasCorrection::Moments)
            .flag("CORRECTS_STEP_SIZE", variant.correction == BiasCorrection::StepSize)
            .param("seed", Param::Wide(p.integer(slots.seed)))
            .float("grad_sign", move |_| if variant.maximizes { -1.0 } else { 1.0 })
            .float("log_beta1", log_of(slots.beta1))
            .float("log_beta2", log_of(slots.beta2))
            .float(
                "clip_eps",
                move |frame| if clip_eps.exists() { frame.scalar(clip_eps) } else { adamw::CLIP_EPS },
            )
            .scalar(slots.lr)
            .scalar(slots.loss_scale)
            .scalar(slots.max_grad_norm))
    }

    /// A pass of `optimizer.wgsl` over one family, with no binding for the list in `unused`.
    fn pass(
        &self,
        kernel: &'static File,
        family: &Family<{ LISTS.len() }>,
        unused: Option<Slot>,
    ) -> Dispatch {
        let Self { p, slots, variant: Variant { averages_grads, eps_is_inside, .. }, .. } = *self;
        let lists = family.lists.map(|list| list.filter(|list| Some(list.home) != unused.map(Home::List)));
        Dispatch::over_segments(kernel, &family.segments, CHUNK)
            .flag("STOCHASTIC", p.has(slots.stochastic_rounding))
            .flag("COUNTS_TENSORS", p.has(slots.tensor_steps))
            .flag("SYNCS_COPIES", p.has(slots.synced_copies))
            .each_by_quads(LISTS, lists)
            .elements("coefficients", self.coefficients)
            .scalar(slots.beta1)
            .scalar(slots.beta2)
            .scalar(slots.weight_decay)
            .float(
                "grad_share",
                derived(slots.beta1, move |beta| if averages_grads { 1.0 - beta } else { 1.0 }),
            )
            .float("square_share", derived(slots.beta2, |beta| 1.0 - beta))
            .float("eps_inside", derived(slots.eps, move |eps| if eps_is_inside { eps } else { 0.0 }))
            .float("eps_outside", derived(slots.eps, move |eps| if eps_is_inside { 0.0 } else { eps }))
    }
}

fn choose_adamw(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let (correction, maximizes) = (BiasCorrection::Moments, p.has(adamw::MAXIMIZE));
    let step = Step::begin(
        p,
        recipe,
        Variant { correction, maximizes, averages_grads: true, eps_is_inside: false },
    )?;
    step.lists.families.iter().try_for_each(|family| recipe.push(step.pass(&wgsl::ops::ADAMW, family, None)))
}

fn choose_lamb(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use lamb::*;
    let variant = Variant {
        correction: BiasCorrection::of(p, BIAS_CORRECTION),
        maximizes: false,
        averages_grads: !p.has(NO_GRAD_AVERAGING),
        eps_is_inside: p.has(EPS_INSIDE_SQRT),
    };
    let step = Step::begin(p, recipe, variant)?;
    let whole_squares = Matrix::optional(p, WHOLE_SQUARES)?;
    let squares = whole_squares.unwrap_or_else(|| recipe.scratch(step.lists.chunk_count(), 2));
    let ratios =
        Matrix::column(p, TRUST_RATIOS)?.unwrap_or_else(|| recipe.scratch(step.lists.chunks.len(), 1));
    for family in step.lists.families.iter().filter(|_| whole_squares.is_none()) {
        let moments = step.pass(&wgsl::ops::LAMB_MOMENTS, family, Some(COPIES));
        recipe.push(moments.team(THREADS).elements("squares", squares))?;
    }
    let tensors: Vec<_> = (step.lists.chunks.iter().enumerate())
        // Whole sums are as if each tensor were one chunk.
        .map(|(tensor, chunks)| (tensor, whole_squares.map_or(chunks.clone(), |_| tensor..tensor + 1)))
        .map(|(tensor, chunks)| Segment {
            tensor,
            start: 0,
            len: chunks.len(),
            first_chunk: chunks.start,
            workgroups: 1,
        })
        .collect();
    recipe.push(
        Dispatch::over_segments(&wgsl::ops::LAMB_RATIOS, &tensors, CHUNK)
            .team(THREADS)
            .flag("ADAPTS", !p.has(ADAPT_ONLY_WITH_DECAY) || p.has(WEIGHT_DECAY))
            .flag("HAS_MAX_TRUST", p.has(MAX_TRUST))
            .elements("coefficients", step.coefficients)
            .elements("squares", squares)
            .elements("shard_squares", Matrix::optional(p, SHARD_SQUARES)?)
            .elements("ratios", ratios)
            .scalar(MIN_TRUST)
            .scalar(MAX_TRUST),
    )?;
    (step.lists.families.iter().filter(|_| !p.has(SHARD_SQUARES))).try_for_each(|family| {
        recipe.push(step.pass(&wgsl::ops::LAMB_UPDATE, family, Some(GRADS)).elements("ratios", ratios))
    })
}
