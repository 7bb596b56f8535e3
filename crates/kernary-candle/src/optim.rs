//! kernary's optimizers as [`candle_nn::Optimizer`]s.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::PoisonError;

use candle_core::backprop::GradStore;
use candle_core::{Result, Var};
use candle_nn::VarMap;
pub use kernary::optim::{AdamWConfig, BiasCorrection, Builder, LambConfig, StepReport};

use crate::bridge::{Arg, Backend, Resident, invalid};

/// AdamW, as candle's and PyTorch's. [`Optimizer`] has the methods.
pub type AdamW = Optimizer<AdamWConfig>;

/// LAMB, in the variant that its [`LambConfig`] names. [`Optimizer`] has the methods.
pub type Lamb = Optimizer<LambConfig>;

/// The variables of `map` in the order of their names. `VarMap::all_vars` has another order in every process.
pub fn sorted_vars(map: &VarMap) -> Vec<Var> {
    named_vars(map).into_values().collect()
}

fn named_vars(map: &VarMap) -> BTreeMap<String, Var> {
    map.data().lock().unwrap_or_else(PoisonError::into_inner).clone().into_iter().collect()
}

/// The hyperparameters of one group, whose type picks the formula of an [`Optimizer`].
#[expect(private_bounds, reason = "the trait is sealed")]
pub trait Config: kernary::optim::Config + Formula {}

trait Formula {
    const NAME: &'static str;

    fn learning_rate_mut(&mut self) -> &mut f64;
}

impl Config for AdamWConfig {}

impl Formula for AdamWConfig {
    const NAME: &'static str = "adamw";

    fn learning_rate_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }
}

impl Config for LambConfig {}

impl Formula for LambConfig {
    const NAME: &'static str = "lamb";

    fn learning_rate_mut(&mut self) -> &mut f64 {
        &mut self.lr
    }
}

/// A [`kernary::optim::Optimizer`] that updates candle's variables in place. Use it as [`AdamW`] or [`Lamb`].
///
/// The variables are on one device. Integer variables are left out.
/// A step never waits for the device, but making the optimizer and dropping it do.
///
/// ```
/// use candle_core::{DType, Device::Cpu};
/// use candle_nn::{Init, Optimizer, VarMap};
/// use kernary_candle::optim::{Lamb, LambConfig};
///
/// let vars = VarMap::new();
/// let weight = vars.get(2, "weight", Init::Const(1.0), DType::F32, &Cpu)?;
/// let mut lamb = Lamb::from_map(&vars, LambConfig::optax().lr(0.1))?;
/// lamb.backward_step(&weight.sqr()?.sum_all()?)?;
/// assert!((weight.to_vec1::<f32>()?[0] - 0.9).abs() < 1e-5);
/// # Ok::<(), candle_core::Error>(())
/// ```
#[derive(Debug)]
pub struct Optimizer<C> {
    state: Resident<kernary::optim::Optimizer<C>>,
    vars: Vec<Var>,
}

fn params(vars: &[Var]) -> Vec<Arg<'_>> {
    Arg::list("params", vars.iter().map(Var::as_tensor))
}

impl<C: Config> Optimizer<C> {
    /// An optimizer for the variables of `map`, whose state files know each by its name.
    pub fn from_map(map: &VarMap, config: C) -> Result<Self> {
        let (names, vars): (Vec<_>, Vec<_>) =
            named_vars(map).into_iter().filter(|(_, var)| !var.dtype().is_int()).unzip();
        Self::from_builder(vars.into_iter().map(|var| (var, 0)), Self::builder(&[config]).names(names))
    }

    /// An optimizer with a group for each of `configs`. Each variable comes with the index of its group.
    pub fn with_groups(vars: impl IntoIterator<Item = (Var, usize)>, configs: &[C]) -> Result<Self> {
        Self::from_builder(vars, Self::builder(configs))
    }

    /// The options of [`from_builder`](Self::from_builder): names, pure bf16, stochastic rounding and AMSGrad.
    pub fn builder(configs: &[C]) -> Builder<C> {
        kernary::optim::Optimizer::builder(configs)
    }

    /// As [`with_groups`](Self::with_groups), with the builder's groups and options.
    pub fn from_builder(vars: impl IntoIterator<Item = (Var, usize)>, builder: Builder<C>) -> Result<Self> {
        let (vars, groups): (Vec<_>, Vec<_>) =
            vars.into_iter().filter(|(var, _)| !var.dtype().is_int()).unzip();
        let Some(first) = vars.first() else {
            return Err(invalid(C::NAME, "`vars` has no variable of floats, but needs at least one"));
        };
        let state = Resident::new(Backend::of(C::NAME, first.device())?, &params(&vars), |device, views| {
            builder.build(device, views.into_iter().zip(groups))
        })?;
        Ok(Self { state, vars })
    }

    /// Each group's hyperparameters.
    pub fn configs(&self) -> &[C] {
        self.state.host().configs()
    }

    /// Each group's hyperparameters, to change between steps. The next step checks them.
    pub fn configs_mut(&mut self) -> &mut [C] {
        self.state.host_mut().configs_mut()
    }

    /// What the gradients are divided by; 1 at first.
    pub fn loss_scale(&self) -> f64 {
        self.state.host().loss_scale()
    }

    /// Sets what the gradients are divided by, before they are clipped.
    pub fn set_loss_scale(&mut self, loss_scale: f64) {
        self.state.host_mut().set_loss_scale(loss_scale);
    }

    /// Whether a step is skipped when any gradient is infinite or NaN; off at first.
    pub fn skip_non_finite(&self) -> bool {
        self.state.host().skip_non_finite()
    }

    /// See [`skip_non_finite`](Self::skip_non_finite).
    pub fn set_skip_non_finite(&mut self, skip: bool) {
        self.state.host_mut().set_skip_non_finite(skip);
    }

    /// The steps taken, not counting skipped ones. Waits for the device.
    pub fn step_count(&self) -> Result<u64> {
        self.state.inspect(|state| state.step_count())
    }

    /// The gradient norm of the latest step, and whether it was skipped. Waits for the device.
    pub fn last_step(&self) -> Result<StepReport> {
        self.state.inspect(|state| state.last_step())
    }

    /// Makes the f32 master weights equal to the variables, which drops the bits that those cannot hold. No write
    /// needs it: a step takes over each element that is no longer its master's rounding.
    pub fn reset_master_weights(&mut self) -> Result<()> {
        self.state.update(&params(&self.vars), |state, views| state.reset_master_weights(views))
    }

    /// Writes the state and hyperparameters, but not the variables, to a safetensors file, whole or not at all.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        self.state.inspect(|state| state.save(path))
    }

    /// Restores what [`save`](Self::save) wrote on any device, or changes nothing.
    ///
    /// Variables are matched by name if both sides have names, as [`from_map`](Self::from_map) gives them, and
    /// otherwise by their order.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        self.state.update(&[], |state, _| state.load(path))
    }
}

impl Lamb {
    /// Each variable's trust ratio in the latest step that was not skipped, or 1 if it had no gradient then. Waits
    /// for the device.
    pub fn trust_ratios(&self) -> Result<Vec<f32>> {
        self.state.inspect(|state| state.trust_ratios())
    }
}

impl<C: Config> candle_nn::Optimizer for Optimizer<C> {
    type Config = C;

    fn new(vars: Vec<Var>, config: C) -> Result<Self> {
        Self::with_groups(vars.into_iter().map(|var| (var, 0)), &[config])
    }

    /// Queues one step, which passes over a variable that has no gradient. On an error nothing is changed.
    fn step(&mut self, grads: &GradStore) -> Result<()> {
        // Only a gradient that was inserted by hand can be strided.
        let grads =
            self.vars.iter().map(|var| grads.get(var).map(|grad| grad.detach().contiguous()).transpose());
        let grads = grads.collect::<Result<Vec<_>>>()?;
        let given = Arg::sparse_list("grads", grads.iter().map(Option::as_ref));
        self.state.run_mut(&given, &params(&self.vars), |state, views, params| {
            let mut views = views.into_iter();
            state.partial_plans(
                params,
                grads.iter().map(|grad| grad.as_ref().and_then(|_| views.next())),
                None,
            )
        })
    }

    /// That of the first group.
    fn learning_rate(&self) -> f64 {
        *{ self.configs()[0] }.learning_rate_mut()
    }

    /// Sets that of every group. [`configs_mut`](Optimizer::configs_mut) sets them apart.
    fn set_learning_rate(&mut self, lr: f64) {
        self.configs_mut().iter_mut().for_each(|config| *config.learning_rate_mut() = lr);
    }
}
