//! One step: kernels on this rank's shards, with collectives between them.

use super::{Sharded, agreement};
use crate::Result;
use crate::collective::Reduction;
use crate::ops::GradNorm;
use crate::optim::Config;
use crate::optim::optimizer::Share;
use crate::optim::optimizer::prepared::Prepared;

impl<C: Config> Sharded<C> {
    /// Queues one step with the mean of the ranks' gradients, after which every rank has the new parameters.
    /// The gradients then hold unspecified values.
    ///
    /// The first step checks that the ranks' settings agree, and so waits. Later ones wait only on the CPU.
    pub fn step(&mut self) -> Result<()> {
        // The tensors never move.
        let mut step = self.shard.reuse(&[], &[]).map_or_else(|| self.plan(), Ok);
        if !self.has_stepped {
            agreement::on_settings(&self.ranks, &self.shard.settings)?;
            step = agreement::together::<C, _>(&self.ranks, "step", step);
        }
        let mut step = step?;
        self.has_stepped = true;
        self.shard.measured = self.shard.settings.measured(self.ranks.ranks());
        let queued = self.queue(&mut step);
        self.shard.prepared = Some(step);
        queued
    }

    #[allow(unsafe_code)]
    fn queue(&mut self, Prepared { stages, scratch, .. }: &mut Prepared<C>) -> Result<()> {
        // SAFETY: the plans point only at tensors of `self`, which is borrowed here.
        let mut launch = |plans| unsafe { scratch.launch(plans) };
        self.grads.queue(&self.ranks)?;
        launch(&stages.prepare)?;
        if self.shard.measured.is_some() {
            self.ranks.all_gather(&self.shard.grad_norm, &mut self.norms)?;
        }
        launch(&stages.measure)?;
        if let Some(squares) = &mut self.squares {
            self.ranks.all_reduce(squares, Reduction::Sum)?;
        }
        launch(&stages.update)?;
        self.values.iter_mut().try_for_each(|bucket| self.ranks.all_gather_in_place(bucket))
    }

    fn plan(&mut self) -> Result<Prepared<C>> {
        let (rank, ranks) = (self.ranks.rank(), self.ranks.ranks());
        let grads = self.buckets.runs_in(&self.grads.shards(&self.ranks)?, rank)?;
        let share = Share { rank, ranks, squares: self.squares.as_mut().map(Into::into) };
        let values = self.buckets.runs(&mut self.values, rank)?;
        let mut stages = self.shard.plan(values, grads.into_iter().map(Some).collect(), None, share)?;
        if self.shard.settings.measured(ranks).is_some() {
            let whole_norm = GradNorm::new([&self.norms], &mut self.shard.grad_norm);
            stages.measure.insert(0, self.ranks.device().plan(whole_norm)?);
        }
        self.shard.prepare(stages, &[], &[])
    }
}
