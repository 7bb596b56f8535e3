//! A stream: copies, fills and launches that take effect in order.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::sync::Arc;

use kernary_core::Result;
use kernary_core::backend::{Alarm, Mark};

use crate::card::Card;
use crate::synapse::{BUSY, Direction, Handle, Owner, call, create};

pub(crate) struct Stream {
    handle: Owner,
    pub card: Arc<Card>,
    pub alarm: Alarm,
}

/// An event that has been recorded.
pub(crate) struct Event {
    handle: Owner,
    card: Arc<Card>,
}

impl Mark for Event {
    fn is_reached(&self) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { (self.card.synapse.api.synEventQuery)(self.handle.get()) } {
            BUSY => Ok(false),
            status => self.card.synapse.check("synEventQuery", status).map(|()| true),
        }
    }
}

impl Stream {
    pub fn new(card: Arc<Card>) -> Result<Self> {
        // SAFETY: the card is held for longer than the stream.
        let handle = unsafe { create!(card.synapse, synStreamCreateGeneric(card.id, 0), synStreamDestroy)? };
        Ok(Self { handle, card, alarm: Alarm::default() })
    }

    pub fn handle(&self) -> Handle {
        self.handle.get()
    }

    pub fn mark(&self) -> Result<Event> {
        let card = Arc::clone(&self.card);
        // SAFETY: the stream is alive, and the card is held for longer than the event.
        unsafe {
            let handle = create!(card.synapse, synEventCreate(card.id, 0), synEventDestroy)?;
            call!(card.synapse, synEventRecord(handle.get(), self.handle()))?;
            Ok(Event { handle, card })
        }
    }

    pub fn wait(&self) -> Result<()> {
        if self.alarm.is_armed() {
            self.alarm.check()?;
            return self.alarm.wait_for(&self.mark()?);
        }
        // SAFETY: the stream is alive.
        unsafe { call!(self.card.synapse, synStreamSynchronize(self.handle())) }
    }

    /// # Safety
    /// Both ranges must stay alive until the copy is done, and one on the host must be mapped.
    pub unsafe fn copy(&self, from: u64, to: u64, bytes: usize, direction: Direction) -> Result<()> {
        // SAFETY: the caller vouches for the ranges.
        unsafe { call!(self.card.synapse, synMemCopyAsync(self.handle(), from, bytes as u64, to, direction)) }
    }

    /// # Safety
    /// The bytes must be device memory that stays alive until this is done.
    pub unsafe fn clear(&self, address: u64, bytes: usize) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { call!(self.card.synapse, synMemsetD8Async(address, 0, bytes, self.handle())) }
    }

    /// The value travels in the command, so no host memory has to outlive the call.
    ///
    /// # Safety
    /// As for [`clear`](Self::clear), of four bytes.
    pub unsafe fn set(&self, address: u64, value: f32) -> Result<()> {
        // SAFETY: the caller vouches for the bytes.
        unsafe { call!(self.card.synapse, synMemsetD32Async(address, value.to_bits(), 1, self.handle())) }
    }
}
