//! Adding up the ranks' gradients.

use super::agreement;
use crate::collective::{Communicator, Reduction};
use crate::ops::Fill;
use crate::optim::Config;
use crate::policy::GradientCollective;
use crate::{Result, Tensor};

const CANDIDATES: [GradientCollective; 2] =
    [GradientCollective::ReduceScatter, GradientCollective::AllReduce];
/// The fastest counts, since the first pays for the engine's connections.
const TRIALS: usize = 4;

/// Leaves the sum in at least this rank's shard of each bucket.
pub(super) fn queue(
    ranks: &Communicator,
    collective: GradientCollective,
    buckets: &mut [Tensor],
) -> Result<()> {
    buckets.iter_mut().try_for_each(|bucket| match collective {
        GradientCollective::AllReduce => ranks.all_reduce(bucket, Reduction::Sum),
        _ => ranks.reduce_scatter_in_place(bucket, Reduction::Sum),
    })
}

/// The policy's collective, or for `auto` the one that is faster on these buckets, which hold zeros.
pub(super) fn choose<C: Config>(ranks: &Communicator, buckets: &mut [Tensor]) -> Result<GradientCollective> {
    let device = ranks.device();
    let wanted = device.target().policy().gradient_collective();
    if wanted != GradientCollective::Auto {
        return Ok(wanted);
    }
    let mut seconds = [f32::INFINITY; CANDIDATES.len()];
    for _ in 0..TRIALS {
        for (best, candidate) in seconds.iter_mut().zip(CANDIDATES) {
            *best = best.min(device.time(|| queue(ranks, candidate, buckets))?.as_secs_f32());
        }
    }
    let cleared = buckets.iter_mut().try_for_each(|bucket| device.run(Fill::new(bucket, 0.0)));
    let own = cleared.and_then(|()| device.upload(&seconds, &[CANDIDATES.len()]));
    // A step is as slow as its slowest rank, and a maximum has the same bits on all of them.
    let mut slowest = agreement::together::<C, _>(ranks, "build_sharded", own)?;
    ranks.all_reduce(&mut slowest, Reduction::Max)?;
    let seconds: Vec<f32> = device.download(&slowest)?;
    log::debug!("summing the gradients by {CANDIDATES:?} takes {seconds:?} s");
    Ok(CANDIDATES[usize::from(seconds[1] < seconds[0])])
}
