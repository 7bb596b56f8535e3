//! An optimizer's state and steps, whatever its formula.

mod builder;
mod saved;
mod settings;
mod sharded;

use std::{fmt, mem};

pub use self::builder::Builder;
use self::settings::Settings;
pub use self::sharded::Sharded;
use super::arena::Arena;
use super::params::{Params, stepping};
use super::prepared::{Arguments, PreparedStep};
use super::rule::{Config, Required};
use super::staging::{Staged, Staging};
use crate::ops::GradNorm;
use crate::{Call, Device, Output, Plan, Result, Tensor, View, ViewMut};

/// The state and parameter groups around an optimizer's op. Use it as [`AdamW`](super::AdamW) or [`Lamb`](super::Lamb).
///
/// Parameters and gradients are each f32, f16 or bf16. For a 16-bit parameter the optimizer keeps an f32 master
/// weight, updates that, and gives the parameter its rounded value, unless it is built for
/// [`pure_bf16`](Builder::pure_bf16). A step starts from whatever has been written to the parameter since the last.
///
/// ```
/// use kernary::optim::{AdamW, AdamWConfig};
///
/// let dev = kernary::best()?;
/// let mut params = [dev.upload(&[3.0f32, 4.0], &[2])?];
/// let config = AdamWConfig::default().max_grad_norm(Some(1.0));
/// let mut adamw = AdamW::new(&dev, &params, config)?;
/// adamw.step(&mut params, [&dev.upload(&[6.0f32, 8.0], &[2])?])?;
/// assert_eq!(adamw.last_step()?.grad_norm.map(f32::round), Some(10.0));
///
/// # let folder = tempfile::tempdir()?;
/// # let path = folder.path().join("adamw.safetensors");
/// adamw.save(&path)?;
/// let mut resumed = AdamW::new(&dev, &params, config)?;
/// resumed.load(&path)?;
/// assert_eq!(resumed.step_count()?, 1);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Optimizer<C> {
    params: Params,
    settings: Settings<C>,
    m: Arena,
    v: Arena,
    /// For AMSGrad.
    max_v: Option<Arena>,
    /// A count for each part, since the op increments its own. They move together.
    steps: Arena,
    /// The steps in which each parameter had a gradient, which decide its bias correction.
    param_steps: Arena,
    /// A vector for each part, if the op reports them.
    trust_ratios: Arena,
    /// The norm of the gradients before unscaling.
    grad_norm: Tensor,
    /// Empty. It stands in for a gradient that is missing.
    no_grad: Tensor,
    /// How to read `grad_norm`, if the latest step computed it.
    measured: Option<Measured>,
    prepared: Option<(PreparedStep, Settings<C>)>,
    staging: Staging,
    names: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
struct Measured {
    loss_scale: f64,
    skips: bool,
}

/// What the latest step of an optimizer found.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct StepReport {
    /// The norm of all gradients, unscaled but not clipped. Only clipping and skipping compute it.
    pub grad_norm: Option<f32>,
    /// Whether the step changed nothing because that norm was infinite or NaN.
    pub skipped: bool,
}

impl<C: Config> Optimizer<C> {
    /// An optimizer with all of `params` in one group.
    pub fn new<'a>(
        device: &Device,
        params: impl IntoIterator<Item: Into<View<'a>>>,
        config: C,
    ) -> Result<Self> {
        Self::with_groups(device, params.into_iter().map(|param| (param, 0)), &[config])
    }

    /// An optimizer with a group for each of `configs`. Each parameter comes with the index of its group.
    pub fn with_groups<'a, P: Into<View<'a>>>(
        device: &Device,
        params: impl IntoIterator<Item = (P, usize)>,
        configs: &[C],
    ) -> Result<Self> {
        Self::builder(configs).build(device, params)
    }

    /// The start of an optimizer with a group for each of `configs`, and other options.
    pub fn builder(configs: &[C]) -> Builder<C> {
        Builder {
            configs: configs.to_vec(),
            pure_bf16: false,
            rounding_seed: None,
            amsgrad: false,
            names: None,
        }
    }

    /// Each group's hyperparameters.
    pub fn configs(&self) -> &[C] {
        &self.settings.configs
    }

    /// Each group's hyperparameters, to change between steps. The next step checks them.
    pub fn configs_mut(&mut self) -> &mut [C] {
        &mut self.settings.configs
    }

    /// What the gradients are divided by; 1 at first.
    pub fn loss_scale(&self) -> f64 {
        self.settings.loss_scale
    }

    /// Sets what the gradients are divided by. The next step checks it.
    pub fn set_loss_scale(&mut self, loss_scale: f64) {
        self.settings.loss_scale = loss_scale;
    }

    /// Whether a step is skipped, in every group, when any gradient is infinite or NaN; off at first.
    pub fn skip_non_finite(&self) -> bool {
        self.settings.skip_non_finite
    }

    /// See [`skip_non_finite`](Self::skip_non_finite).
    pub fn set_skip_non_finite(&mut self, skip: bool) {
        self.settings.skip_non_finite = skip;
    }

    /// Queues one step and returns without waiting. The lists are in the order given at construction.
    ///
    /// Everything is checked, built and allocated before anything is queued, so a bad argument or a lack of
    /// memory changes nothing. A step is cheapest on the same tensors as the last, with at most `lr` changed.
    /// A tensor that is not contiguous goes through a dense copy, which the optimizer keeps.
    pub fn step<'p, 'g>(
        &mut self,
        params: impl IntoIterator<Item: Into<ViewMut<'p>>>,
        grads: impl IntoIterator<Item: Into<View<'g>>>,
    ) -> Result<()> {
        let mut arguments = Arguments::new(params, grads);
        let mut step = match self.reuse(&arguments) {
            Some(step) => step,
            None => {
                let grads: Vec<_> = arguments.grads.iter().copied().map(Some).collect();
                let plans = self.plan(&mut arguments.params, &grads, None)?;
                PreparedStep::new(self.params.device(), plans, &arguments)?
            }
        };
        // SAFETY: the plans point only at `arguments` and at tensors of `self`, and both are borrowed here.
        #[allow(unsafe_code)]
        let launched = unsafe { step.launch() };
        self.measured = self.settings.measured();
        self.prepared = Some((step, self.settings.clone()));
        launched
    }

    /// The last step with the present learning rates, if nothing else has changed.
    fn reuse(&mut self, arguments: &Arguments<'_>) -> Option<PreparedStep> {
        let (mut step, mut settings) = self.prepared.take()?;
        self.follow_rates(&mut step.plans, &mut settings)?;
        (settings == self.settings && step.is_bound_to(arguments)).then_some(step)
    }

    /// Gives the present learning rates to a plan for each part, and to the `settings` that they were made with.
    fn follow_rates(&mut self, plans: &mut [Plan], settings: &mut Settings<C>) -> Option<()> {
        let updates = plans.iter_mut().filter(|plan| plan.op() == C::OP);
        for (plan, part) in updates.zip(&self.params.groups().parts) {
            let lr = *self.settings.configs[part.group].lr_mut();
            plan.set_scalar(C::slot("lr"), lr).ok()?;
            *settings.configs[part.group].lr_mut() = lr;
        }
        Some(())
    }

    /// One step as plans for [`Device::capture`], with nothing queued.
    ///
    /// They keep the present hyperparameters. To follow a schedule, pass `lr_factor`, one f32 on the device
    /// that multiplies every group's `lr`, and write to it between replays. The optimizer must outlive the
    /// plans' use, like every tensor they touch.
    pub fn plans<'p, 'g>(
        &mut self,
        params: impl IntoIterator<Item: Into<ViewMut<'p>>>,
        grads: impl IntoIterator<Item: Into<View<'g>>>,
        lr_factor: Option<View<'_>>,
    ) -> Result<Vec<Plan>> {
        self.partial_plans(params, grads.into_iter().map(|grad| Some(grad.into())), lr_factor)
    }

    /// As [`plans`](Self::plans), but a parameter whose gradient is `None` is passed over: it keeps its value, its
    /// moments and its count of steps, as in PyTorch, and its trust ratio is 1.
    pub fn partial_plans<'p, 'g>(
        &mut self,
        params: impl IntoIterator<Item: Into<ViewMut<'p>>>,
        grads: impl IntoIterator<Item = Option<View<'g>>>,
        lr_factor: Option<View<'_>>,
    ) -> Result<Vec<Plan>> {
        let mut params: Vec<_> = params.into_iter().map(Into::into).collect();
        let plans = self.plan(&mut params, &Vec::from_iter(grads), lr_factor)?;
        self.measured = self.settings.measured();
        Ok(plans)
    }

    /// The gradient norm if any group needs it, then a plan for each part.
    fn plan(
        &mut self,
        params: &mut [ViewMut<'_>],
        given: &[Option<View<'_>>],
        lr_factor: Option<View<'_>>,
    ) -> Result<Vec<Plan>> {
        let device = self.params.device().clone();
        self.settings.check(&device, self.params.is_pure_bf16())?;
        self.params.check_params(params.iter().map(ViewMut::view))?;
        self.params.check_grads(given)?;

        let mut staging = mem::take(&mut self.staging);
        let plans = staging.stage(C::OP.name(), &device, params, given).and_then(|staged| {
            let Staged { params, grads, before: mut plans, after } = staged;
            if self.settings.measured().is_some() {
                let grads = grads.iter().map(|grad| grad.unwrap_or(self.no_grad.view()));
                plans.push(device.plan(GradNorm::new(grads, &mut self.grad_norm))?);
            }
            for call in self.calls(&self.settings.clone(), params, &grads, lr_factor)? {
                plans.push(device.plan(call)?);
            }
            plans.extend(after);
            Ok(plans)
        });
        self.staging = staging;
        plans
    }

    /// The op's call for each part.
    fn calls<'a>(
        &'a mut self,
        settings: &Settings<C>,
        params: Vec<ViewMut<'a>>,
        given: &[Option<View<'a>>],
        lr_factor: Option<View<'a>>,
    ) -> Result<Vec<Call<'a>>> {
        let (groups, parts) = (self.params.groups(), self.params.groups().parts.clone());
        let no_grad = self.no_grad.view();
        let mut grads = groups.split(given.iter().map(|grad| grad.unwrap_or(no_grad)));
        let mut m = groups.split(stepping(self.m.views_mut()?, given)?);
        let mut v = groups.split(stepping(self.v.views_mut()?, given)?);
        let max_v = self.max_v.as_mut().map(|max_v| stepping(max_v.views_mut()?, given)).transpose()?;
        let mut param_steps = groups.split::<Output<'_>>(stepping(self.param_steps.views_mut()?, given)?);
        let mut max_v = max_v.map(|max_v| groups.split::<Output<'_>>(max_v));
        let counters = self.steps.views_mut()?.into_iter().zip(self.trust_ratios.views_mut()?);
        let weights = self.params.weights(params, given)?;
        let mut calls = Vec::new();
        for (index, (weights, (step, ratios))) in weights.into_iter().zip(counters).enumerate() {
            let required = Required {
                params: weights.values.into_iter().map(Into::into).collect(),
                grads: mem::take(&mut grads[index]),
                m: mem::take(&mut m[index]),
                v: mem::take(&mut v[index]),
                step: step.into(),
            };
            let mut call = settings.call(parts[index], required, self.grad_norm.view().into());
            call = call.outputs(C::slot("tensor_steps"), param_steps[index].drain(..));
            if let Some(copies) = weights.copies {
                call = call.outputs(C::slot("synced_copies"), copies);
            }
            if let Some(max_v) = &mut max_v {
                call = call.outputs(C::slot("max_v"), max_v[index].drain(..));
            }
            if let Some(slot) = C::OP.slot("trust_ratios") {
                call = call.output(slot, ratios);
            }
            if let Some(lr_factor) = lr_factor {
                call = call.input(C::slot("lr_factor"), lr_factor);
            }
            calls.push(call);
        }
        Ok(calls)
    }

    /// The steps taken, not counting skipped ones. Waits for the device.
    pub fn step_count(&self) -> Result<u64> {
        let count: Vec<i64> = self.params.device().download(self.steps.view(0)?)?;
        Ok(count[0].try_into().unwrap_or(0))
    }

    /// The gradient norm of the latest step, and whether it was skipped. Waits for the device.
    pub fn last_step(&self) -> Result<StepReport> {
        let Some(Measured { loss_scale, skips }) = self.measured else {
            return Ok(StepReport { grad_norm: None, skipped: false });
        };
        let norm = self.params.device().download::<f32>(&self.grad_norm)?[0];
        let grad_norm = Some((f64::from(norm) / loss_scale) as f32);
        Ok(StepReport { grad_norm, skipped: skips && !norm.is_finite() })
    }

    pub(super) fn download_trust_ratios(&self) -> Result<Vec<f32>> {
        let (device, groups) = (self.params.device(), self.params.groups());
        let ratios = (0..groups.parts.len()).map(|part| device.download(self.trust_ratios.view(part)?));
        Ok(groups.merge(ratios.collect::<Result<_>>()?))
    }

    /// The f32 value of parameter `index`, if that is a 16-bit parameter which is not updated directly.
    pub fn master_weight(&self, index: usize) -> Option<View<'_>> {
        self.params.master(index)
    }

    /// Makes the master weights equal to `params`, which drops the bits that those cannot hold. No write needs it:
    /// a step takes over each element that is no longer its master's rounding.
    pub fn reset_master_weights<'a>(
        &mut self,
        params: impl IntoIterator<Item: Into<View<'a>>>,
    ) -> Result<()> {
        self.params.reset_masters(&params.into_iter().map(Into::into).collect::<Vec<_>>())
    }
}

impl<C: fmt::Debug> fmt::Debug for Optimizer<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Optimizer")
            .field("device", self.params.device())
            .field("params", &self.params.groups().of_param.len())
            .field("pure_bf16", &self.params.is_pure_bf16())
            .field("amsgrad", &self.max_v.is_some())
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
