//! What choose knows about a GPU.

use kernary_core::{Error, Result};

/// More than any chip has.
const MOST_MULTIPROCESSORS: usize = 4096;

/// An architecture's limits. Choose reads these and never the driver, so it needs no hardware.
#[derive(Clone, Debug)]
pub struct Arch {
    /// The compiler's name for it.
    pub name: String,
    /// Threads that run in lockstep: 32 or 64.
    pub wave: usize,
    /// Multiprocessors on the chip, or on the part of it that the process has.
    pub multiprocessors: usize,
    /// The most shared memory that one block may have, in bytes.
    pub shared_bytes: usize,
    /// The most blocks in a cluster, which is a power of two; 1 where there are no clusters.
    pub cluster_blocks: usize,
    /// Whether a launch can be [cooperative](crate::Launch::is_cooperative).
    pub has_cooperative_launch: bool,
    /// The most bytes of parameters in a launch.
    pub parameter_bytes: usize,
    /// The most threads in a launch, however they are divided into blocks.
    pub grid_threads: u64,
    /// Whether FP6 is packed for matrix units that read the activations themselves; see `fp6.h`.
    pub fp6_in_column_order: bool,
}

impl Arch {
    /// The name of the target that chooses as this does.
    pub fn target_name(&self) -> String {
        format!("{}/{}", self.name, self.multiprocessors)
    }

    /// The architecture in a target's name, and the multiprocessors if it has them.
    pub fn split_target_name(name: &str) -> Result<(&str, Option<usize>)> {
        let Some((architecture, count)) = name.split_once('/') else { return Ok((name, None)) };
        match count.parse() {
            Ok(count @ 1..=MOST_MULTIPROCESSORS) => Ok((architecture, Some(count))),
            _ => Err(Error::invalid(
                "target",
                format!(
                    "`name` is {name:?}, but `/` must come before 1 to {MOST_MULTIPROCESSORS} multiprocessors"
                ),
            )),
        }
    }

    /// The clusters of `cluster` blocks that run at once, with `resident_blocks` on a multiprocessor.
    pub(crate) fn resident_clusters(&self, cluster: usize, resident_blocks: usize) -> usize {
        // A cluster must lie within one group of multiprocessors, so those of more than two cannot fill the chip.
        let usable = if cluster > 2 { self.multiprocessors * 7 / 8 } else { self.multiprocessors };
        (resident_blocks * usable / cluster).max(1)
    }
}
