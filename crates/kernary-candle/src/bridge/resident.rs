//! kernary's own objects, used on candle's stream.

use candle_core::{Error, Result};
use kernary::{Plan, View, ViewMut};

use super::{Arg, Backend};

/// An object whose memory kernary owns, such as an optimizer or a packed weight.
///
/// kernary fills, reads and frees that memory on its own queue, which knows nothing of candle's streams. So the
/// device is waited for around each of those rare uses, and the frequent ones go on candle's stream with no wait.
#[derive(Debug)]
pub(crate) struct Resident<T> {
    value: T,
    backend: Backend,
}

impl Backend {
    /// Runs `work`, which may use kernary's own queue, after all earlier work and before any later.
    fn on_own_queue<R>(
        &self,
        reads: &[Arg<'_>],
        work: impl FnOnce(Vec<View<'_>>) -> kernary::Result<R>,
    ) -> Result<R> {
        self.lend(reads, &[], |views, _| {
            self.wait()?;
            let result = work(views);
            let waited = self.wait();
            result.map_err(Error::wrap).and_then(|result| waited.map(|()| result))
        })
    }
}

impl<T> Resident<T> {
    pub fn new(
        backend: Backend,
        reads: &[Arg<'_>],
        make: impl FnOnce(&kernary::Device, Vec<View<'_>>) -> kernary::Result<T>,
    ) -> Result<Self> {
        let value = backend.on_own_queue(reads, |views| make(&backend.device, views))?;
        Ok(Self { value, backend })
    }

    /// Names another op in later errors.
    pub fn for_op(mut self, op: &'static str) -> Self {
        self.backend.op = op;
        self
    }

    pub fn backend(&self) -> &Backend {
        &self.backend
    }

    /// For what the object keeps on the host.
    pub fn host(&self) -> &T {
        &self.value
    }

    /// See [`host`](Self::host).
    pub fn host_mut(&mut self) -> &mut T {
        &mut self.value
    }

    /// Reads the object's memory through kernary's own queue.
    pub fn inspect<R>(&self, work: impl FnOnce(&T) -> kernary::Result<R>) -> Result<R> {
        self.backend.on_own_queue(&[], |_| work(&self.value))
    }

    /// Writes the object's memory through kernary's own queue.
    pub fn update(
        &mut self,
        reads: &[Arg<'_>],
        work: impl FnOnce(&mut T, Vec<View<'_>>) -> kernary::Result<()>,
    ) -> Result<()> {
        self.backend.on_own_queue(reads, |views| work(&mut self.value, views))
    }

    /// Queues plans on candle's stream, which `plan` must make of the object and the views alone.
    pub fn run(
        &self,
        reads: &[Arg<'_>],
        writes: &[Arg<'_>],
        plan: impl Fn(&T, Vec<View<'_>>, Vec<ViewMut<'_>>) -> kernary::Result<Vec<Plan>>,
    ) -> Result<()> {
        // SAFETY: the object's memory is ready, and every other use of it waits for these plans first.
        unsafe { self.backend.run(reads, writes, |reads, writes| plan(&self.value, reads, writes)) }
    }

    /// As [`run`](Self::run), for plans that write to the object.
    pub fn run_mut(
        &mut self,
        reads: &[Arg<'_>],
        writes: &[Arg<'_>],
        plan: impl Fn(&mut T, Vec<View<'_>>, Vec<ViewMut<'_>>) -> kernary::Result<Vec<Plan>>,
    ) -> Result<()> {
        // SAFETY: as in `run`.
        unsafe { self.backend.run(reads, writes, |reads, writes| plan(&mut self.value, reads, writes)) }
    }
}

impl<T> Drop for Resident<T> {
    fn drop(&mut self) {
        // If this fails the context is lost, and no kernel is left to use the memory.
        let _ = self.backend.drain();
    }
}
