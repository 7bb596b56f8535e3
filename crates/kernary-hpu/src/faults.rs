//! Faults, on their way from a graph to the host.
//!
//! A graph writes the first fault to a record on the card. The record is fetched and cleared only when someone
//! asks, so a launch pays for no copy.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use kernary_core::{Fault, FaultKind, Result};

use crate::memory::{Block, Mapped};
use crate::stream::Stream;
use crate::synapse::{BUSY, Direction, Owner, call, create};

/// The kind, or 0 for none; the row; the two words of the value found; the limit.
pub(crate) const RECORD_WORDS: usize = 5;
const RECORD_BYTES: usize = RECORD_WORDS * size_of::<i32>();

/// Whoever drops it first waits for the stream.
pub(crate) struct FaultRecord {
    fetched: Owner,
    record: Block,
    copy: Mapped,
    /// Whether a graph may have written the record since it was last fetched.
    is_stale: bool,
    is_on_its_way: bool,
}

impl FaultRecord {
    pub fn new(stream: &Stream) -> Result<Self> {
        let card = &stream.card;
        let (record, copy) = (Block::new(card, RECORD_BYTES)?, Mapped::new(card, RECORD_BYTES)?);
        // SAFETY: `record` holds the card for longer than the event, and outlives the fill.
        unsafe {
            let fetched = create!(card.synapse, synEventCreate(card.id, 0), synEventDestroy)?;
            stream.clear(record.address, RECORD_BYTES)?;
            Ok(Self { fetched, record, copy, is_stale: false, is_on_its_way: false })
        }
    }

    /// The record's address, for a launch.
    pub fn lend(&mut self) -> u64 {
        self.is_stale = true;
        self.record.address
    }

    /// Waits for the stream, and returns the first fault of its work.
    pub fn wait(&mut self, stream: &Stream) -> Result<Option<Fault>> {
        let mut first = None;
        loop {
            self.fetch(stream)?;
            stream.wait()?;
            first = first.or(self.arrived());
            if !self.is_stale {
                return Ok(first);
            }
        }
    }

    /// The fault that an earlier poll sent for, if it has arrived.
    pub fn poll(&mut self, stream: &Stream) -> Result<Option<Fault>> {
        self.fetch(stream)?;
        if !self.is_on_its_way {
            return Ok(None);
        }
        let synapse = stream.card.synapse;
        // SAFETY: the event is alive and recorded.
        match unsafe { (synapse.api.synEventQuery)(self.fetched.get()) } {
            BUSY => Ok(None),
            status => synapse.check("synEventQuery", status).map(|()| self.arrived()),
        }
    }

    fn fetch(&mut self, stream: &Stream) -> Result<()> {
        if self.is_stale && !self.is_on_its_way {
            // SAFETY: both sides hold a record, and outlive the stream's work.
            unsafe {
                stream.copy(self.record.address, self.copy.address(0), RECORD_BYTES, Direction::ToHost)?;
                call!(stream.card.synapse, synEventRecord(self.fetched.get(), stream.handle()))?;
                stream.clear(self.record.address, RECORD_BYTES)?;
            }
            (self.is_stale, self.is_on_its_way) = (false, true);
        }
        Ok(())
    }

    /// Reads the copy, once the stream is known to be past it.
    fn arrived(&mut self) -> Option<Fault> {
        if !std::mem::take(&mut self.is_on_its_way) {
            return None;
        }
        // SAFETY: the last copy queued is done.
        let (words, _) = unsafe { self.copy.part(0, RECORD_BYTES) }.as_chunks();
        let [kind, row, low, high, limit] = std::array::from_fn(|at| u32::from_le_bytes(words[at]));
        let found = (u64::from(high) << 32 | u64::from(low)) as i64;
        Some(Fault::new(FaultKind::from_code(kind)?, row.into(), found, limit.into()))
    }
}
