//! What a backend implements, and what it is given.
//!
//! Core validates every call, so a backend reports only what a caller cannot foresee. The interface names
//! no op: a backend lists a [`KernelDef`] for each that it has, and answers any other with `Unsupported`.
//!
//! This is a backend's list with one kernel. `docs/backends.md` in the repository adds the [`Accelerator`] around it.
//!
//! ```
//! use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, Problem};
//! use kernary_core::ops::Fill;
//! use kernary_core::ops::fill::{DST, OP};
//! use kernary_core::{DType, Layout, Refusal, Result, Target};
//!
//! struct Zero {
//!     bytes: usize,
//! }
//!
//! impl Kernel for Zero {
//!     unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
//!         // SAFETY: this backend's handles are host addresses, and `choose` saw this many contiguous bytes.
//!         unsafe { (frame.mem(DST).address() as *mut u8).write_bytes(0, self.bytes) };
//!         Ok(())
//!     }
//! }
//!
//! fn choose(problem: &Problem) -> Result<Choice, Refusal> {
//!     problem.require_contiguous(&[DST])?;
//!     let bytes = problem.layout(DST).span_bytes();
//!     Ok(Choice::new(move || Ok(Zero { bytes })))
//! }
//!
//! // The kernel does not list `value`, so it is given only calls that leave that at its default.
//! let target = Target::new("mine", vec![KernelDef::new("fill/zero", &OP, &[DST], choose)]);
//! let row = Layout::new(DType::F32, &[8])?;
//! assert_eq!(target.query(Fill::new(row, 0.0))?.kernel(), Some("fill/zero"));
//! assert_eq!(target.query(Fill::new(row, 1.0))?.refusals()[0].reason(), "does not implement `value`");
//! # Ok::<(), kernary_core::Error>(())
//! ```

mod alarm;
mod axes;
#[doc(hidden)]
pub mod bundled;
mod disk_cache;
mod frame;
mod info;
mod installations;
mod kernel;
mod library;

use std::time::{Duration, Instant};

pub use alarm::{Alarm, Mark};
pub use axes::Axis;
pub use disk_cache::DiskCache;
#[doc(hidden)]
pub use disk_cache::digest;
pub(crate) use frame::Value;
pub use frame::{Frame, MAX_ALIGNMENT, Mem, Stream};
pub use info::{DeviceInfo, DeviceKind};
pub use installations::Installations;
pub use kernel::{Choice, Kernel, KernelDef};
pub use library::Library;

pub use crate::assessment::{Profile, Rates};
#[doc(hidden)]
pub use crate::cost::Cost;
pub use crate::policy::defaults::{PolicyDefaults, cannot_apply, compiler_options};
pub use crate::problem::{Operand, Problem};
pub use crate::rule::{Dims, Rule, Shape};
pub use crate::slot::{Access, Domain, OpDef, Slot, SlotKind};
use crate::{Error, Fault, Result, Target};

/// A device: memory, one in-order queue and a list of kernels.
///
/// Every method may be called from any thread.
///
/// # Safety
/// Safe code relies on the implementation for memory safety. Work must take effect in the order in which it
/// was queued, and a kernel must touch only its scratch and the elements that its problem's layouts
/// describe, whatever values those hold, and write only to slots that the op writes.
#[allow(unsafe_code)]
pub unsafe trait Accelerator: Send + Sync + 'static {
    /// What the device is.
    fn info(&self) -> &DeviceInfo;

    /// The kernels, under the same name as [`DeviceInfo::name`].
    fn target(&self) -> &Target;

    /// Zeroed memory whose handle is a multiple of [`MAX_ALIGNMENT`]. `bytes` may be 0.
    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>>;

    /// Queues a copy from the host. `src` is free again on return.
    ///
    /// # Safety
    /// `dst` must be live memory of this device for `src.len()` bytes, which the caller borrows exclusively.
    unsafe fn write(&self, dst: Mem, src: &[u8]) -> Result<()>;

    /// Waits for the queue and copies to the host.
    ///
    /// # Safety
    /// `src` must be live memory of this device for `dst.len()` bytes.
    unsafe fn read(&self, src: Mem, dst: &mut [u8]) -> Result<()>;

    /// Waits for the queue.
    fn synchronize(&self) -> Result<()>;

    /// The first fault since the last one taken. Never waits.
    fn take_fault(&self) -> Option<Fault>;

    /// Records what `launches` puts on the given stream, without running it. `None` if there are no graphs.
    fn capture(&self, launches: &mut dyn FnMut(Stream) -> Result<()>) -> Result<Option<Box<dyn Recording>>> {
        let _ = launches;
        Ok(None)
    }

    /// Whether a [`Recording`] may now be made, and would do on `stream` what its launches would. Handles must then be
    /// addresses.
    ///
    /// # Safety
    /// The stream must be live, and of this device.
    unsafe fn replays_on(&self, stream: Stream) -> Result<bool> {
        let _ = stream;
        Ok(false)
    }

    /// How long the device takes over what `work` queues.
    fn time(&self, work: &mut dyn FnMut() -> Result<()>) -> Result<Duration> {
        self.synchronize()?;
        let start = Instant::now();
        work()?;
        self.synchronize()?;
        Ok(start.elapsed())
    }

    /// Whether every host address is a handle, and all work has finished by the time that its launch returns.
    #[doc(hidden)]
    fn works_in_host_memory(&self) -> bool {
        false
    }

    /// Calls `work` with the device current and the vendor's handle of its queue, for a library that queues work.
    #[doc(hidden)]
    fn with_queue(&self, work: &mut dyn FnMut(u64) -> Result<()>) -> Result<()> {
        let _ = work;
        Err(queue_is_not_lent(self.info()))
    }

    /// What ends the waits for a queue that was lent.
    #[doc(hidden)]
    fn alarm(&self) -> Result<&Alarm> {
        Err(queue_is_not_lent(self.info()))
    }

    /// The present end of a queue that was lent.
    #[doc(hidden)]
    fn mark(&self) -> Result<Box<dyn Mark>> {
        Err(queue_is_not_lent(self.info()))
    }

    /// Lets the kernels of `peer`, a device of the same backend, reach this one's tensors if the hardware can.
    #[doc(hidden)]
    fn share_memory_with(&self, peer: &DeviceInfo) -> Result<()> {
        let _ = peer;
        Ok(())
    }

    /// The vendor's library of collectives between devices, or what to install.
    #[doc(hidden)]
    fn collective_library(&self) -> Result<Library> {
        let what = format!("a library of collectives for {}", self.info().name);
        Err(Error::unavailable(what, "its backend has none"))
    }
}

fn queue_is_not_lent(device: &DeviceInfo) -> Error {
    Error::unavailable(format!("the queue of {}", device.name), "its backend does not lend it")
}

/// Device memory. Dropping it frees the memory after the work already queued.
pub trait Allocation: Send + Sync {
    /// The address, or whatever else the backend finds the memory by.
    fn handle(&self) -> u64;
}

/// Launches recorded by [`Accelerator::capture`].
#[allow(unsafe_code)]
pub trait Recording: Send + Sync {
    /// Queues them again on the device's own queue.
    ///
    /// # Safety
    /// As for each [`Kernel::launch`] recorded.
    unsafe fn replay(&self) -> Result<()>;

    /// The same on a stream that [`Accelerator::replays_on`] has allowed.
    ///
    /// # Safety
    /// As for [`replay`](Self::replay).
    unsafe fn replay_on(&self, stream: Stream) -> Result<()> {
        Err(Error::invalid(
            "replay",
            format!("`stream` is {stream:?}, but this backend replays only on its queue"),
        ))
    }
}
