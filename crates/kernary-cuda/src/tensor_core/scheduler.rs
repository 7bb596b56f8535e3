//! The grid that `TileScheduler` in `scheduler.h` needs.

use kernary_core::Refusal;
use kernary_simt::{Arch, Launch};

/// The kernel counts tiles in 32 bits, with room to step past the end.
const MOST_TILES: usize = 1 << 30;

/// How output tiles are dealt out to blocks.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Schedule {
    /// For groups whose sizes only the device knows, the most that there can be.
    pub tiles: usize,
    /// The blocks in the cluster that shares a tile's K.
    pub split_k: usize,
    /// The blocks that fit a multiprocessor.
    pub residents: usize,
}

impl Schedule {
    /// The pieces of work: a block takes one if K is split, and otherwise one after another.
    pub fn shares(&self) -> usize {
        self.tiles * self.split_k
    }

    pub fn launch(&self, arch: &Arch, entry: &'static str, threads: usize) -> Result<Launch, Refusal> {
        if self.tiles > MOST_TILES {
            return Err(Refusal::new(format!("takes up to {MOST_TILES} output tiles, got {}", self.tiles)));
        }
        let blocks = match self.split_k {
            1 => self.tiles.min(arch.multiprocessors * self.residents),
            _ => self.shares(),
        };
        Ok(Launch { cluster: self.split_k, ..Launch::new(entry, blocks, threads) })
    }
}
