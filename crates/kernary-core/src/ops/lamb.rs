//! The slots of [`Lamb`].

pub use super::lamb_config::{BiasCorrection, LambConfig};
use super::rules;
use crate::backend::{Access, Domain, Frame, OpDef, Problem, Slot};
use crate::{Call, DType, Error, Input, Output, Result};

/// The parameters, all in f32 or all in bf16.
pub const PARAMS: Slot = Slot::list(0, "params", Access::Update);
/// Their gradients, each in any float dtype.
pub const GRADS: Slot = Slot::list(1, "grads", Access::Read);
/// The first moments, like `params`.
pub const M: Slot = Slot::list(2, "m", Access::Update);
/// The second moments, like `params`.
pub const V: Slot = Slot::list(3, "v", Access::Update);
/// The steps taken so far: one i64, which the op increments. Below 0 counts as 0.
pub const STEP: Slot = Slot::updated(4, "step");
/// Receive the new f32 parameters in f16 or bf16. An empty tensor stands for no copy.
pub const COPIES: Slot = Slot::list(5, "copies", Access::Write).optional();
/// Receives `r` for each tensor, in f32.
pub const TRUST_RATIOS: Slot = Slot::updated(6, "trust_ratios").optional();
/// The [`GradNorm`](super::GradNorm) of all groups before unscaling: one f32. Clipping and skipping need it.
pub const GRAD_NORM: Slot = Slot::input(7, "grad_norm").optional();
/// Multiplies `lr`: one f32 on the device, so that a graph replay can follow a schedule.
pub const LR_FACTOR: Slot = Slot::input(8, "lr_factor").optional();
/// Multiplies `loss_scale`: one f32 on the device, for dynamic loss scaling.
pub const LOSS_SCALE_FACTOR: Slot = Slot::input(9, "loss_scale_factor").optional();
/// The learning rate.
pub const LR: Slot = Slot::scalar(10, "lr", 1e-3, Domain::NonNegative);
/// The decay of the first moment.
pub const BETA1: Slot = Slot::scalar(11, "beta1", 0.9, Domain::Decay);
/// The decay of the second moment.
pub const BETA2: Slot = Slot::scalar(12, "beta2", 0.999, Domain::Decay);
/// Added to the denominator.
pub const EPS: Slot = Slot::scalar(13, "eps", 1e-6, Domain::NonNegative);
/// The share of the parameter added to the update.
pub const WEIGHT_DECAY: Slot = Slot::scalar(14, "weight_decay", 0.0, Domain::NonNegative);
/// What the gradients are divided by; 1 by default.
pub const LOSS_SCALE: Slot = Slot::scalar(15, "loss_scale", 1.0, Domain::Positive);
/// The norm that the unscaled gradients are clipped to.
pub const MAX_GRAD_NORM: Slot = Slot::scalar(16, "max_grad_norm", f64::INFINITY, Domain::Limit);
/// Added to the norm when clipping.
pub const CLIP_EPS: Slot = Slot::scalar(17, "clip_eps", 0.0, Domain::NonNegative);
/// The least trust ratio.
pub const MIN_TRUST: Slot = Slot::scalar(18, "min_trust", 0.0, Domain::NonNegative);
/// The greatest trust ratio.
pub const MAX_TRUST: Slot = Slot::scalar(19, "max_trust", f64::INFINITY, Domain::Limit);
/// Where `c1` and `c2` apply: a [`BiasCorrection`].
pub const BIAS_CORRECTION: Slot = Slot::choice(20, "bias_correction", &["moments", "step_size", "none"]);
/// Makes the denominator `√(v / c2 + eps)`.
pub const EPS_INSIDE_SQRT: Slot = Slot::flag(21, "eps_inside_sqrt");
/// Makes `r` 1 when `weight_decay` is 0.
pub const ADAPT_ONLY_WITH_DECAY: Slot = Slot::flag(22, "adapt_only_with_decay");
/// Makes the first moment `beta1 · m + g`.
pub const NO_GRAD_AVERAGING: Slot = Slot::flag(23, "no_grad_averaging");
/// Leaves every tensor, `step` included, untouched when `grad_norm` is infinite or NaN.
pub const SKIP_NON_FINITE: Slot = Slot::flag(24, "skip_non_finite");
/// Rounds bf16 parameters and moments by [`rounding_noise`](super::rounding_noise), so that small updates are not lost.
pub const STOCHASTIC_ROUNDING: Slot = Slot::flag(25, "stochastic_rounding");
/// The seed of that noise.
pub const SEED: Slot = Slot::integer(26, "seed", 0);
/// Makes this the first of two calls on shards: it moves only `m` and `v`, and this receives `Σp²` and `Σu²` of each
/// tensor, `[tensors, 2]` in f32.
pub const SHARD_SQUARES: Slot = Slot::updated(27, "shard_squares").optional();
/// Makes this the second call, which does the rest of the step. It holds `shard_squares` summed over all shards.
pub const WHOLE_SQUARES: Slot = Slot::input(28, "whole_squares").optional();
/// As `copies`, for parameters that are master weights: where a copy is no longer the rounding of its parameter,
/// someone has written to it, and the step starts from the copy.
pub const SYNCED_COPIES: Slot = Slot::list(29, "synced_copies", Access::Update).optional();
/// For each tensor, the steps that it has taken: one i64, which the op increments, and which gives `t` in place of
/// `step`. An empty tensor may have an empty count.
pub const TENSOR_STEPS: Slot = Slot::list(30, "tensor_steps", Access::Update).optional();

/// The op's definition.
pub static OP: OpDef = OpDef::new(
    "lamb",
    &[
        PARAMS,
        GRADS,
        M,
        V,
        STEP,
        COPIES,
        TRUST_RATIOS,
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
        CLIP_EPS,
        MIN_TRUST,
        MAX_TRUST,
        BIAS_CORRECTION,
        EPS_INSIDE_SQRT,
        ADAPT_ONLY_WITH_DECAY,
        NO_GRAD_AVERAGING,
        SKIP_NON_FINITE,
        STOCHASTIC_ROUNDING,
        SEED,
        SHARD_SQUARES,
        WHOLE_SQUARES,
        SYNCED_COPIES,
        TENSOR_STEPS,
    ],
    check,
)
.with_scalar_rule(check_trust_bounds);

builder! {
    /// One LAMB step over a list of tensors that share their hyperparameters.
    ///
    /// `kernary::optim::Lamb` owns the state and handles parameter groups; this is the op beneath it.
    /// With `t = step + 1`, `c1 = 1 − beta1ᵗ` and `c2 = 1 − beta2ᵗ`, for each tensor:
    ///
    /// ```text
    /// s = loss_scale · loss_scale_factor
    /// g = grad / s / max(1, (grad_norm / s + clip_eps) / max_grad_norm)
    /// m = beta1 · m + (1 − beta1) · g
    /// v = beta2 · v + (1 − beta2) · g²
    /// u = (m / c1) / (√(v / c2) + eps) + weight_decay · p
    /// r = clamp(‖p‖ / ‖u‖, min_trust, max_trust), or 1 if either norm is 0
    /// p = p − lr · lr_factor · r · u
    /// ```
    ///
    /// The first quotient in `u` is 0 where its denominator is. In bf16, `u` is formed from the moments as they are
    /// stored, after rounding.
    ///
    /// On shards of tensors, a step is two calls that differ only in [`shard_squares`](Self::shard_squares) and
    /// [`whole_squares`](Self::whole_squares), so that `r` is that of the whole tensors.
    ///
    /// Implementations of LAMB differ, and
    /// [`LambConfig`] has a preset for each.
    Lamb
}

impl<'a> Lamb<'a> {
    /// A step with optax's defaults, until [`config`](Self::config) is set.
    pub fn new(
        params: impl IntoIterator<Item: Into<Output<'a>>>,
        grads: impl IntoIterator<Item: Into<Input<'a>>>,
        m: impl IntoIterator<Item: Into<Output<'a>>>,
        v: impl IntoIterator<Item: Into<Output<'a>>>,
        step: impl Into<Output<'a>>,
    ) -> Self {
        Self(
            Call::new(&OP)
                .outputs(PARAMS, params)
                .inputs(GRADS, grads)
                .outputs(M, m)
                .outputs(V, v)
                .output(STEP, step),
        )
    }

    /// Sets the variant and its hyperparameters.
    pub fn config(self, config: &LambConfig) -> Self {
        Self(config.apply(self.0))
    }

    /// Receive the new f32 parameters in f16 or bf16. An empty tensor stands for no copy.
    pub fn copies(self, copies: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(COPIES, copies))
    }

    /// As `copies`, for parameters that are master weights: where a copy is no longer the rounding of its parameter,
    /// someone has written to it, and the step starts from the copy.
    pub fn synced_copies(self, synced_copies: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(SYNCED_COPIES, synced_copies))
    }

    /// For each tensor, the steps that it has taken: one i64, which the op increments, and which gives `t` in place of
    /// `step`. An empty tensor may have an empty count.
    pub fn tensor_steps(self, tensor_steps: impl IntoIterator<Item: Into<Output<'a>>>) -> Self {
        Self(self.0.outputs(TENSOR_STEPS, tensor_steps))
    }

    /// Receives `r` for each tensor, in f32.
    pub fn trust_ratios(self, trust_ratios: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(TRUST_RATIOS, trust_ratios))
    }

    /// The [`GradNorm`](super::GradNorm) of all groups before unscaling: one f32. Clipping and skipping need it.
    pub fn grad_norm(self, grad_norm: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(GRAD_NORM, grad_norm))
    }

    /// Multiplies `lr`: one f32 on the device, so that a graph replay can follow a schedule.
    pub fn lr_factor(self, lr_factor: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(LR_FACTOR, lr_factor))
    }

    /// Multiplies `loss_scale`: one f32 on the device, for dynamic loss scaling.
    pub fn loss_scale_factor(self, loss_scale_factor: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(LOSS_SCALE_FACTOR, loss_scale_factor))
    }

    /// What the gradients are divided by; 1 by default.
    pub fn loss_scale(self, loss_scale: f64) -> Self {
        Self(self.0.scalar(LOSS_SCALE, loss_scale))
    }

    /// Leaves every tensor, `step` included, untouched when `grad_norm` is infinite or NaN.
    pub fn skip_non_finite(self, skip_non_finite: bool) -> Self {
        Self(self.0.integer(SKIP_NON_FINITE, skip_non_finite.into()))
    }

    /// Rounds bf16 parameters and moments stochastically from this seed, so that small updates are not lost.
    pub fn stochastic_rounding(self, seed: u64) -> Self {
        Self(self.0.integer(STOCHASTIC_ROUNDING, 1).integer(SEED, seed as i64))
    }

    /// Makes this the first of two calls on shards: it moves only `m` and `v`, and this receives `Σp²` and `Σu²`
    /// of each tensor, `[tensors, 2]` in f32.
    pub fn shard_squares(self, shard_squares: impl Into<Output<'a>>) -> Self {
        Self(self.0.output(SHARD_SQUARES, shard_squares))
    }

    /// Makes this the second call, which does the rest of the step. It holds `shard_squares` summed over all shards.
    pub fn whole_squares(self, whole_squares: impl Into<Input<'a>>) -> Self {
        Self(self.0.input(WHOLE_SQUARES, whole_squares))
    }
}

fn check_trust_bounds(frame: &Frame<'_>) -> Result<()> {
    let (min, max) = (frame.scalar(MIN_TRUST), frame.scalar(MAX_TRUST));
    if min > max {
        return Err(Error::invalid(
            "lamb",
            format!("{MIN_TRUST} is {min}, but must not exceed {MAX_TRUST}, {max}"),
        ));
    }
    Ok(())
}

fn check(p: &Problem) -> Result<()> {
    super::optimizer_rules::check(p)?;
    let tensors = p.operands(PARAMS).len();
    for slot in [SHARD_SQUARES, WHOLE_SQUARES] {
        rules::dtype(p, slot, &[DType::F32])?;
        rules::shape(p, slot, &[tensors, 2], "two sums for each tensor")?;
    }
    if p.has(SHARD_SQUARES) && p.has(WHOLE_SQUARES) {
        return Err(p.invalid(format!(
            "{SHARD_SQUARES} and {WHOLE_SQUARES} are both set, but each needs its own call"
        )));
    }
    rules::dtype(p, TRUST_RATIOS, &[DType::F32])?;
    rules::shape(p, TRUST_RATIOS, &[tensors], "one value for each tensor")
}
