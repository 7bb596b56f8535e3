//! One step: kernels on this rank's shards, with collectives between them.

use super::{Sharded, agreement};
use crate::collective::Reduction;
use crate::ops::{GradNorm, lamb};
use crate::optim::Config;
use crate::optim::optimizer::Settings;
use crate::optim::prepared::Scratch;
use crate::{Plan, Result};

/// The kernels of a step. They are kept from step to step, since the tensors never move.
pub(super) struct Stages<C> {
    /// The norm of this rank's shards, and then that of every rank's norm.
    norms: Option<[Plan; 2]>,
    /// LAMB's first call for each part. AdamW needs none.
    measures: Vec<Plan>,
    /// The call that changes the parameters, for each part.
    updates: Vec<Plan>,
    scratch: Scratch,
    settings: Settings<C>,
}

impl<C: Config> Sharded<C> {
    /// Queues one step with the mean of the ranks' gradients, after which every rank has the new parameters.
    /// The gradients then hold unspecified values.
    ///
    /// The first step checks that the ranks' settings agree, and so waits. Later ones wait only on the CPU.
    pub fn step(&mut self) -> Result<()> {
        let mut stages = self.reuse().map_or_else(|| self.plan(), Ok);
        if !self.has_stepped {
            agreement::on_settings(&self.ranks, &self.shard.settings)?;
            stages = agreement::together::<C, _>(&self.ranks, "step", stages);
        }
        let mut stages = stages?;
        self.has_stepped = true;
        self.shard.measured = self.shard_settings().measured();
        let queued = self.queue(&mut stages);
        self.stages = Some(stages);
        queued
    }

    #[allow(unsafe_code)]
    fn queue(&mut self, stages: &mut Stages<C>) -> Result<()> {
        // SAFETY: the plans point only at tensors of `self`, which is borrowed here.
        let mut launch = |plans: &[Plan]| unsafe { stages.scratch.launch(plans) };
        self.grads.queue(&self.ranks)?;
        if let Some(norms) = &stages.norms {
            launch(&norms[..1])?;
            self.ranks.all_gather_in_place(&mut self.norms)?;
            launch(&norms[1..])?;
        }
        if !stages.measures.is_empty() {
            launch(&stages.measures)?;
            self.ranks.all_reduce(&mut self.squares, Reduction::Sum)?;
        }
        launch(&stages.updates)?;
        self.values.iter_mut().try_for_each(|bucket| self.ranks.all_gather_in_place(bucket))
    }

    fn shard_settings(&self) -> Settings<C> {
        self.shard.settings.for_rank(self.ranks.rank(), self.ranks.ranks())
    }

    /// The last step with the present learning rates, if nothing else has changed.
    fn reuse(&mut self) -> Option<Stages<C>> {
        let mut stages = self.stages.take()?;
        self.shard.follow_rates(&mut stages.measures, &mut stages.settings)?;
        self.shard.follow_rates(&mut stages.updates, &mut stages.settings)?;
        (stages.settings == self.shard.settings).then_some(stages)
    }

    fn plan(&mut self) -> Result<Stages<C>> {
        let (device, rank, settings) =
            (self.ranks.device().clone(), self.ranks.rank(), self.shard_settings());
        self.shard.settings.check(&device, self.shard.params.is_pure_bf16())?;
        let grads = self.buckets.runs_in(&self.grads.shards(&self.ranks)?, rank)?;
        let grads: Vec<_> = grads.into_iter().map(Some).collect();

        let mut norms = None;
        if settings.measured().is_some() {
            let own = self.norms.view_mut().narrow(0, rank, 1)?;
            let own = device.plan(GradNorm::new(grads.iter().flatten().copied(), own))?;
            norms = Some([own, device.plan(GradNorm::new([&self.norms], &mut self.shard.grad_norm))?]);
        }

        let is_lamb = C::OP == &lamb::OP;
        let mut plan_calls = |is_first: bool| -> Result<Vec<Plan>> {
            let values = self.buckets.runs(&mut self.values, rank)?;
            let (sizes, mut start) = (Vec::from_iter(self.shard.params.groups().sizes()), 0);
            let mut plans = Vec::new();
            for (call, size) in self.shard.calls(&settings, values, &grads, None)?.into_iter().zip(sizes) {
                let squares = self.squares.view_mut().narrow(0, start, size)?;
                plans.push(device.plan(match (is_lamb, is_first) {
                    (true, true) => call.output(lamb::SHARD_SQUARES, squares),
                    (true, false) => call.input(lamb::WHOLE_SQUARES, squares.view()),
                    (false, _) => call,
                })?);
                start += size;
            }
            Ok(plans)
        };
        let (measures, updates) = (if is_lamb { plan_calls(true)? } else { Vec::new() }, plan_calls(false)?);
        let scratch = Scratch::new(&device, norms.iter().flatten().chain(&measures).chain(&updates))?;
        Ok(Stages { norms, measures, updates, scratch, settings: self.shard.settings.clone() })
    }
}
