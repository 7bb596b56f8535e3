//! Adding up the ranks' gradients, always in f32: a sum in f16 overflows, and one in bf16 loses its small terms.

use super::agreement;
use super::buckets::Buckets;
use crate::collective::{Communicator, Reduction};
use crate::ops::{CopyInto, Fill};
use crate::optim::Config;
use crate::optim::optimizer::prepared::Scratch;
use crate::policy::GradientCollective;
use crate::{DType, Layout, Plan, Result, Tensor, View, ViewMut};

const CANDIDATES: [GradientCollective; 2] =
    [GradientCollective::ReduceScatter, GradientCollective::AllReduce];
/// The fastest counts, since the first pays for the engine's connections.
const TRIALS: usize = 4;

pub(super) struct GradientSum {
    /// This rank's gradients. A bucket of f32 is summed in place.
    pub own: Vec<Tensor>,
    /// For each bucket of 16 bits.
    widened: Vec<Option<Widened>>,
    /// Where those are summed, one at a time.
    room: Tensor,
    scratch: Scratch,
    /// Never `Auto`.
    pub collective: GradientCollective,
}

struct Widened {
    /// Copies the bucket into the room.
    widen: Plan,
    /// Copies this rank's shard of the room into `sum`.
    keep: Plan,
    sum: Tensor,
}

fn first(room: &mut Tensor, len: usize) -> Result<ViewMut<'_>> {
    room.view_mut().narrow(0, 0, len)
}

impl GradientSum {
    pub fn new(ranks: &Communicator, buckets: &Buckets) -> Result<Self> {
        let (device, own) = (ranks.device(), buckets.allocate(ranks.device())?);
        let floats = |len| device.zeros(Layout::new(DType::F32, &[len])?);
        // One rank's gradient is the sum already.
        let needs_widening = |bucket: &&Tensor| bucket.dtype() != DType::F32 && ranks.ranks() > 1;
        let longest = own.iter().filter(needs_widening).map(|bucket| bucket.layout().len()).max();
        let mut room = floats(longest.unwrap_or(0))?;
        let mut widened = |bucket: &Tensor| {
            let (len, shard_len) = (bucket.layout().len(), bucket.layout().len() / ranks.ranks());
            let (widen, mut sum) =
                (device.plan(CopyInto::new(bucket, first(&mut room, len)?))?, floats(shard_len)?);
            let shard = room.view().narrow(0, ranks.rank() * shard_len, shard_len)?;
            Ok(Widened { widen, keep: device.plan(CopyInto::new(shard, &mut sum))?, sum })
        };
        let widened =
            own.iter().map(|bucket| Some(bucket).filter(needs_widening).map(&mut widened).transpose());
        let widened = widened.collect::<Result<Vec<_>>>()?;
        let scratch = Scratch::new(device, widened.iter().flatten().flat_map(|it| [&it.widen, &it.keep]))?;
        Ok(Self { own, widened, room, scratch, collective: GradientCollective::AllReduce })
    }

    /// Where [`queue`](Self::queue) leaves this rank's shard of each bucket's sum.
    pub fn shards(&self, ranks: &Communicator) -> Result<Vec<View<'_>>> {
        let buckets = self.own.iter().zip(&self.widened).map(|(bucket, widened)| {
            let shard_len = bucket.layout().len() / ranks.ranks();
            match widened {
                Some(widened) => Ok(widened.sum.view()),
                None => bucket.view().narrow(0, ranks.rank() * shard_len, shard_len),
            }
        });
        buckets.collect()
    }

    #[allow(unsafe_code)]
    pub fn queue(&mut self, ranks: &Communicator) -> Result<()> {
        let sum = |bucket: ViewMut<'_>| match self.collective {
            GradientCollective::AllReduce => ranks.all_reduce(bucket, Reduction::Sum),
            _ => ranks.reduce_scatter_in_place(bucket, Reduction::Sum),
        };
        // SAFETY: the plans point only at tensors of `self`, which is borrowed here.
        let mut launch = |plan| unsafe { self.scratch.launch([plan]) };
        for (bucket, widened) in self.own.iter_mut().zip(&self.widened) {
            let Some(Widened { widen, keep, .. }) = widened else {
                sum(bucket.view_mut())?;
                continue;
            };
            launch(widen)?;
            sum(first(&mut self.room, bucket.layout().len())?)?;
            launch(keep)?;
        }
        Ok(())
    }

    /// Takes the policy's collective, or for `auto` the one that is faster on these buckets, which hold zeros.
    pub fn choose_collective<C: Config>(&mut self, ranks: &Communicator) -> Result<()> {
        let device = ranks.device();
        self.collective = device.target().policy().gradient_collective();
        if self.collective != GradientCollective::Auto {
            return Ok(());
        }
        let mut seconds = [f32::INFINITY; CANDIDATES.len()];
        for _ in 0..TRIALS {
            for (best, candidate) in seconds.iter_mut().zip(CANDIDATES) {
                self.collective = candidate;
                *best = best.min(device.time(|| self.queue(ranks))?.as_secs_f32());
            }
        }
        let cleared = self.own.iter_mut().try_for_each(|bucket| device.run(Fill::new(bucket, 0.0)));
        let own = cleared.and_then(|()| device.upload(&seconds, &[CANDIDATES.len()]));
        // A step is as slow as its slowest rank, and a maximum has the same bits on all of them.
        let mut slowest = agreement::together::<C, _>(ranks, "build_sharded", own)?;
        ranks.all_reduce(&mut slowest, Reduction::Max)?;
        let seconds: Vec<f32> = device.download(&slowest)?;
        log::debug!("summing the gradients by {CANDIDATES:?} takes {seconds:?} s");
        self.collective = CANDIDATES[usize::from(seconds[1] < seconds[0])];
        Ok(())
    }
}
