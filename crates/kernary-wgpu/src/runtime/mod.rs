//! An open adapter: its memory, pipelines and queue.

mod batch;
mod context;
mod faults;
mod heap;
mod pipelines;
mod probe;
mod timing;
mod transfers;

use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Mutex, MutexGuard, PoisonError};

use batch::Batch;
pub(crate) use batch::{Job, MAX_PARAMS_BYTES};
pub(crate) use context::{Context, Setup};
use faults::Faults;
use heap::Heap;
pub(crate) use heap::{USAGE, Window, Windows};
use kernary_core::backend::Mem;
use kernary_core::{Error, Fault, Result};
pub(crate) use pipelines::Pipeline;
use pipelines::Pipelines;

/// Each holds memory until it has run, and unlike a vendor's queue, wgpu's never pushes back on a faster host.
const MAX_UNAWAITED_SUBMISSIONS: u64 = 256;

/// Where both are held, `batch` is locked before `heap`.
pub(crate) struct Runtime {
    pub context: Context,
    pub pipelines: Pipelines,
    faults: Faults,
    heap: Mutex<Heap>,
    batch: Mutex<Batch>,
    /// Bytes since the last wait.
    uploaded: AtomicUsize,
    /// The last submission that was waited for.
    awaited: AtomicU64,
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Runtime {
    pub fn new(context: Context, #[cfg_attr(not(test), allow(unused))] setup: &Setup) -> Result<Self> {
        let pipelines = Pipelines::new(&context)?;
        #[cfg(test)]
        let pipelines = pipelines.planting(setup.plant);
        let mut heap = Heap::new(context.capabilities);
        let faults = Faults::new(&context, &mut heap)?;
        let batch = Batch::new(&context, &pipelines)?;
        Ok(Self {
            context,
            pipelines,
            faults,
            heap: Mutex::new(heap),
            batch: Mutex::new(batch),
            uploaded: 0.into(),
            awaited: 0.into(),
        })
    }

    /// The handle of zeroed memory.
    pub fn alloc(&self, bytes: usize) -> Result<u64> {
        self.context.require_alive()?;
        let attempt = || lock(&self.heap).alloc(&self.context, bytes);
        let (handle, is_zeroed) = match attempt() {
            // Buffers that are freed but still in use go once the queue is empty.
            Err(Error::OutOfMemory { .. }) => {
                lock(&self.heap).release_empty_blocks();
                self.synchronize().and_then(|()| attempt())?
            }
            other => other?,
        };
        if !is_zeroed {
            let (buffer, offset) = lock(&self.heap).locate(Mem::new(handle))?;
            let len = Some(bytes.next_multiple_of(4) as u64);
            (lock(&self.batch).encode(self, move |encoder| encoder.clear_buffer(&buffer, offset, len)))
                .inspect_err(|_| self.free(handle, bytes))?;
        }
        Ok(handle)
    }

    /// A handle for a buffer that another owner has made.
    pub fn adopt(&self, buffer: &wgpu::Buffer) -> Result<u64> {
        let device = &self.context.device;
        let used = self.context.catching(|| {
            let mut encoder = device.create_command_encoder(&Default::default());
            encoder.clear_buffer(buffer, 0, Some(0));
            encoder.finish()
        });
        used.map_err(|error| {
            Error::invalid("lend", format!("`buffer` must be of this device, but: {error}"))
        })?;
        Ok(lock(&self.heap).adopt(buffer.clone()))
    }

    pub fn submit(&self) -> Result<()> {
        lock(&self.batch).submit(self)
    }

    /// Whatever reuses the memory is queued after its last use.
    pub fn free(&self, handle: u64, bytes: usize) {
        lock(&self.heap).free(handle, bytes);
    }

    /// Queues the jobs that `prepare` makes, or none of them if it fails.
    pub fn enqueue(&self, prepare: impl FnOnce(&mut Windows<'_>) -> Result<Vec<Job>>) -> Result<()> {
        self.context.require_alive()?;
        let jobs = prepare(&mut Windows::new(&self.context, &mut lock(&self.heap), self.faults.mem))?;
        let mut batch = lock(&self.batch);
        jobs.into_iter().try_for_each(|job| batch.dispatch(self, job))?;
        batch.submit_if_old(self)?;
        let last = batch.submissions;
        drop(batch);
        if last < self.awaited.load(Ordering::Relaxed) + MAX_UNAWAITED_SUBMISSIONS {
            return Ok(());
        }
        self.wait_for(last)
    }

    pub fn synchronize(&self) -> Result<()> {
        self.uploaded.store(0, Ordering::Relaxed);
        let last = {
            let mut batch = lock(&self.batch);
            batch.submit_and_report(self)?;
            batch.submissions
        };
        self.wait_for(last)
    }

    fn wait_for(&self, last: u64) -> Result<()> {
        self.context.wait()?;
        self.awaited.fetch_max(last, Ordering::Relaxed);
        self.faults.await_reports(&self.context, last)
    }

    #[cfg(test)]
    pub fn submissions(&self) -> u64 {
        lock(&self.batch).submissions
    }

    pub fn take_fault(&self) -> Option<Fault> {
        // A caller that only polls must still hear of a fault some time. A failure here shows at the next wait.
        lock(&self.batch).submit_if_it_may_fault(self).ok()?;
        self.faults.take(&self.context)
    }
}
