//! Sharded state in the file of a single device, so that it loads at any number of ranks.

use std::path::Path;

use super::{Sharded, agreement};
use crate::ops::CopyInto;
use crate::optim::Config;
use crate::optim::optimizer::saved::Entry;
use crate::{DType, Layout, Result, Tensor};

impl<C: Config> Sharded<C> {
    /// Has rank 0 write the file of [`Optimizer::save`](crate::optim::Optimizer::save) to its `path`. The state
    /// travels there a tensor at a time. If that fails, every rank gets an error.
    pub fn save(&self, path: impl AsRef<Path>) -> Result<()> {
        agreement::on_settings(&self.ranks, &self.shard.settings)?;
        let largest = self.buckets.layouts.iter().map(Layout::len).max().unwrap_or(0);
        let ready = self.shard.entries(&self.buckets.layouts).and_then(|entries| {
            Ok((entries, self.ranks.device().zeros(Layout::new(DType::F32, &[largest])?)?))
        });
        let (entries, mut room) = agreement::together::<C, _>(&self.ranks, "save", ready)?;

        let mut data = entries.iter().map(|entry| self.gather(entry, &mut room));
        let is_writer = self.ranks.rank() == 0;
        let written = if is_writer { self.shard.write(path.as_ref(), &entries, &mut data) } else { Ok(()) };
        // A rank that has failed still takes part in every gather.
        let outcome = data.collect::<Vec<_>>().into_iter().try_for_each(|gathered| gathered.map(drop));
        agreement::together::<C, _>(&self.ranks, "save", written.and(outcome))
    }

    /// The bytes of the whole tensor on rank 0, and none on the others.
    fn gather(&self, entry: &Entry, room: &mut Tensor) -> Result<Vec<u8>> {
        let (own, rank) = (self.shard.tensor(entry)?, self.ranks.rank());
        let Some(index) = entry.param() else { return crate::tensor_file::bytes_of(own) };
        let flat = Layout::new(entry.layout.dtype(), &[entry.layout.len()])?;
        let (mut whole, mut copied) = (room.view_mut().reinterpret(0, flat)?, Ok(()));
        for owner in 0..self.ranks.ranks() {
            let run = self.buckets.run(index, owner);
            let mut run = whole.view_mut().narrow(0, run.start, run.len())?;
            if owner == rank {
                copied = self.ranks.device().run(CopyInto::new(own, run.view_mut()));
            }
            self.ranks.broadcast(run, owner)?;
        }
        copied?;
        if rank == 0 { crate::tensor_file::bytes_of(whole.view()) } else { Ok(Vec::new()) }
    }

    /// As [`Optimizer::load`](crate::optim::Optimizer::load), for a file from one device or any number of ranks.
    /// Each rank reads only its shards, from its own `path`. If that fails on any, all get an error and none changes.
    pub fn load(&mut self, path: impl AsRef<Path>) -> Result<()> {
        let run = |index| self.buckets.run(index, self.ranks.rank());
        let saved = self.shard.read(path.as_ref(), &self.buckets.layouts, run);
        let saved = agreement::together::<C, _>(&self.ranks, "load", saved)?;
        // Copies of the file on several machines may be of different ages.
        self.ranks.agree(C::OP.name(), [("step", saved.step_count())])?;
        agreement::on_settings(&self.ranks, &saved.settings)?;
        agreement::together::<C, _>(&self.ranks, "load", self.shard.restore(saved))
    }
}
