//! A device's one stream, with the memory whose use it orders.
#![allow(unsafe_code, reason = "memory is shared with the card")]

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use kernary_core::{Error, Fault, Result};

use crate::card::Card;
use crate::faults::FaultRecord;
use crate::memory::{ALIGNMENT, Block, Mapped, Pool, size_class};
use crate::stream::Stream;
use crate::synapse::{Direction, clean_up};

/// Uploads wait for the card once for so many bytes.
const STAGING_BYTES: usize = 8 << 20;
/// The pool may keep one in so many of the card's bytes.
const POOL_SHARE: usize = 8;

pub(crate) struct Queue {
    state: Mutex<State>,
    /// Apart from the state, so that taking it never waits for a thread that waits for the card.
    fault: Mutex<Option<Fault>>,
    pub stream: Stream,
    memory_bytes: usize,
}

struct State {
    faults: FaultRecord,
    pool: Pool,
    /// It serves every launch in turn, and grows when a kernel is built.
    workspace: Option<Block>,
    staging: Mapped,
    /// The bytes of `staging` that queued copies may be using.
    staged: usize,
}

/// The sole use of the workspace, while the launches of one op are queued.
pub(crate) struct Turn<'a>(MutexGuard<'a, State>);

impl Turn<'_> {
    pub fn workspace(&self) -> u64 {
        self.0.workspace.as_ref().map_or(0, |block| block.address)
    }

    pub fn fault_record(&mut self) -> u64 {
        self.0.faults.lend()
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Queue {
    pub fn new(card: Card, memory_bytes: usize) -> Result<Self> {
        let stream = Stream::new(Arc::new(card))?;
        let (staging, faults) = (Mapped::new(&stream.card, STAGING_BYTES)?, FaultRecord::new(&stream)?);
        let state = State { faults, pool: Pool::default(), workspace: None, staging, staged: 0 };
        Ok(Self { state: Mutex::new(state), fault: Mutex::default(), stream, memory_bytes })
    }

    pub fn turn(&self) -> Turn<'_> {
        Turn(lock(&self.state))
    }

    /// At least `bytes` with any contents, which are not 0 in number.
    pub fn allocate(&self, bytes: usize) -> Result<Block> {
        self.block(&mut lock(&self.state), bytes)
    }

    /// Takes back a block that queued work may still use.
    pub fn release(&self, block: Block) {
        self.keep(&mut lock(&self.state), block);
    }

    /// Makes the workspace at least this large. If that fails, it stays as it was.
    pub fn reserve_workspace(&self, bytes: usize) -> Result<()> {
        let state = &mut *lock(&self.state);
        if bytes > state.workspace.as_ref().map_or(0, |block| block.bytes) {
            let larger = self.block(state, bytes)?;
            state.workspace.replace(larger).into_iter().for_each(|smaller| self.keep(state, smaller));
        }
        Ok(())
    }

    fn block(&self, state: &mut State, bytes: usize) -> Result<Block> {
        let card = &self.stream.card;
        if bytes > self.memory_bytes {
            return Err(Error::out_of_memory(&card.name, bytes));
        }
        let bytes = size_class(bytes);
        match state.pool.take(bytes).map_or_else(|| Block::new(card, bytes), Ok) {
            Err(Error::OutOfMemory { .. }) if state.pool.bytes > 0 => {
                self.empty_pool(state).and_then(|()| Block::new(card, bytes))
            }
            other => other,
        }
    }

    fn keep(&self, state: &mut State, block: Block) {
        state.pool.put(block);
        if state.pool.bytes > self.memory_bytes / POOL_SHARE {
            clean_up(self.empty_pool(state));
        }
    }

    fn empty_pool(&self, state: &mut State) -> Result<()> {
        self.stream.wait().map(|()| state.pool = Pool::default())
    }

    /// # Safety
    /// `address` must be live memory of the card for `data.len()` bytes.
    pub unsafe fn write(&self, address: u64, data: &[u8]) -> Result<()> {
        let state = &mut *lock(&self.state);
        for (to, piece) in (address..).step_by(STAGING_BYTES).zip(data.chunks(STAGING_BYTES)) {
            let offset = self.stage(state, piece.len())?;
            // SAFETY: no copy uses these staged bytes, and no other will until the next wait.
            unsafe {
                state.staging.part(offset, piece.len()).copy_from_slice(piece);
                self.stream.copy(state.staging.address(offset), to, piece.len(), Direction::ToDevice)?;
            }
        }
        Ok(())
    }

    /// # Safety
    /// As for [`write`](Self::write).
    pub unsafe fn read(&self, address: u64, data: &mut [u8]) -> Result<()> {
        let state = &mut *lock(&self.state);
        if data.is_empty() {
            return self.settle(state);
        }
        for (from, piece) in (address..).step_by(STAGING_BYTES).zip(data.chunks_mut(STAGING_BYTES)) {
            let offset = self.stage(state, piece.len())?;
            // SAFETY: these staged bytes are this copy's alone, and are read after it is done.
            unsafe {
                self.stream.copy(from, state.staging.address(offset), piece.len(), Direction::ToHost)?;
                self.settle(state)?;
                piece.copy_from_slice(state.staging.part(offset, piece.len()));
            }
        }
        Ok(())
    }

    /// The offset of `len` staging bytes that no queued copy uses.
    fn stage(&self, state: &mut State, len: usize) -> Result<usize> {
        if state.staged + len > STAGING_BYTES {
            self.settle(state)?;
        }
        let offset = state.staged;
        state.staged += len.next_multiple_of(ALIGNMENT);
        Ok(offset)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.settle(&mut lock(&self.state))
    }

    fn settle(&self, state: &mut State) -> Result<()> {
        self.note(state.faults.wait(&self.stream)?);
        state.staged = 0;
        Ok(())
    }

    fn note(&self, fault: Option<Fault>) {
        let mut first = lock(&self.fault);
        *first = first.or(fault);
    }

    pub fn take_fault(&self) -> Option<Fault> {
        if let Ok(mut state) = self.state.try_lock() {
            clean_up(state.faults.poll(&self.stream).map(|fault| self.note(fault)));
        }
        lock(&self.fault).take()
    }
}

impl Drop for Queue {
    fn drop(&mut self) {
        clean_up(self.stream.wait());
    }
}
