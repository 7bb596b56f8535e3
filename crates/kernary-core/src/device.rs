//! The safe face of a backend.
#![allow(unsafe_code, reason = "this is the hand-off to the trait")]

use std::any::TypeId;
use std::fmt;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::backend::{Accelerator, Allocation, DeviceInfo, Frame, Kernel, Mem, OpDef, Stream, Value};
use crate::ops::CopyInto;
use crate::target::Built;
use crate::{Call, DType, Element, Error, Layout, Result, Support, Target, Tensor, View, ViewMut};

/// A handle to a device and its one in-order queue. Clones share both, and any thread may use them.
///
/// Threads that share a device each get the same bits as they would alone. The device keeps its first fault, and
/// returns it once, to whichever thread waits next. Threads that need their own faults need their own instances, from
/// `kernary::policy::open_with`.
///
/// When device memory runs out, the error names the bytes that were asked for. Inside a vendor's BLAS or a driver's
/// staging it is an [`Error::Driver`] instead, and Rust aborts if a small allocation fails on the host.
///
/// Memory use levels off even if shapes keep changing, on the CPU at about 30 MiB beside the tensors. A device keeps
/// the built kernels of its last 4096 problems, or fewer if they have lists of over 64 tensors in all. Compiled
/// variants stay loaded, and the instances of a device may share them.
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

    /// Runs `call`, and returns a tensor for each output that was given as [`Output::NEW`](crate::Output::NEW).
    ///
    /// ```
    /// use kernary::{Output, ops::Gemm};
    ///
    /// let dev = kernary::best()?;
    /// let x = dev.upload(&[1.0f32, 2.0], &[1, 2])?;
    /// let [square] = dev.eval(Gemm::new(&x, x.transpose(0, 1)?, Output::NEW))?;
    /// assert_eq!(square.to_string(), "[[5]]");
    /// # Ok::<(), kernary::Error>(())
    /// ```
    pub fn eval<'a, const N: usize>(&self, call: impl Into<Call<'a>>) -> Result<[Tensor; N]> {
        let mut call = call.into();
        let (slots, mut tensors) = (Vec::from_iter(call.new_outputs()), Vec::with_capacity(N));
        call.require_no_mistake()?;
        if slots.len() != N {
            let message = format!("{} outputs are `Output::NEW`, but `eval` is asked for {N}", slots.len());
            return Err(call.problem().invalid(message));
        }
        for &slot in &slots {
            tensors.push(self.zeros(call.output_layout(slot)?)?);
        }
        for (slot, tensor) in slots.into_iter().zip(&mut tensors) {
            call = call.output(slot, tensor);
        }
        self.run(call)?;
        Ok(tensors.try_into().expect("one for each slot"))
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

    /// A tensor of zeros. It is dense, whatever strides `layout` has.
    pub fn zeros(&self, layout: Layout) -> Result<Tensor> {
        let layout =
            if layout.packing().is_some() { layout } else { Layout::new(layout.dtype(), layout.shape())? };
        Ok(Tensor::new(self.clone(), self.alloc(layout.span_bytes())?, layout))
    }

    /// For a backend: a tensor in memory that it did not allocate.
    ///
    /// # Safety
    /// `allocation` must be one that this device's accelerator can use, and hold `layout`.
    #[doc(hidden)]
    pub unsafe fn adopt(&self, allocation: Box<dyn Allocation>, layout: Layout) -> Tensor {
        Tensor::new(self.clone(), allocation, layout)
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
        require_shared_range("write", data)?;
        if !layout.is_contiguous() {
            let mut dense = self.zeros(layout)?;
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
            let mut dense = self.zeros(layout)?;
            self.run(CopyInto::new(tensor, &mut dense))?;
            return self.download(&dense);
        }
        let data = self.read(tensor)?;
        self.check_faults()?;
        require_shared_range("download", &data).map(|()| data)
    }

    /// The elements of a contiguous tensor of `T` on this device.
    pub(crate) fn read<T: Element>(&self, tensor: View<'_>) -> Result<Vec<T>> {
        let layout = tensor.layout;
        assert!(layout.is_contiguous() && layout.dtype().size() == size_of::<T>());
        let mut data = bytemuck::try_zeroed_vec(layout.len())
            .map_err(|()| Error::out_of_memory("the host", layout.span_bytes()))?;
        // SAFETY: the view borrows exactly this many contiguous bytes on this device.
        unsafe { self.accelerator().read(tensor.mem, bytemuck::cast_slice_mut(&mut data))? };
        Ok(data)
    }

    /// Host memory as a tensor, with no copy. The device must be the CPU.
    ///
    /// ```
    /// let cpu = kernary::open("cpu")?;
    /// let (x, mut y) = ([1.0f32, 2.0], [0.0f32; 2]);
    /// let x = cpu.lend(&x, &[1, 2])?;
    /// cpu.run(kernary::ops::Add::new(x, x, cpu.lend_mut(&mut y, &[1, 2])?))?;
    /// assert_eq!(y, [2.0, 4.0]);
    /// # Ok::<(), kernary::Error>(())
    /// ```
    pub fn lend<'a, T: Element>(&'a self, data: &'a [T], shape: &[usize]) -> Result<View<'a>> {
        self.lent(data.as_ptr(), data.len(), shape)
    }

    /// As [`lend`](Self::lend), for writing.
    pub fn lend_mut<'a, T: Element>(&'a self, data: &'a mut [T], shape: &[usize]) -> Result<ViewMut<'a>> {
        self.lent(data.as_mut_ptr(), data.len(), shape).map(ViewMut)
    }

    fn lent<T: Element>(&self, start: *const T, len: usize, shape: &[usize]) -> Result<View<'_>> {
        let layout = Layout::new(T::DTYPE, shape)?;
        require_len("lend", layout, len)?;
        if !self.accelerator().works_in_host_memory() {
            return Err(Error::invalid(
                "lend",
                format!("the device is {self}, but must be the CPU; use `upload`"),
            ));
        }
        Ok(View::of_owned(self, Mem::new(start.expose_provenance() as u64), layout))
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

/// A u32 is held as an i32.
fn require_shared_range<T: Element>(op: &'static str, data: &[T]) -> Result<()> {
    let unsigned: &[u32] =
        if TypeId::of::<T>() == TypeId::of::<u32>() { bytemuck::cast_slice(data) } else { &[] };
    unsigned.iter().position(|&value| value.cast_signed() < 0).map_or(Ok(()), |at| {
        let found = unsigned[at];
        Err(Error::invalid(
            op,
            format!("element {at} is {found} as a u32, but must be below 2³¹ to be an i32 too"),
        ))
    })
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
