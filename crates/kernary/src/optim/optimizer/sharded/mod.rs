//! Data parallelism: every rank has all parameters, and steps a shard of them.

mod agreement;
mod buckets;
mod gradient_sum;
mod saved;
mod step;

use std::fmt;

use self::buckets::Buckets;
use self::gradient_sum::GradientSum;
use super::{Builder, Optimizer, StepReport};
use crate::collective::Communicator;
use crate::ops::{CopyInto, LambConfig};
use crate::optim::Config;
use crate::optim::params::check_float;
use crate::policy::GradientCollective;
use crate::{DType, Layout, Result, Tensor, View, ViewMut};

/// An [`Optimizer`] for several ranks that train one model on different data, from [`Builder::build_sharded`].
///
/// Each rank keeps the moments and master weights of its own shard only. Trust ratios, the gradient norm and the
/// decision to skip a step are still those of the whole tensors. The parameters and gradients live here, in the
/// buckets that collectives move. Gradients are summed in f32.
///
/// Every rank must call [`step`](Self::step), [`save`](Self::save) and [`load`](Self::load) in the same order, and
/// make the same changes to the settings and the parameters. The other methods involve no other rank.
///
/// A bucket holds up to the policy's `bucket_bytes`, and a larger tensor has one to itself. Each rank steps an equal
/// part of every bucket in place. A step does not overlap the backward pass. It queues:
///
/// 1. For each bucket, the policy's `gradient_collective`, which sums the gradients. With `auto`, both kinds are timed
///    at set-up, and every rank takes the one that was faster on the slowest rank.
/// 2. For clipping or skipping, an all-gather of each rank's norm.
/// 3. The op on the shards. LAMB is two calls around one all-reduce of two numbers for each tensor.
/// 4. For each bucket, an all-gather of the parameters.
///
/// The gradients are unspecified afterwards. To be summed in f32, 16-bit gradients take f32 room for one bucket and for
/// a shard of each bucket. The noise of stochastic rounding depends on the number of ranks, but the ranks' parameters
/// stay equal. Graph capture and parameters without a gradient are not supported.
///
/// Shapes, dtypes, groups, options and every setting of the policy are compared between the ranks at set-up, so on
/// unlike CPUs set the policy's `simd`. The first step, `save` and `load` compare the hyperparameters again. Later
/// steps do not, so that they need not wait. A difference, or a failure of one rank in any of those calls, is an error
/// on every rank.
///
/// With the feature `mpi`, under `mpirun` or alone:
///
#[cfg_attr(feature = "mpi", doc = "```")]
#[cfg_attr(not(feature = "mpi"), doc = "```ignore")]
/// use kernary::collective::Communicator;
/// use kernary::optim::{Lamb, LambConfig};
///
/// let ranks = Communicator::mpi(&kernary::open("cpu")?)?;
/// let dev = ranks.device();
/// let weight = dev.upload(&[3.0f32, 4.0], &[2])?;
/// let mut lamb = Lamb::builder(&[LambConfig::optax().lr(0.1)]).build_sharded(&ranks, [(&weight, 0)])?;
///
/// let (_params, mut grads) = lamb.params_and_grads()?;
/// dev.write(grads[0].view_mut(), &[0.6f32, 0.8])?;
/// lamb.step()?;
/// assert!((dev.download::<f32>(lamb.params()?[0])?[0] - 2.646447).abs() < 1e-5);
/// # Ok::<(), kernary::Error>(())
/// ```
pub struct Sharded<C> {
    ranks: Communicator,
    /// Its parameters are this rank's runs of the real ones.
    shard: Optimizer<C>,
    buckets: Buckets,
    values: Vec<Tensor>,
    grads: GradientSum,
    /// The norm of each rank's shards of the gradients.
    norms: Tensor,
    /// LAMB's two sums for each parameter, in the order of the parts.
    squares: Option<Tensor>,
    has_stepped: bool,
}

impl<C: Config> Builder<C> {
    /// Allocates an optimizer that shares its state among `ranks`. Each parameter comes with the index of its group.
    ///
    /// It takes copies of rank 0's parameters, so the originals can be dropped. The device's policy gives the size
    /// of a bucket and the collective that sums gradients. Every rank must call this. If they differ in shapes,
    /// options or policy, or any of them fails, all get an error.
    pub fn build_sharded<'a, P: Into<View<'a>>>(
        self,
        ranks: &Communicator,
        params: impl IntoIterator<Item = (P, usize)>,
    ) -> Result<Sharded<C>> {
        let params: Vec<_> = params.into_iter().map(|(param, group)| (param.into(), group)).collect();
        agreement::on_set_up(ranks, &self, &params)?;
        let allocated = Sharded::allocate(self, ranks, &params);
        let mut sharded = agreement::together::<C, _>(ranks, "build_sharded", allocated)?;
        sharded.values.iter_mut().try_for_each(|bucket| ranks.broadcast(bucket, 0))?;
        sharded.grads.choose_collective::<C>(ranks)?;
        let reset = sharded.reset_master_weights();
        agreement::together::<C, _>(ranks, "build_sharded", reset).map(|()| sharded)
    }
}

impl<C: Config> Sharded<C> {
    fn allocate(builder: Builder<C>, ranks: &Communicator, params: &[(View<'_>, usize)]) -> Result<Self> {
        let (device, mut layouts) = (ranks.device(), Vec::new());
        for (index, &(param, _)) in params.iter().enumerate() {
            check_float(C::OP.name(), device, "params", index, param)?;
            layouts.push(Layout::new(param.layout().dtype(), param.layout().shape())?);
        }
        let buckets = Buckets::new(layouts, ranks.ranks(), device.target().policy().bucket_bytes());
        let mut values = buckets.allocate(device)?;
        for (&(param, _), place) in params.iter().zip(buckets.tensors_mut(&mut values)?) {
            device.run(CopyInto::new(param, place))?;
        }
        let runs = buckets.runs(&mut values, ranks.rank())?;
        let shard =
            builder.build(device, runs.iter().zip(params).map(|(run, param)| (run.view(), param.1)))?;
        let squares = Layout::new(DType::F32, &[params.len(), 2])?;
        Ok(Self {
            ranks: ranks.clone(),
            shard,
            grads: GradientSum::new(ranks, &buckets)?,
            values,
            buckets,
            norms: device.zeros(Layout::new(DType::F32, &[ranks.ranks()])?)?,
            squares: C::slots().shard_squares.exists().then(|| device.zeros(squares)).transpose()?,
            has_stepped: false,
        })
    }

    /// The whole parameters, in the order given at construction.
    pub fn params(&self) -> Result<Vec<View<'_>>> {
        self.buckets.tensors(&self.values)
    }

    /// The parameters, to restore a checkpoint.
    pub fn params_mut(&mut self) -> Result<Vec<ViewMut<'_>>> {
        self.buckets.tensors_mut(&mut self.values)
    }

    /// The parameters, and the places for this rank's gradients, each in its parameter's dtype and shape. Write
    /// all of them before each step.
    pub fn params_and_grads(&mut self) -> Result<(Vec<View<'_>>, Vec<ViewMut<'_>>)> {
        Ok((self.buckets.tensors(&self.values)?, self.buckets.tensors_mut(&mut self.grads.own)?))
    }

    /// See [`Optimizer::reset_master_weights`].
    pub fn reset_master_weights(&mut self) -> Result<()> {
        let runs = self.buckets.runs(&mut self.values, self.ranks.rank())?;
        self.shard.reset_master_weights(runs.iter().map(ViewMut::view))
    }

    /// The collective that sums the gradients. For a policy of `auto`, it is the one that was chosen.
    pub fn gradient_collective(&self) -> GradientCollective {
        self.grads.collective
    }

    /// The size of this rank's moments and master weights.
    pub fn state_bytes(&self) -> usize {
        let Optimizer { m, v, max_v, params, .. } = &self.shard;
        [m, v, &params.masters].into_iter().chain(max_v).map(|arena| arena.bytes()).sum()
    }

    /// See [`Optimizer::configs`].
    pub fn configs(&self) -> &[C] {
        self.shard.configs()
    }

    /// See [`Optimizer::configs_mut`].
    pub fn configs_mut(&mut self) -> &mut [C] {
        self.shard.configs_mut()
    }

    /// See [`Optimizer::loss_scale`].
    pub fn loss_scale(&self) -> f64 {
        self.shard.loss_scale()
    }

    /// See [`Optimizer::set_loss_scale`].
    pub fn set_loss_scale(&mut self, loss_scale: f64) {
        self.shard.set_loss_scale(loss_scale);
    }

    /// Whether every rank skips a step in which a gradient is infinite or NaN on any; off at first.
    pub fn skip_non_finite(&self) -> bool {
        self.shard.skip_non_finite()
    }

    /// See [`skip_non_finite`](Self::skip_non_finite).
    pub fn set_skip_non_finite(&mut self, skip: bool) {
        self.shard.set_skip_non_finite(skip);
    }

    /// See [`Optimizer::step_count`].
    pub fn step_count(&self) -> Result<u64> {
        self.shard.step_count()
    }

    /// The norm of the mean gradient in the latest step, and whether that was skipped. Waits for the device.
    pub fn last_step(&self) -> Result<StepReport> {
        self.shard.last_step()
    }
}

impl Sharded<LambConfig> {
    /// See [`Lamb::trust_ratios`](crate::optim::Lamb::trust_ratios).
    pub fn trust_ratios(&self) -> Result<Vec<f32>> {
        self.shard.trust_ratios()
    }
}

impl<C: fmt::Debug> fmt::Debug for Sharded<C> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Sharded")
            .field("ranks", &self.ranks)
            .field("buckets", &self.values.len())
            .field("collective", &self.grads.collective)
            .field("shard", &self.shard)
            .finish_non_exhaustive()
    }
}
