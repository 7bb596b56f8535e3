//! A stream: copies, fills and launches that take effect in order.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::sync::Arc;

use kernary_core::Result;

use crate::card::Card;
use crate::synapse::{Direction, Handle, Owner, call, create};

pub(crate) struct Stream {
    handle: Owner,
    pub card: Arc<Card>,
}

impl Stream {
    pub fn new(card: Arc<Card>) -> Result<Self> {
        // SAFETY: the card is held for longer than the stream.
        let handle = unsafe { create!(card.synapse, synStreamCreateGeneric(card.id, 0), synStreamDestroy)? };
        Ok(Self { handle, card })
    }

    pub fn handle(&self) -> Handle {
        self.handle.get()
    }

    pub fn wait(&self) -> Result<()> {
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
