//! Memory that no tensor holds, on a device with no [`Pool`](super::Pool).
//!
//! Giving a block back to the vendor takes a wait for the device. Its next tensor needs none, since that tensor's work
//! follows the last one's on the same queue.

use std::collections::BTreeSet;

/// Device memory from [`Runtime::alloc`](super::Runtime::alloc). Blocks are ordered by size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Block {
    pub bytes: usize,
    pub address: u64,
}

#[derive(Default)]
pub(super) struct IdleBlocks {
    blocks: BTreeSet<Block>,
    bytes: usize,
}

impl IdleBlocks {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn insert(&mut self, block: Block) {
        self.bytes += block.bytes;
        self.blocks.insert(block);
    }

    /// The smallest that holds `bytes`, unless more than an eighth as much would go to waste.
    pub fn take(&mut self, bytes: usize) -> Option<Block> {
        let smallest = self.blocks.range(Block { bytes, address: 0 }..).next();
        let block = *smallest.filter(|block| block.bytes - bytes <= bytes / 8)?;
        self.bytes -= block.bytes;
        self.blocks.take(&block)
    }

    pub fn take_all(&mut self) -> BTreeSet<Block> {
        std::mem::take(self).blocks
    }
}
