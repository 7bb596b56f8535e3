//! The wgpu device, and its errors as results.

use std::error::Error as _;
use std::sync::mpsc::{Receiver, RecvTimeoutError, channel};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use kernary_core::{Error, Result};
use wgpu::{Buffer, BufferUsages, ErrorFilter, Features, Limits};

use crate::capabilities::{Capabilities, knows_subgroups, needs_fences, suits_cooperative};

/// WebGPU's default, which the largest kernel fits.
const WORKGROUP_STORAGE_BYTES: u32 = 16384;

/// How an adapter is opened.
pub(crate) struct Setup {
    /// Limits to have instead of the adapter's, and then no optional feature.
    pub baseline: Option<Limits>,
    /// Stands in for `Capabilities::iterations`, so that small problems are cut.
    #[cfg(test)]
    pub iterations: Option<usize>,
    /// Rewrites each shader, to behave as another adapter may.
    #[cfg(test)]
    pub plant: Option<fn(&str) -> String>,
}

impl Setup {
    pub fn new(baseline: Option<Limits>) -> Self {
        Self {
            baseline,
            #[cfg(test)]
            iterations: None,
            #[cfg(test)]
            plant: None,
        }
    }
}

pub(crate) struct Context {
    pub name: String,
    pub device: wgpu::Device,
    pub queue: wgpu::Queue,
    pub capabilities: Capabilities,
    /// Why the device can no longer be trusted: it was lost, or queued work did not run.
    broken: Arc<OnceLock<String>>,
}

/// wgpu's own message is a heading; its causes hold the facts.
fn describe(error: &wgpu::Error) -> String {
    match error {
        wgpu::Error::OutOfMemory { .. } => {
            error.source().map_or(error.to_string(), |cause| format!("{error}: {cause}"))
        }
        _ => error.to_string(),
    }
}

impl Context {
    #[allow(unsafe_code)]
    pub fn open(name: &str, adapter: &wgpu::Adapter, setup: &Setup) -> Result<Self> {
        let mut wanted =
            Features::SHADER_F16 | Features::TIMESTAMP_QUERY | Features::TIMESTAMP_QUERY_INSIDE_ENCODERS;
        wanted.set(Features::SUBGROUP, knows_subgroups(&adapter.get_info()));
        wanted.set(Features::EXPERIMENTAL_COOPERATIVE_MATRIX, suits_cooperative(adapter, &adapter.limits()));
        let (features, limits) = match setup.baseline.clone() {
            Some(limits) => (Features::empty(), limits),
            None => (adapter.features() & wanted, adapter.limits()),
        };
        let request = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // Small tensors already share large buffers.
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            // SAFETY: the only experimental feature serves `cooperative.wgsl`, whose matrices lie within their arrays.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            ..Default::default()
        };
        let (device, queue) = pollster::block_on(adapter.request_device(&request))
            .map_err(|error| Error::unavailable(name, error.to_string()))?;

        let context = Self::new(name, adapter, device.clone(), queue, setup)?;
        let (on_loss, on_error) = (Arc::clone(&context.broken), Arc::clone(&context.broken));
        device.set_device_lost_callback(move |reason, message| {
            on_loss.get_or_init(|| format!("the device is lost ({reason:?}) {message}").trim_end().into());
        });
        // The default handler panics.
        device.on_uncaptured_error(Arc::new(move |error| {
            on_error.get_or_init(|| describe(&error));
        }));
        Ok(context)
    }

    pub fn new(
        name: &str,
        adapter: &wgpu::Adapter,
        device: wgpu::Device,
        queue: wgpu::Queue,
        setup: &Setup,
    ) -> Result<Self> {
        let limits = device.limits();
        if limits.max_compute_workgroup_storage_size < WORKGROUP_STORAGE_BYTES {
            let found = limits.max_compute_workgroup_storage_size;
            let reason = format!(
                "its max_compute_workgroup_storage_size is {found}, but must be {WORKGROUP_STORAGE_BYTES}"
            );
            return Err(Error::unavailable(name, reason));
        }
        let params_in_storage = setup.baseline.is_none() && adapter.get_info().driver == "llvmpipe";
        let mut capabilities = Capabilities {
            fences: needs_fences(&adapter.get_info()),
            params_in_storage,
            ..Capabilities::new(&limits, device.features())
        };
        capabilities.subgroups &= knows_subgroups(&adapter.get_info());
        capabilities.cooperative &= suits_cooperative(adapter, &limits);
        capabilities.storage_buffers -= usize::from(params_in_storage);
        #[cfg(test)]
        let capabilities =
            Capabilities { iterations: setup.iterations.unwrap_or(capabilities.iterations), ..capabilities };
        Ok(Self { name: name.into(), device, queue, capabilities, broken: Arc::default() })
    }

    pub fn require_alive(&self) -> Result<()> {
        self.broken
            .get()
            .map_or(Ok(()), |reason| Err(Error::driver("wgpu", format!("{}: {reason}", self.name))))
    }

    /// Runs `work` and returns the first error that wgpu raises in it.
    pub fn catching<T>(&self, work: impl FnOnce() -> T) -> Result<T, wgpu::Error> {
        let scopes = [ErrorFilter::OutOfMemory, ErrorFilter::Validation, ErrorFilter::Internal]
            .map(|filter| self.device.push_error_scope(filter));
        let result = work();
        let mut error = None;
        for scope in scopes.into_iter().rev() {
            error = pollster::block_on(scope.pop()).or(error);
        }
        error.map_or(Ok(result), Err)
    }

    pub fn checked<T>(&self, call: &'static str, work: impl FnOnce() -> T) -> Result<T> {
        let result = self.catching(work).map_err(|error| {
            Error::vendor(call, describe(&error), matches!(error, wgpu::Error::OutOfMemory { .. }))
        });
        self.require_alive().and(result)
    }

    /// For work that earlier calls have been told is queued: if it fails, so does everything after it.
    pub fn vital<T>(&self, call: &'static str, work: impl FnOnce() -> T) -> Result<T> {
        self.checked(call, work).inspect_err(|error| _ = self.broken.set(error.to_string()))
    }

    pub fn buffer(&self, bytes: usize, usage: BufferUsages) -> Result<Buffer> {
        let request =
            wgpu::BufferDescriptor { label: None, size: bytes as u64, usage, mapped_at_creation: false };
        let result = self.catching(|| self.device.create_buffer(&request)).map_err(|error| match error {
            wgpu::Error::OutOfMemory { .. } => Error::out_of_memory(&self.name, bytes),
            _ => Error::driver("create_buffer", describe(&error)),
        });
        self.require_alive().and(result)
    }

    /// `wgpu::Device::poll` panics on a lost device, and the layer under it does not.
    fn poll(&self, how: wgpu::wgt::PollType<u64>) -> Result<()> {
        let device =
            self.device.as_core().ok_or_else(|| Error::driver("poll", "the device is not a native one"))?;
        let result = device.poll(how).map(drop).map_err(|error| Error::driver("poll", error.to_string()));
        self.require_alive().and(result)
    }

    /// Waits for what has been submitted.
    pub fn wait(&self) -> Result<()> {
        self.poll(wgpu::wgt::PollType::wait_indefinitely())
    }

    /// Notices what has finished.
    pub fn glance(&self) -> Result<()> {
        self.poll(wgpu::wgt::PollType::Poll)
    }
}

/// A buffer on its way to the host.
pub(super) struct Download {
    buffer: Buffer,
    mapped: Receiver<Result<(), wgpu::BufferAsyncError>>,
}

impl Download {
    pub const USAGE: BufferUsages = BufferUsages::MAP_READ.union(BufferUsages::COPY_DST);

    /// Call it once the copy into `buffer` is submitted.
    pub fn start(context: &Context, buffer: Buffer) -> Result<Self> {
        let (sender, mapped) = channel();
        context.checked("map_async", || {
            buffer.map_async(wgpu::MapMode::Read, .., move |result| _ = sender.send(result))
        })?;
        Ok(Self { buffer, mapped })
    }

    /// Calls `read` if the bytes arrive within `patience`.
    pub fn try_read<T>(&self, patience: Duration, read: impl FnOnce(&[u8]) -> T) -> Result<Option<T>> {
        let failed = |error: &dyn std::error::Error| Error::driver("map_async", error.to_string());
        match self.mapped.recv_timeout(patience) {
            Err(RecvTimeoutError::Timeout) => Ok(None),
            Err(error) => Err(failed(&error)),
            Ok(result) => {
                result.map_err(|error| failed(&error))?;
                Ok(Some(read(&self.buffer.get_mapped_range(..).map_err(|error| failed(&error))?)))
            }
        }
    }

    pub fn read<T>(&self, context: &Context, mut read: impl FnMut(&[u8]) -> T) -> Result<T> {
        loop {
            context.wait()?;
            // Another thread's poll may be the one that reports the mapping, a moment later.
            if let Some(result) = self.try_read(Duration::from_millis(1), &mut read)? {
                return Ok(result);
            }
        }
    }
}
