//! A program's own wgpu device and buffers.

use std::fmt;
use std::sync::Arc;

use kernary_core::policy::Overrides;
use kernary_core::{Device, Error, Layout, Result, Tensor};

use crate::accelerator::{Memory, Wgpu};
use crate::runtime::{Context, Runtime, Setup, USAGE};

/// kernary on a wgpu device that the program has opened, with that device's features and limits.
///
/// What the program has submitted comes before kernary's later launches. Those gather in a batch, so call
/// [`submit`](Self::submit) before submitting work that needs their results.
///
/// ```no_run
/// # use kernary::wgpu::{SharedDevice, wgpu::{Adapter, Buffer, Device, Queue}};
/// # fn run(adapter: Adapter, device: Device, queue: Queue, buffer: Buffer) -> kernary::Result<()> {
/// let shared = SharedDevice::new(&adapter, device, queue)?;
/// let mut tensor = shared.lend(&buffer, kernary::Layout::new(kernary::DType::F32, &[4, 256])?)?;
/// shared.device().run(kernary::ops::Fill::new(&mut tensor, 1.0))?;
/// shared.submit()
/// # }
/// ```
pub struct SharedDevice {
    device: Device,
    runtime: Arc<Runtime>,
}

impl SharedDevice {
    /// `device` and `queue` are those that `adapter` gave. The program keeps its handlers of errors.
    pub fn new(adapter: &wgpu::Adapter, device: wgpu::Device, queue: wgpu::Queue) -> Result<Self> {
        let setup = Setup::new(None);
        let context = Context::new("wgpu:shared", adapter, device, queue, &setup)?;
        let accelerator = Wgpu::new(context, adapter, &setup, &Overrides::from_env()?)?;
        Ok(Self { runtime: Arc::clone(&accelerator.runtime), device: Device::new(accelerator) })
    }

    /// The device that runs calls.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The start of `buffer` as a tensor, with no copy. It needs the usages `STORAGE`, `COPY_SRC` and `COPY_DST`, and a
    /// size that is a multiple of 16 bytes. A call whose output shares a buffer with another argument gives unspecified
    /// values.
    #[allow(unsafe_code)]
    pub fn lend(&self, buffer: &wgpu::Buffer, layout: Layout) -> Result<Tensor> {
        let (size, bytes) = (buffer.size(), layout.span_bytes().max(1));
        let message = if !buffer.usage().contains(USAGE) {
            format!("`buffer` has the usage {:?}, but needs {USAGE:?}", buffer.usage())
        } else if size < bytes as u64 || !size.is_multiple_of(16) {
            format!("`buffer` has {size} bytes, but {layout} needs a multiple of 16 from {bytes} on")
        } else if layout.packing().is_some() {
            format!("`layout` is {layout}, but must not be packed")
        } else {
            let memory =
                Memory { handle: self.runtime.adopt(buffer)?, bytes, runtime: Arc::clone(&self.runtime) };
            // SAFETY: the handle is this device's, and holds the layout. wgpu keeps the buffer alive and orders its
            // users.
            return Ok(unsafe { self.device.adopt(Box::new(memory), layout) });
        };
        Err(Error::invalid("lend", message))
    }

    /// Puts the launches so far on the queue, and does not wait.
    pub fn submit(&self) -> Result<()> {
        self.runtime.submit()
    }
}

impl fmt::Debug for SharedDevice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedDevice").field(&self.device).finish()
    }
}
