//! The kernary device behind a candle device, and launches in candle's order.

use candle_core::{DType, Device, Error, Result, Shape, Tensor};
use kernary::backend::Stream;
use kernary::ops::CopyInto;
use kernary::{Layout, Plan, View, ViewMut};

use super::invalid;
use super::loan::Arg;

/// Waits for all work on `device`, and returns a fault that a kernel has met there, such as a bad label.
///
/// On the CPU there is nothing to wait for: a fault is an error of the call that meets it.
///
/// ```
/// kernary_candle::synchronize(&candle_core::Device::cuda_if_available(0)?)?;
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn synchronize(device: &Device) -> Result<()> {
    Backend::of("synchronize", device)?.wait()
}

/// One device, as candle and as kernary know it.
#[derive(Clone, Debug)]
pub(crate) struct Backend {
    /// The op that errors name.
    pub(super) op: &'static str,
    pub(super) candle: Device,
    pub(super) device: kernary::Device,
}

impl Backend {
    pub fn of(op: &'static str, candle: &Device) -> Result<Self> {
        thread_local! {
            /// An instance has one record of faults, so threads that shared it would get each other's errors.
            static CPU: kernary::Result<kernary::Device> = kernary::policy::installed().and_then(|overrides| kernary::policy::open_with("cpu", overrides));
        }
        let device = match candle {
            Device::Cpu => CPU.with(Clone::clone),
            #[cfg(feature = "cuda")]
            Device::Cuda(cuda) => super::cuda::open(cuda),
            #[cfg(not(feature = "cuda"))]
            Device::Cuda(_) => {
                return Err(invalid(op, "the device is CUDA, which needs kernary-candle's `cuda` feature"));
            }
            Device::Metal(_) => {
                let message = "the device is Metal, but must be the CPU or CUDA; use candle's own op there";
                return Err(invalid(op, message));
            }
        };
        Ok(Self { op, candle: candle.clone(), device: device.map_err(Error::wrap)? })
    }

    /// A tensor for an op to fill.
    pub fn output(&self, shape: impl Into<Shape>, dtype: DType) -> Result<Tensor> {
        if self.candle.is_cpu() {
            return Tensor::zeros(shape, dtype, &self.candle);
        }
        // SAFETY: the host never forms a reference to a GPU's memory, and any bits are a value of any dtype.
        unsafe { Tensor::empty(shape, dtype, &self.candle) }
    }

    pub fn output_like(&self, tensor: &Tensor) -> Result<Tensor> {
        self.output(tensor.shape(), tensor.dtype())
    }

    /// Waits for every stream of the device, kernary's own among them.
    pub(super) fn drain(&self) -> Result<()> {
        #[cfg(feature = "cuda")]
        if let Device::Cuda(cuda) = &self.candle {
            super::cuda::drain(cuda)?;
        }
        Ok(())
    }

    /// Drains the device and returns any fault.
    pub(super) fn wait(&self) -> Result<()> {
        self.drain()?;
        self.device.check_faults().map_err(Error::wrap)
    }

    /// Queues the plans that `plan` makes of the tensors, in order with candle's own work on them.
    ///
    /// If no kernel takes the strides of `reads`, `plan` is asked again with contiguous copies.
    ///
    /// # Safety
    /// Any other memory that the plans point at must be ready, and be theirs to use until they have run.
    pub(super) unsafe fn run(
        &self,
        reads: &[Arg<'_>],
        writes: &[Arg<'_>],
        mut plan: impl FnMut(Vec<View<'_>>, Vec<ViewMut<'_>>) -> kernary::Result<Vec<Plan>>,
    ) -> Result<()> {
        // On a GPU this is where earlier work's fault comes out, before anything more is changed.
        self.device.check_faults().map_err(Error::wrap)?;
        // SAFETY: the caller vouches for the plans.
        let mut planned = unsafe { self.attempt(reads, writes, &mut plan)? };
        let is_strided = reads.iter().any(|arg| !arg.tensor.is_contiguous());
        if is_strided && matches!(planned, Err(kernary::Error::Unsupported { .. })) {
            let copies = reads.iter().map(|&arg| self.contiguous(arg)).collect::<Result<Vec<_>>>()?;
            let reads: Vec<_> =
                reads.iter().zip(&copies).map(|(arg, tensor)| Arg { tensor, ..*arg }).collect();
            // SAFETY: as above.
            planned = unsafe { self.attempt(&reads, writes, &mut plan)? };
        }
        planned.map_err(Error::wrap)?;
        if self.candle.is_cpu() { self.device.check_faults().map_err(Error::wrap) } else { Ok(()) }
    }

    /// The inner error is that of `plan`, after which nothing has been queued.
    ///
    /// # Safety
    /// As for [`run`](Self::run).
    unsafe fn attempt(
        &self,
        reads: &[Arg<'_>],
        writes: &[Arg<'_>],
        plan: impl FnOnce(Vec<View<'_>>, Vec<ViewMut<'_>>) -> kernary::Result<Vec<Plan>>,
    ) -> Result<kernary::Result<()>> {
        self.lend(reads, writes, |reads, writes| match plan(reads, writes) {
            // SAFETY: the tensors are on loan, and the caller vouches for the rest.
            Ok(plans) => unsafe { self.launch(&plans) }.map(Ok),
            Err(refusal) => Ok(Err(refusal)),
        })
    }

    /// candle's own `contiguous` has no CUDA kernel for i32.
    fn contiguous(&self, arg: Arg<'_>) -> Result<Tensor> {
        if arg.tensor.is_contiguous() {
            return Ok(arg.tensor.clone());
        }
        let copy = self.output_like(arg.tensor)?;
        // SAFETY: the plan points only at the tensors on loan.
        let copied = unsafe {
            self.attempt(&[arg], &[Arg { tensor: &copy, ..arg }], |src, mut dst| {
                Ok(vec![self.device.plan(CopyInto::new(src[0], dst.remove(0)))?])
            })?
        };
        copied.map(|()| copy).map_err(Error::wrap)
    }

    /// # Safety
    /// As for [`Plan::launch`] on candle's stream, except that scratch is provided.
    unsafe fn launch(&self, plans: &[Plan]) -> Result<()> {
        let bytes = plans.iter().map(Plan::scratch_bytes).max().unwrap_or(0);
        let layout = Layout::new(kernary::DType::U8, &[bytes]).map_err(Error::wrap)?;
        let launch_each = |stream, mut scratch: Option<ViewMut<'_>>| {
            // SAFETY: the caller vouches for the tensors, and the plans take turns with the scratch.
            let launch =
                |plan: &Plan| unsafe { plan.launch(stream, scratch.as_mut().map(ViewMut::view_mut)) };
            plans.iter().try_for_each(launch).map_err(Error::wrap)
        };
        #[cfg(feature = "cuda")]
        if let Device::Cuda(cuda) = &self.candle {
            return super::cuda::with_scratch(cuda, &self.device, layout, launch_each);
        }
        let mut scratch = (bytes > 0).then(|| self.device.zeros(layout)).transpose().map_err(Error::wrap)?;
        launch_each(Stream::Own, scratch.as_mut().map(Into::into))
    }
}
