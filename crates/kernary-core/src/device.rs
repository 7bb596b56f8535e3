//! The safe face of a backend.
#![allow(unsafe_code, reason = "this is the hand-off to the trait")]

use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::backend::{Accelerator, Allocation, DeviceInfo, Frame, Kernel, Mem, OpDef, Stream, Value};
use crate::ops::CopyInto;
use crate::target::Built;
use crate::{Call, DType, Element, Error, Layout, Result, Support, Target, Tensor, View, ViewMut};

/// A handle to a device and its one in-order queue. Clones share both, and any thread may use them.
///
/// ```
/// let dev = kernary::best()?;
/// let src = dev.upload(&[1.0f32, 2.0], &[2])?;
/// let mut dst = dev.zeros(kernary::Layout::new(kernary::DType::F16, &[2])?)?;
/// dev.run(kernary::ops::CopyInto::new(&src, &mut dst))?;
/// assert_eq!(dev.download::<kernary::f16>(&dst)?[1].to_f32(), 2.0);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone)]
pub struct Device(Arc<Shared>);

struct Shared {
    /// A run takes a buffer out while it queues its launches, so no lock is held across a kernel.
    idle_scratch: Mutex<Vec<Scratch>>,
    accelerator: Box<dyn Accelerator>,
}

struct Scratch {
    allocation: Box<dyn Allocation>,
    bytes: usize,
}

impl Device {
    /// Wraps a backend.
    pub fn new(accelerator: impl Accelerator) -> Self {
        Self(Arc::new(Shared { idle_scratch: Mutex::default(), accelerator: Box::new(accelerator) }))
    }

    /// The backend, for kernary's own crates.
    #[doc(hidden)]
    pub fn accelerator(&self) -> &dyn Accelerator {
        &*self.0.accelerator
    }

    /// What the device is.
    pub fn info(&self) -> &DeviceInfo {
        self.accelerator().info()
    }

    /// The name that opens the device.
    pub fn name(&self) -> &str {
        &self.info().name
    }

    /// The device's kernels.
    pub fn target(&self) -> &Target {
        self.accelerator().target()
    }

    /// See [`Target::query`].
    pub fn query<'a>(&self, call: impl Into<Call<'a>>) -> Result<Support> {
        let call = call.into();
        call.require_on(self)?;
        self.target().query(call)
    }

    /// Queues `call` and returns without waiting. The first run of a new kind of problem may compile.
    pub fn run<'a>(&self, call: impl Into<Call<'a>>) -> Result<()> {
        let (op, built, values) = self.prepare(call.into())?;
        // SAFETY: `values` came with the kernel's problem from borrows of this device's memory, exclusive where the op
        // writes. They last until the work is queued, and later uses and frees follow it on the same queue.
        unsafe { self.launch_with_own_scratch(&*built.kernel, op, &values) }
    }

    /// Checks and builds `call`.
    pub(crate) fn prepare(&self, call: Call<'_>) -> Result<(&'static OpDef, Arc<Built>, Vec<Value>)> {
        let (problem, values) = call.bind(self)?;
        let built = self.making_room(|| self.target().built(&problem))?;
        built.check_scalars(&values)?;
        self.target().record(&problem, &values, built.schedule.as_deref())?;
        Ok((problem.op(), built, values))
    }

    /// # Safety
    /// As for [`Kernel::launch`], except that scratch is provided.
    unsafe fn launch_with_own_scratch(
        &self,
        kernel: &dyn Kernel,
        op: &'static OpDef,
        values: &[Value],
    ) -> Result<()> {
        let bytes = kernel.scratch_bytes();
        let scratch = if bytes == 0 { None } else { Some(self.take_scratch(bytes)?) };
        let mem = scratch.as_ref().map_or(Mem::NULL, |scratch| Mem::new(scratch.allocation.handle()));
        // SAFETY: the scratch is large enough and ours alone; its next user queues after us.
        let launched = unsafe { kernel.launch(&Frame::new(op, values, mem, Stream::Own)) };
        if let Some(scratch) = scratch {
            self.idle_scratch().push(scratch);
        }
        launched
    }

    fn take_scratch(&self, bytes: usize) -> Result<Scratch> {
        let idle = self.idle_scratch().pop();
        match idle.filter(|scratch| scratch.bytes >= bytes) {
            Some(scratch) => Ok(scratch),
            None => Ok(Scratch { allocation: self.alloc(bytes)?, bytes }),
        }
    }

    fn alloc(&self, bytes: usize) -> Result<Box<dyn Allocation>> {
        self.making_room(|| self.accelerator().alloc(bytes))
    }

    /// Before it reports exhausted memory, gives up idle scratch and lets the frees in the queue take effect.
    fn making_room<T>(&self, attempt: impl Fn() -> Result<T>) -> Result<T> {
        match attempt() {
            Err(Error::OutOfMemory { .. }) => {
                self.idle_scratch().clear();
                self.accelerator().synchronize()?;
                attempt()
            }
            other => other,
        }
    }

    fn idle_scratch(&self) -> MutexGuard<'_, Vec<Scratch>> {
        self.0.idle_scratch.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// A tensor of zeros.
    pub fn zeros(&self, layout: Layout) -> Result<Tensor> {
        Ok(Tensor::new(self.clone(), self.alloc(layout.span_bytes())?, layout))
    }

    /// A new tensor holding `data` in row-major order.
    pub fn upload<T: Element>(&self, data: &[T], shape: &[usize]) -> Result<Tensor> {
        let layout = Layout::new(T::DTYPE, shape)?;
        require_len("upload", layout, data.len())?;
        let mut tensor = self.zeros(layout)?;
        self.write(&mut tensor, data)?;
        Ok(tensor)
    }

    /// Overwrites `tensor` with `data` in row-major order. FP6 codes are given as `u8`.
    pub fn write<'a, T: Element>(&self, tensor: impl Into<ViewMut<'a>>, data: &[T]) -> Result<()> {
        let tensor = tensor.into();
        let layout = tensor.layout();
        self.check_transfer::<T>("write", tensor.view())?;
        require_len("write", layout, data.len())?;
        if !layout.is_contiguous() {
            let mut dense = self.zeros(Layout::new(layout.dtype(), layout.shape())?)?;
            self.write(&mut dense, data)?;
            return self.run(CopyInto::new(&dense, tensor));
        }
        // SAFETY: the view is an exclusive borrow of exactly this many contiguous bytes on this device.
        unsafe { self.accelerator().write(tensor.0.mem, bytemuck::cast_slice(data)) }
    }

    /// Waits for the queue and returns the elements in row-major order. FP6 codes come as `u8`.
    ///
    /// A [`Fault`](crate::Fault) from earlier work is returned instead, once.
    pub fn download<'a, T: Element>(&self, tensor: impl Into<View<'a>>) -> Result<Vec<T>> {
        let tensor = tensor.into();
        let layout = tensor.layout;
        self.check_transfer::<T>("download", tensor)?;
        if !layout.is_contiguous() {
            let mut dense = self.zeros(Layout::new(layout.dtype(), layout.shape())?)?;
            self.run(CopyInto::new(tensor, &mut dense))?;
            return self.download(&dense);
        }
        let mut data = bytemuck::try_zeroed_vec(layout.len())
            .map_err(|()| Error::out_of_memory("the host", layout.span_bytes()))?;
        // SAFETY: the view borrows exactly this many contiguous bytes on this device.
        unsafe { self.accelerator().read(tensor.mem, bytemuck::cast_slice_mut(&mut data))? };
        self.check_faults()?;
        Ok(data)
    }

    fn check_transfer<T: Element>(&self, op: &'static str, tensor: View<'_>) -> Result<()> {
        if tensor.device != self {
            return Err(Error::invalid(
                op,
                format!("the tensor is {tensor:?}, but must be on {}", self.name()),
            ));
        }
        tensor.layout.require_unpacked(op)?;
        let dtype = tensor.layout.dtype();
        let host = if DType::BYTES.contains(&dtype) { DType::U8 } else { dtype };
        if host != T::DTYPE {
            let message = format!("the host data is {}, but a tensor of {dtype} needs {host}", T::DTYPE);
            return Err(Error::invalid(op, message));
        }
        Ok(())
    }

    /// Waits for the queue. A [`Fault`](crate::Fault) from earlier work is returned, once.
    pub fn synchronize(&self) -> Result<()> {
        self.accelerator().synchronize()?;
        self.check_faults()
    }

    /// Returns a [`Fault`](crate::Fault) from work that has already finished, once. Never waits.
    pub fn check_faults(&self) -> Result<()> {
        self.accelerator().take_fault().map_or(Ok(()), |fault| Err(fault.into()))
    }

    /// How long the device takes over what `work` queues. Waits for it.
    pub fn time(&self, mut work: impl FnMut() -> Result<()>) -> Result<Duration> {
        self.accelerator().time(&mut work)
    }
}

fn require_len(op: &'static str, layout: Layout, len: usize) -> Result<()> {
    if len == layout.len() {
        return Ok(());
    }
    let message = format!("`data` has {len} elements, but shape {:?} needs {}", layout.shape(), layout.len());
    Err(Error::invalid(op, message))
}

impl PartialEq for Device {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Device {}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.name(), self.info().model)
    }
}

impl fmt::Debug for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
