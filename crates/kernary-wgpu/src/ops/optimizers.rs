//! LAMB and AdamW, which name their slots alike.

use kernary_core::backend::{Frame, KernelDef, Problem, Slot};
use kernary_core::ops::{BiasCorrection, adamw, lamb};
use kernary_core::{DType, Refusal};

use super::lists::{CHUNK, Family, Lists};
use crate::dispatch::{Dispatch, Param, Segment, THREADS};
use crate::matrix::{Home, Matrix};
use crate::recipe::{Gpu, Recipe};
use crate::shader::{File, wgsl};

const LISTS: [&str; 6] = ["params", "m", "v", "grads", "max_v", "copies"];
const COEFFICIENTS: File = wgsl!("ops/optimizer_step");

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    macro_rules! slots {
        ($op:ident: $($own:ident),*) => {{
            use $op::*;
            &[
                PARAMS, GRADS, M, V, STEP, TENSOR_STEPS, COPIES, SYNCED_COPIES, GRAD_NORM, LR_FACTOR, LOSS_SCALE_FACTOR, LR, BETA1, BETA2, EPS,
                WEIGHT_DECAY, LOSS_SCALE, MAX_GRAD_NORM, SKIP_NON_FINITE, STOCHASTIC_ROUNDING, SEED, $($own),*
            ]
        }};
    }
    let of_lamb = slots!(lamb: TRUST_RATIOS, CLIP_EPS, MIN_TRUST, MAX_TRUST, BIAS_CORRECTION, EPS_INSIDE_SQRT,
        ADAPT_ONLY_WITH_DECAY, NO_GRAD_AVERAGING, SHARD_SQUARES, WHOLE_SQUARES);
    vec![
        gpu.kernel("lamb/two_pass", &lamb::OP, of_lamb, choose_lamb),
        gpu.kernel("adamw/one_pass", &adamw::OP, slots!(adamw: MAX_V, MAXIMIZE), choose_adamw),
    ]
}

struct Step<'a> {
    p: &'a Problem,
    lists: Lists<{ LISTS.len() }>,
    coefficients: Matrix,
}

impl<'a> Step<'a> {
    /// Pushes the dispatches that count the step.
    fn begin(p: &'a Problem, recipe: &mut Recipe, correction: BiasCorrection) -> Result<Self, Refusal> {
        let [synced, tensor_steps] =
            ["synced_copies", "tensor_steps"].map(|name| p.op().slot(name).filter(|&slot| p.has(slot)));
        let lists = LISTS.map(|name| synced.filter(|_| name == "copies").or(p.op().slot(name)));
        let counts = tensor_steps.map_or(&[][..], |slot| p.operands(slot));
        let lists = Lists::new(p, &recipe.capabilities, lists)?;
        let step = Self { p, lists, coefficients: recipe.scratch(1 + counts.len(), 6) };

        let files = |kernel| [COEFFICIENTS, wgsl!("ops/optimizer_begin"), kernel];
        let of_call = Dispatch::new(&files(wgsl!("ops/optimizer_begin_call")), 1);
        recipe.push(
            step.count(of_call.elements("steps", Matrix::column(p, p.op().slot("step"))?), correction)?,
        )?;
        if let Some(slot) = tensor_steps {
            let counted = (0..counts.len()).filter(|&tensor| !counts[tensor].layout.is_empty());
            let words =
                counted.map(|tensor| Segment { tensor, start: 0, len: 2, first_chunk: 0, workgroups: 1 });
            let of_tensors = Dispatch::over_segments(
                &files(wgsl!("ops/optimizer_begin_tensors")),
                &Vec::from_iter(words),
                1,
            );
            let steps = Matrix::new(Home::List(slot), DType::I64.size(), DType::I32, [1, 2], 0);
            recipe.push(step.count(of_tensors.elements("steps", steps), correction)?)?;
        }
        Ok(step)
    }

    /// Completes a dispatch of `optimizer_begin.wgsl`, which has its `steps`.
    fn count(&self, mut begin: Dispatch, correction: BiasCorrection) -> Result<Dispatch, Refusal> {
        let p = self.p;
        for name in ["grad_norm", "lr_factor", "loss_scale_factor"] {
            begin = begin.elements(name, Matrix::column(p, p.op().slot(name))?);
        }
        let grad_sign = if self.has("maximize") { -1.0 } else { 1.0 };
        Ok(Dispatch { threads: 1, ..begin }
            .elements("coefficients", self.coefficients)
            .flag("COUNTS", !self.has("shard_squares"))
            .flag("CLIPS", self.has("max_grad_norm"))
            .flag("SKIPS_NON_FINITE", self.has("skip_non_finite"))
            .flag("CORRECTS_MOMENTS", correction == BiasCorrection::Moments)
            .flag("CORRECTS_STEP_SIZE", correction == BiasCorrection::StepSize)
            .param("seed", Param::Wide(p.integer(self.slot("seed"))))
            .float("grad_sign", move |_| grad_sign)
            .float("log_beta1", self.derived("beta1", |beta| beta.ln().max(-100.0)))
            .float("log_beta2", self.derived("beta2", |beta| beta.ln().max(-100.0)))
            .scalar_or("clip_eps", p.op().slot("clip_eps"), adamw::CLIP_EPS)
            .scalar(self.slot("lr"))
            .scalar(self.slot("loss_scale"))
            .scalar(self.slot("max_grad_norm")))
    }

    fn slot(&self, name: &str) -> Slot {
        self.p.op().slot(name).expect("every optimizer has this slot")
    }

    fn has(&self, name: &str) -> bool {
        self.p.op().slot(name).is_some_and(|slot| self.p.has(slot))
    }

    fn derived<F: Fn(f64) -> f64>(&self, name: &str, formula: F) -> impl Fn(&Frame<'_>) -> f64 + use<F> {
        let slot = self.slot(name);
        move |frame| formula(frame.scalar(slot))
    }

    /// A pass of `optimizer.wgsl` over one family, with no binding for the lists in `unused`.
    fn pass(&self, kernel: File, family: &Family<{ LISTS.len() }>, unused: &[&str]) -> Dispatch {
        let lists = std::array::from_fn(|i| family.lists[i].filter(|_| !unused.contains(&LISTS[i])));
        let (averages, is_inside) = (!self.has("no_grad_averaging"), self.has("eps_inside_sqrt"));
        Dispatch::over_segments(&[COEFFICIENTS, wgsl!("ops/optimizer"), kernel], &family.segments, CHUNK)
            .flag("STOCHASTIC", self.has("stochastic_rounding"))
            .flag("COUNTS_TENSORS", self.has("tensor_steps"))
            .flag("SYNCS_COPIES", self.has("synced_copies"))
            .each_by_quads(LISTS, lists)
            .elements("coefficients", self.coefficients)
            .scalar(self.slot("beta1"))
            .scalar(self.slot("beta2"))
            .scalar(self.slot("weight_decay"))
            .float("grad_share", self.derived("beta1", move |beta| if averages { 1.0 - beta } else { 1.0 }))
            .float("square_share", self.derived("beta2", |beta| 1.0 - beta))
            .float("eps_inside", self.derived("eps", move |eps| if is_inside { eps } else { 0.0 }))
            .float("eps_outside", self.derived("eps", move |eps| if is_inside { 0.0 } else { eps }))
    }
}

fn choose_adamw(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    let step = Step::begin(p, recipe, BiasCorrection::Moments)?;
    step.lists.families.iter().try_for_each(|family| recipe.push(step.pass(wgsl!("ops/adamw"), family, &[])))
}

fn choose_lamb(p: &Problem, recipe: &mut Recipe) -> Result<(), Refusal> {
    use lamb::*;
    let step = Step::begin(p, recipe, BiasCorrection::of(p, BIAS_CORRECTION))?;
    let whole_squares = Matrix::optional(p, WHOLE_SQUARES)?;
    let squares = whole_squares.unwrap_or_else(|| recipe.scratch(step.lists.chunk_count(), 2));
    let ratios =
        Matrix::column(p, TRUST_RATIOS)?.unwrap_or_else(|| recipe.scratch(step.lists.chunks.len(), 1));
    for family in step.lists.families.iter().filter(|_| whole_squares.is_none()) {
        let moments = step.pass(
            wgsl!("ops/lamb_moments"),
            family,
            if p.has(SYNCED_COPIES) { &[] } else { &["copies"] },
        );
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
        Dispatch::over_segments(&[COEFFICIENTS, wgsl!("ops/lamb_ratios")], &tensors, CHUNK)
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
        recipe.push(step.pass(wgsl!("ops/lamb_update"), family, &["grads"]).elements("ratios", ratios))
    })
}
