//! Memory on the card, and host memory that the card can reach.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::collections::HashMap;
use std::sync::Arc;

use kernary_core::{Error, Result};

use crate::card::Card;
use crate::synapse::{OUT_OF_DEVICE_MEMORY, call, clean_up};

/// A cache line of Gaudi 3, and two of Gaudi 2.
pub(crate) const ALIGNMENT: usize = 256;

/// The size of the block for `bytes`, at most a sixteenth more. With few sizes, changing shapes reuse the [`Pool`]'s
/// blocks instead of adding to them.
pub(crate) fn size_class(bytes: usize) -> usize {
    bytes.next_multiple_of((bytes.next_power_of_two() / 32).clamp(ALIGNMENT, 2 << 20))
}

/// Device memory. Whoever drops it first waits for any work that uses it.
pub(crate) struct Block {
    card: Arc<Card>,
    pub address: u64,
    pub bytes: usize,
}

impl Block {
    pub fn new(card: &Arc<Card>, bytes: usize) -> Result<Self> {
        let mut address = 0;
        // SAFETY: the card is held, and Synapse writes one address.
        let status = unsafe { (card.synapse.api.synDeviceMalloc)(card.id, bytes as u64, 0, 0, &mut address) };
        if OUT_OF_DEVICE_MEMORY.contains(&status) {
            return Err(Error::out_of_memory(&card.name, bytes));
        }
        card.synapse.check("synDeviceMalloc", status)?;
        Ok(Self { card: Arc::clone(card), address, bytes })
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        // SAFETY: this owns the memory.
        clean_up(unsafe { call!(self.card.synapse, synDeviceFree(self.card.id, self.address, 0)) });
    }
}

/// Blocks that no tensor holds. Synapse frees at once, which takes a wait, but one queue can reuse them without.
#[derive(Default)]
pub(crate) struct Pool {
    by_size: HashMap<usize, Vec<Block>>,
    pub bytes: usize,
}

impl Pool {
    pub fn put(&mut self, block: Block) {
        self.bytes += block.bytes;
        self.by_size.entry(block.bytes).or_default().push(block);
    }

    pub fn take(&mut self, bytes: usize) -> Option<Block> {
        self.by_size.get_mut(&bytes)?.pop().inspect(|block| self.bytes -= block.bytes)
    }
}

/// Mapped host memory, which is all that Synapse copies to or from. Whoever drops it first waits for those copies.
pub(crate) struct Mapped {
    card: Arc<Card>,
    start: *mut u8,
    bytes: usize,
}

// SAFETY: it owns plain bytes.
unsafe impl Send for Mapped {}

impl Mapped {
    pub fn new(card: &Arc<Card>, bytes: usize) -> Result<Self> {
        let mut start = std::ptr::null_mut();
        // SAFETY: the card is held, and Synapse writes the address of this many bytes.
        unsafe {
            call!(card.synapse, synHostMalloc(card.id, bytes as u64, 0, &mut start))?;
            start.cast::<u8>().write_bytes(0, bytes);
        }
        Ok(Self { card: Arc::clone(card), start: start.cast(), bytes })
    }

    /// The address of the byte at `offset`, as a copy takes it.
    pub fn address(&self, offset: usize) -> u64 {
        (self.start.expose_provenance() + offset) as u64
    }

    /// # Safety
    /// No queued copy may be using these bytes.
    pub unsafe fn part(&mut self, offset: usize, len: usize) -> &mut [u8] {
        assert!(offset + len <= self.bytes);
        // SAFETY: the bytes are initialized and ours, and the caller vouches that the card leaves them alone.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(offset), len) }
    }
}

impl Drop for Mapped {
    fn drop(&mut self) {
        // SAFETY: this owns the memory.
        clean_up(unsafe { call!(self.card.synapse, synHostFree(self.card.id, self.start.cast(), 0)) });
    }
}
