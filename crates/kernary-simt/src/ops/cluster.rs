//! The host side of `cluster.h`: how many blocks share a row, and whether they hold it.

use kernary_core::Refusal;

use super::Matrix;
use crate::{Arch, Launch, Source};

/// Left for the kernels' own small shared arrays.
const RESERVED_SHARED_BYTES: usize = 2048;
/// Positions in a row are 32-bit numbers in the kernels, with room to step past the end.
const MAX_WIDTH: usize = 1 << 30;

/// The blocks that work on one row.
pub(super) struct Cluster {
    pub blocks: usize,
    pub threads: usize,
    /// What each block holds, or `None` if the row is read from memory in every pass.
    shared_bytes: Option<usize>,
}

impl Cluster {
    /// Keeps a row in shared memory. `share` gives the bytes of one block when so many divide the row. A row
    /// that one block cannot hold is cut into shares of `split_bytes` if the cluster is large enough.
    ///
    /// The figures are µs for `cross_entropy.loss+grad` on an H200.
    pub fn on_chip(arch: &Arch, split_bytes: usize, share: impl Fn(usize) -> usize) -> Result<Self, Refusal> {
        // With fewer than two blocks on a multiprocessor, its memory traffic would stop while one computes.
        let most = arch.shared_bytes / 2 - RESERVED_SHARED_BYTES;
        // Powers of two pack best: 8192x128256 takes 1170 in 4 blocks and 1289 in 3.
        let sizes = (0..=arch.cluster_blocks.ilog2()).map(|power| 1 << power);
        let fitting = |limit: usize| sizes.clone().find(|&blocks| share(blocks) <= limit);
        // A block alone waits for no other: 8192x50257 takes 407 in one and 508 in two.
        let blocks = match fitting(most) {
            Some(1) => 1,
            Some(_) => fitting(split_bytes.min(most)).unwrap_or(arch.cluster_blocks),
            None => {
                let (limit, found) = (most * arch.cluster_blocks / 1024, share(1).div_ceil(1024));
                return Err(Refusal::new(format!("holds up to {limit} KiB for one reduction, got {found}")));
            }
        };
        // 8192x50257 takes 407 with 512 threads and 433 with 256.
        let threads = share(blocks).div_ceil(128).next_power_of_two().clamp(arch.wave, 512);
        Ok(Self { blocks, threads, shared_bytes: Some(share(blocks)) })
    }

    /// Keeps a row of `matrix` as `row_share.h` does. A block's share is whole lines of 8 vectors.
    pub fn holding_row(arch: &Arch, matrix: Matrix) -> Result<Self, Refusal> {
        let vectors = matrix.rows.width / matrix.widest_vector();
        Self::on_chip(arch, usize::MAX, |blocks| vectors.div_ceil(8 * blocks).saturating_mul(128))
    }

    /// Reads a row of `width` elements from memory in every pass.
    pub fn streamed(arch: &Arch, width: usize) -> Result<Self, Refusal> {
        if width > MAX_WIDTH {
            return Err(Refusal::new(format!("reduces up to {MAX_WIDTH} elements, got {width}")));
        }
        let blocks = if width > 1 << 18 { arch.cluster_blocks } else { 1 };
        Ok(Self { blocks, threads: if width <= 4096 { arch.wave } else { 512 }, shared_bytes: None })
    }

    /// A block of `threads` that holds so many bytes, and shares nothing.
    pub fn alone(threads: usize, shared_bytes: usize) -> Self {
        Self { blocks: 1, threads, shared_bytes: Some(shared_bytes) }
    }

    /// A kernel that `is_light` on registers leaves room for half as many threads again.
    pub fn define(&self, source: Source, is_light: bool) -> Source {
        let resident_threads = if is_light && self.shared_bytes.is_some() { 1536 } else { 1024 };
        (source.number("THREADS", self.threads).number("BLOCKS", (resident_threads / self.threads).min(16)))
            .number("CLUSTER", self.blocks)
            .flag("ON_CHIP", self.shared_bytes.is_some())
    }

    pub fn launch(&self, entry: &'static str, rows: usize) -> Launch {
        let launch = Launch::new(entry, rows.saturating_mul(self.blocks), self.threads);
        Launch { shared_bytes: self.shared_bytes.unwrap_or(0), cluster: self.blocks, ..launch }
    }
}
