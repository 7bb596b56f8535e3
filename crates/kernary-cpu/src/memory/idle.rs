//! Freed blocks, kept for the next tensor of about their size.
//!
//! The system's allocator hands large blocks straight back, so each new output would be faulted in again. On two EPYC
//! cores, writing 32 MiB takes 2.3 ms if they are mapped, at least 3.8 in fresh huge pages, and 23 in small ones.

use std::collections::VecDeque;

use super::block::{Block, LIMIT};

/// The system's allocator reuses smaller blocks itself.
const SMALLEST: usize = 4 << 20;
const MOST_BYTES: usize = 256 << 20;

/// The oldest is first.
pub(super) struct Idle(VecDeque<Block>);

impl Idle {
    pub(super) const fn new() -> Self {
        Self(VecDeque::new())
    }

    fn capacity() -> usize {
        MOST_BYTES.min(*LIMIT / 32)
    }

    /// Whether blocks of this size are kept.
    pub(super) fn suits(bytes: usize) -> bool {
        bytes >= SMALLEST && bytes <= Self::capacity()
    }

    pub(super) fn bytes(&self) -> usize {
        self.0.iter().map(Block::len).sum()
    }

    /// The newest block that holds `bytes` and wastes little.
    pub(super) fn take(&mut self, bytes: usize) -> Option<Block> {
        let fits = |block: &Block| block.len().checked_sub(bytes).is_some_and(|spare| spare <= bytes / 8);
        self.0.remove(self.0.iter().rposition(fits)?)
    }

    pub(super) fn keep(&mut self, block: Block) {
        self.0.push_back(block);
        while self.bytes() > Self::capacity() {
            self.0.pop_front();
        }
    }

    pub(super) fn clear(&mut self) {
        self.0.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn changing_sizes_stay_within_the_capacity_and_waste_little() {
        let (mut idle, mut reused) = (Idle::new(), 0);
        for call in 0..10_000 {
            let bytes = (33 << 20) + call * 7919 % 1000 * (30 << 10);
            let found = idle.take(bytes).inspect(|_| reused += 1);
            let block = found.or_else(|| Block::zeroed(bytes)).unwrap();
            assert!((bytes..=bytes + bytes / 8).contains(&block.len()));
            idle.keep(block);
            assert!(idle.bytes() <= MOST_BYTES);
        }
        assert!(reused > 0);
    }
}
