//! The calls that every vendor's runtime has.

use std::ffi::c_void;
use std::fmt;

use kernary_core::Result;
use kernary_core::backend::{DeviceInfo, Library};

/// One of a vendor's opaque objects: a stream, an event, a graph or a module.
pub type Object = *mut c_void;

/// A vendor's handle, which its library lets any thread use.
#[derive(Clone, Copy)]
pub struct Handle<T>(pub T);

// SAFETY: this only carries an address, and whoever passes that to a library argues for it there.
unsafe impl<T> Send for Handle<*mut T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<*mut T> {}

/// A release of a vendor's software: major and minor.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Version(pub i32, pub i32);

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}", self.0, self.1)
    }
}

/// A vendor's runtime, bound to one device.
///
/// # Safety
/// Each method must do what it says, on any thread, and a stream must run its work in order.
///
/// The callers of the unsafe methods must have entered the device, and must pass only live objects of the
/// right kind and live memory of the given size.
#[allow(clippy::missing_safety_doc, reason = "the trait states it once for all")]
pub unsafe trait Runtime: Send + Sync + 'static {
    /// While this lives, the device is current on this thread. The caller's own is restored afterwards.
    type Entered;

    /// Whether [`write`](Self::write) always waits for its stream.
    const WRITE_WAITS: bool;

    /// Makes the device current.
    fn enter(&self) -> Result<Self::Entered>;

    /// The library of collectives that goes with this runtime, or what to install.
    fn collective_library(&self) -> Result<Library>;

    /// A stream that does not wait for the default one.
    unsafe fn create_stream(&self) -> Result<Object>;
    /// Waits for a stream.
    unsafe fn wait(&self, stream: Object) -> Result<()>;
    /// Destroys a stream.
    unsafe fn destroy_stream(&self, stream: Object) -> Result<()>;

    /// The device's total memory.
    fn memory_bytes(&self) -> Result<usize>;
    /// The vendor's allocator in a stream's order, if there is one that can be trusted.
    fn pool(&self) -> Option<&dyn Pool>;
    /// Device memory, or `None` if there is too little.
    unsafe fn alloc(&self, bytes: usize) -> Result<Option<u64>>;
    /// Frees what `alloc` gave. It may wait for the whole device.
    unsafe fn free(&self, address: u64) -> Result<()>;
    /// Queues a fill with zeros.
    unsafe fn zero(&self, address: u64, bytes: usize, stream: Object) -> Result<()>;
    /// Queues a copy from the host. `src` is not empty, and is free again on return.
    unsafe fn write(&self, address: u64, src: &[u8], stream: Object) -> Result<()>;
    /// Waits for a stream and copies to the host. `dst` may be empty.
    unsafe fn read(&self, address: u64, dst: &mut [u8], stream: Object) -> Result<()>;

    /// Host memory that kernels can reach.
    unsafe fn alloc_mapped(&self, bytes: usize) -> Result<*mut c_void>;
    /// Where kernels find it.
    unsafe fn mapped_address(&self, memory: *mut c_void) -> Result<u64>;
    /// Frees it. It may be null.
    unsafe fn free_mapped(&self, memory: *mut c_void) -> Result<()>;

    /// Whether the methods for graphs may be used.
    fn has_graphs(&self) -> bool;
    /// Whether a graph does on `stream` what its launches would. The device need not be entered.
    unsafe fn replays_on(&self, stream: Object) -> Result<bool> {
        let _ = stream;
        Ok(false)
    }
    /// Starts to record a stream's work, during which other threads may do anything but wait for the whole device.
    unsafe fn begin_capture(&self, stream: Object) -> Result<()>;
    /// Ends the recording, and sets `graph` if there is one.
    unsafe fn end_capture(&self, stream: Object, graph: &mut Object) -> Result<()>;
    /// An executable that does not depend on its graph.
    unsafe fn instantiate(&self, graph: Object) -> Result<Object>;
    /// Destroys a graph, which may be null.
    unsafe fn destroy_graph(&self, graph: Object) -> Result<()>;
    /// Queues an executable.
    unsafe fn replay(&self, executable: Object, stream: Object) -> Result<()>;
    /// Destroys an executable, but lets a replay in flight finish.
    unsafe fn destroy_executable(&self, executable: Object) -> Result<()>;

    /// An event that keeps time.
    unsafe fn create_event(&self) -> Result<Object>;
    /// Queues an event.
    unsafe fn record(&self, event: Object, stream: Object) -> Result<()>;
    /// Whether the stream has got as far as a recorded event.
    unsafe fn is_reached(&self, event: Object) -> Result<bool>;
    /// Waits for `end`, and gives the time since `start`.
    unsafe fn milliseconds_between(&self, start: Object, end: Object) -> Result<f32>;
    /// Destroys an event.
    unsafe fn destroy_event(&self, event: Object) -> Result<()>;

    /// Loads what the vendor's compiler made, for good and for every instance of the device. `None` if there is too
    /// little memory.
    unsafe fn load_module(&self, code: Vec<u8>) -> Result<Option<Object>>;
}

/// A vendor's allocator that takes and frees memory in the order of a stream, and so never waits.
///
/// # Safety
/// As for [`Runtime`].
#[allow(clippy::missing_safety_doc, reason = "the trait states it once for all")]
pub unsafe trait Pool {
    /// Device memory, or `None` if there is too little.
    unsafe fn alloc_on(&self, stream: Object, bytes: usize) -> Result<Option<u64>>;
    /// Frees it.
    unsafe fn free_on(&self, stream: Object, address: u64) -> Result<()>;
    /// Lets `peer` reach all of it, now and later, if the hardware can.
    unsafe fn share_with(&self, peer: &DeviceInfo) -> Result<()>;
}
