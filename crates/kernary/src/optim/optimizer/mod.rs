//! An optimizer's state and steps, whatever its formula.

mod builder;
mod prepared;
mod saved;
mod settings;
mod sharded;

use std::fmt;

pub use self::builder::Builder;
use self::prepared::Prepared;
use self::settings::{Applied, Settings};
pub use self::sharded::Sharded;
use super::arena::Arena;
use super::params::{Params, has_master};
use super::rule::Config;
use super::step::{Common, Param, Stages, Step};
use crate::{DType, Device, Layout, Plan, Result, Tensor, View, ViewMut};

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
    /// In the order of the parts, if the op reports them.
    trust_ratios: Tensor,
    /// The norm of the gradients before unscaling.
    grad_norm: Tensor,
    /// How to read `grad_norm`, if the latest step computed it.
    measured: Option<Measured>,
    prepared: Option<Prepared<C>>,
    /// Room for dense copies. The last is in use, and a captured graph may point at the smaller ones before it.
    staging: Vec<Tensor>,
    names: Option<Vec<String>>,
}

#[derive(Clone, Copy)]
struct Measured {
    loss_scale: f64,
    skips: bool,
}

/// The part of the parameters that one rank steps.
struct Share<'a> {
    rank: usize,
    ranks: usize,
    /// See [`Common::squares`].
    squares: Option<ViewMut<'a>>,
}

impl Share<'_> {
    const WHOLE: Self = Self { rank: 0, ranks: 1, squares: None };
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
        let mut params: Vec<ViewMut<'_>> = params.into_iter().map(Into::into).collect();
        let grads: Vec<View<'_>> = grads.into_iter().map(Into::into).collect();
        let mut step = match self.reuse(&params, &grads) {
            Some(step) => step,
            None => {
                let values = params.iter_mut().map(ViewMut::view_mut).collect();
                let stages =
                    self.plan(values, grads.iter().copied().map(Some).collect(), None, Share::WHOLE)?;
                self.prepare(stages, &params, &grads)?
            }
        };
        // SAFETY: the plans point only at `params`, `grads` and tensors of `self`, and all are borrowed here.
        #[allow(unsafe_code)]
        let launched = unsafe { step.scratch.launch(step.stages.prepare.iter().chain(&step.stages.update)) };
        self.measured = self.settings.measured(1);
        self.prepared = Some(step);
        launched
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
        let params = params.into_iter().map(Into::into).collect();
        let stages = self.plan(params, Vec::from_iter(grads), lr_factor, Share::WHOLE)?;
        self.measured = self.settings.measured(1);
        Ok(stages.prepare.into_iter().chain(stages.update).collect())
    }

    fn plan(
        &mut self,
        values: Vec<ViewMut<'_>>,
        grads: Vec<Option<View<'_>>>,
        lr_factor: Option<View<'_>>,
        Share { rank, ranks, squares }: Share<'_>,
    ) -> Result<Stages> {
        let (device, pure_bf16) = (self.params.device().clone(), self.params.is_pure_bf16());
        self.settings.check(&device, pure_bf16)?;
        self.params.check_params(values.iter().map(ViewMut::view))?;
        self.params.check_grads(&grads)?;

        let mut max_v = self.max_v.as_mut().map(Arena::views_mut).transpose()?.into_iter().flatten();
        let moments = self.m.views_mut()?.into_iter().zip(self.v.views_mut()?);
        let others = self.params.masters.views_mut()?.into_iter().zip(self.param_steps.views_mut()?);
        let params = values.into_iter().zip(grads).zip(moments).zip(others);
        let params = params.map(|(((value, grad), (m, v)), (master, count))| {
            let master = has_master(value.layout(), pure_bf16).then_some(master);
            Param { value, grad, m, v, max_v: max_v.next(), master, copy: None, count }
        });
        let step = Step::new(C::OP, &self.params.groups, params.collect())?;

        let (needed, held) =
            (step.staging_bytes(), self.staging.last().map_or(0, |room| room.layout().len()));
        if needed > held {
            self.staging.push(device.zeros(Layout::new(DType::U8, &[needed.max(2 * held)])?)?);
        }
        let common = Common {
            counts: self.steps.views_mut()?,
            grad_norm: Some(self.grad_norm.view_mut()),
            measures_norm: self.settings.measured(ranks).is_some(),
            trust_ratios: C::slots().trust_ratios.exists().then_some(self.trust_ratios.view_mut()),
            squares,
            staging: self.staging.last_mut().expect("it starts with an empty one").view_mut(),
            earlier_groups: rank * self.settings.configs.len(),
        };
        step.plan(&device, &Applied { settings: &self.settings, ranks, lr_factor }, common)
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
        let by_part: Vec<f32> = self.params.device().download(&self.trust_ratios)?;
        let mut ratios = vec![0.0; by_part.len()];
        self.params.groups.order().into_iter().zip(by_part).for_each(|(param, ratio)| ratios[param] = ratio);
        Ok(ratios)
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
            .field("params", &self.params.layouts().len())
            .field("pure_bf16", &self.params.is_pure_bf16())
            .field("amsgrad", &self.max_v.is_some())
            .field("settings", &self.settings)
            .finish_non_exhaustive()
    }
}
