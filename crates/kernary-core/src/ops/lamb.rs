//! [`Lamb`] and its slots.

pub use super::lamb_config::{BiasCorrection, LambConfig};
use super::rules;
use crate::backend::{Frame, Problem};
use crate::{Error, Result, op};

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
#[op("lamb", check, check_scalars)]
pub struct Lamb {
    /// The parameters, all in f32 or all in bf16.
    #[slot(dtypes(F32, Bf16))]
    params: Vec<Update>,
    /// Their gradients, each in any float dtype.
    #[slot(floats)]
    grads: Vec<Input>,
    /// The first moments, like `params`.
    #[slot(dtype_of(params))]
    m: Vec<Update>,
    /// The second moments, like `params`.
    #[slot(dtype_of(params))]
    v: Vec<Update>,
    /// The steps taken so far: one i64, which the op increments. Below 0 counts as 0.
    #[slot(single, dtypes(I64))]
    step: Update,
    /// Receive the new f32 parameters in f16 or bf16. An empty tensor stands for no copy.
    #[slot(dtypes(F16, Bf16))]
    copies: Option<Vec<Output>>,
    /// Receives `r` for each tensor, in f32.
    #[slot(dtypes(F32))]
    trust_ratios: Option<Update>,
    /// The [`GradNorm`](super::GradNorm) of all groups before unscaling: one f32. Clipping and skipping need it.
    #[slot(single, needs(max_grad_norm, skip_non_finite))]
    grad_norm: Option<Input>,
    /// Multiplies `lr`: one f32 on the device, so that a graph replay can follow a schedule.
    #[slot(single)]
    lr_factor: Option<Input>,
    /// Multiplies `loss_scale`: one f32 on the device, for dynamic loss scaling.
    #[slot(single)]
    loss_scale_factor: Option<Input>,
    /// The learning rate.
    #[slot(default(1e-3, NonNegative), no_method)]
    lr: f64,
    /// The decay of the first moment.
    #[slot(default(0.9, Decay), no_method)]
    beta1: f64,
    /// The decay of the second moment.
    #[slot(default(0.999, Decay), no_method)]
    beta2: f64,
    /// Added to the denominator.
    #[slot(default(1e-6, NonNegative), no_method)]
    eps: f64,
    /// The share of the parameter added to the update.
    #[slot(default(0.0, NonNegative), no_method)]
    weight_decay: f64,
    /// What the gradients are divided by; 1 by default.
    #[slot(default(1.0, Positive))]
    loss_scale: f64,
    /// The norm that the unscaled gradients are clipped to.
    #[slot(default(f64::INFINITY, Limit), needs(grad_norm), no_method)]
    max_grad_norm: f64,
    /// Added to the norm when clipping.
    #[slot(default(0.0, NonNegative), no_method)]
    clip_eps: f64,
    /// The least trust ratio.
    #[slot(default(0.0, NonNegative), no_method)]
    min_trust: f64,
    /// The greatest trust ratio.
    #[slot(default(f64::INFINITY, Limit), no_method)]
    max_trust: f64,
    /// Where `c1` and `c2` apply: a [`BiasCorrection`].
    #[slot(no_method)]
    bias_correction: BiasCorrection,
    /// Makes the denominator `√(v / c2 + eps)`.
    #[slot(no_method)]
    eps_inside_sqrt: bool,
    /// Makes `r` 1 when `weight_decay` is 0.
    #[slot(no_method)]
    adapt_only_with_decay: bool,
    /// Makes the first moment `beta1 · m + g`.
    #[slot(no_method)]
    no_grad_averaging: bool,
    /// Leaves every tensor, `step` included, untouched when `grad_norm` is infinite or NaN.
    #[slot(needs(grad_norm))]
    skip_non_finite: bool,
    /// Rounds bf16 parameters and moments by [`rounding_noise`](super::rounding_noise), so that small updates are not lost.
    #[slot(no_method)]
    stochastic_rounding: bool,
    /// The seed of that noise.
    #[slot(default(0), needs(stochastic_rounding), no_method)]
    seed: i64,
    /// Makes this the first of two calls on shards: it moves only `m` and `v`, and this receives `Σp²` and `Σu²` of each
    /// tensor, `[tensors, 2]` in f32.
    #[slot(dtypes(F32))]
    shard_squares: Option<Update>,
    /// Makes this the second call, which does the rest of the step. It holds `shard_squares` summed over all shards.
    #[slot(dtypes(F32))]
    whole_squares: Option<Input>,
    /// As `copies`, for parameters that are master weights: where a copy is no longer the rounding of its parameter,
    /// someone has written to it, and the step starts from the copy.
    #[slot(dtypes(F16, Bf16))]
    synced_copies: Option<Vec<Update>>,
    /// For each tensor, the steps that it has taken: one i64, which the op increments, and which gives `t` in place of
    /// `step`. An empty tensor may have an empty count.
    #[slot(dtypes(I64))]
    tensor_steps: Option<Vec<Update>>,
}

impl<'a> Lamb<'a> {
    /// Sets the variant and its hyperparameters.
    pub fn config(self, config: &LambConfig) -> Self {
        Self(config.apply(self.0))
    }

    /// Rounds bf16 parameters and moments stochastically from this seed, so that small updates are not lost.
    pub fn stochastic_rounding(self, seed: u64) -> Self {
        Self(self.0.integer(STOCHASTIC_ROUNDING, 1).integer(SEED, seed as i64))
    }
}

fn check_scalars(frame: &Frame<'_>) -> Result<()> {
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
        rules::shape(p, slot, &[tensors, 2], "two sums for each tensor")?;
    }
    if p.has(SHARD_SQUARES) && p.has(WHOLE_SQUARES) {
        return Err(p.invalid(format!(
            "{SHARD_SQUARES} and {WHOLE_SQUARES} are both set, but each needs its own call"
        )));
    }
    rules::shape(p, TRUST_RATIOS, &[tensors], "one value for each tensor")
}
