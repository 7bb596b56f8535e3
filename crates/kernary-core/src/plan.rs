//! Calls prepared ahead of their launch, for frameworks with their own streams and for graphs.
#![allow(unsafe_code, reason = "a plan outlives the borrows that made it")]

use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use crate::backend::{Frame, MAX_ALIGNMENT, Mem, OpDef, Recording, Slot, Stream, Value};
use crate::target::Built;
use crate::{Call, DType, Device, Error, Grade, Layout, Result, Tensor, ViewMut};

/// A call that is checked and built. It keeps its tensors' addresses but does not borrow them.
///
/// A backend with streams can launch it on one of the caller's, and leaves the caller's current context or device as it
/// was. Lists of tensors travel in a launch's parameters, so nothing is uploaded and a graph records them.
///
/// ```
/// use kernary::backend::Stream;
/// use kernary::ops::{Fill, fill};
/// use kernary::{DType, Layout};
///
/// let dev = kernary::best()?;
/// let mut y = dev.upload(&[0.0f32; 2], &[2])?;
/// let mut plan = dev.plan(Fill::new(&mut y, 1.0))?;
/// let mut scratch = dev.zeros(Layout::new(DType::U8, &[plan.scratch_bytes()])?)?;
/// plan.set_scalar(fill::VALUE, 2.0)?;
/// // SAFETY: `y` and the scratch are alive, and are next used on the same queue.
/// unsafe { plan.launch(Stream::Own, Some(scratch.view_mut()))? };
/// assert_eq!(dev.download::<f32>(&y)?, [2.0, 2.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone)]
pub struct Plan {
    op: &'static OpDef,
    pub(crate) built: Arc<Built>,
    values: Vec<Value>,
    pub(crate) device: Device,
}

/// A sequence of plans that is queued as one: a device graph where the backend has them.
///
/// ```
/// let dev = kernary::best()?;
/// let (one, mut sum) = (dev.upload(&[1.0f32], &[1, 1])?, dev.upload(&[0.0f32], &[1, 1])?);
/// let mut graph = dev.capture(vec![dev.plan(kernary::ops::Gemm::new(&one, &one, &mut sum).beta(1.0))?])?;
/// for _ in 0..3 {
///     // SAFETY: both tensors are alive, and no other thread has them.
///     unsafe { graph.replay()? };
/// }
/// assert_eq!(dev.download::<f32>(&sum)?, [3.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
pub struct Graph {
    recording: Option<Box<dyn Recording>>,
    plans: Vec<Plan>,
    scratch: Tensor,
}

impl Device {
    /// Checks and builds `call`, so that launching it only enqueues.
    pub fn plan<'a>(&self, call: impl Into<Call<'a>>) -> Result<Plan> {
        let (op, built, values) = self.prepare(call.into())?;
        Ok(Plan { op, built, values, device: self.clone() })
    }

    /// Records `plans` in order, without running them. The graph owns its scratch.
    pub fn capture(&self, plans: Vec<Plan>) -> Result<Graph> {
        if let Some(plan) = plans.iter().find(|plan| plan.device != *self) {
            let message = format!("a plan is for {}, but must be for {}", plan.device.name(), self.name());
            return Err(Error::invalid("capture", message));
        }
        let bytes = plans.iter().map(Plan::scratch_bytes).max().unwrap_or(0);
        let scratch = self.zeros(Layout::new(DType::U8, &[bytes])?)?;
        let mut graph = Graph { recording: None, plans, scratch };
        // SAFETY: launches on a capturing stream are recorded and touch no memory.
        graph.recording = self.accelerator().capture(&mut |stream| unsafe { graph.launch_each(stream) })?;
        Ok(graph)
    }
}

impl Plan {
    /// The op of the call.
    pub fn op(&self) -> &'static OpDef {
        self.op
    }

    /// The kernel that was chosen.
    pub fn kernel(&self) -> &'static str {
        self.built.name
    }

    /// As [`Support::grade`](crate::Support::grade).
    pub fn grade(&self) -> Grade {
        self.built.assessment.grade
    }

    /// As [`Support::estimate`](crate::Support::estimate).
    pub fn estimate(&self) -> Option<Duration> {
        self.built.assessment.estimate()
    }

    /// The scratch memory that [`launch`](Self::launch) needs.
    pub fn scratch_bytes(&self) -> usize {
        self.built.kernel.scratch_bytes()
    }

    /// Changes a scalar for later launches. On an error the plan is unchanged.
    ///
    /// A kernel may be specialized to a scalar's default, so a move to or from that needs a new plan.
    pub fn set_scalar(&mut self, slot: Slot, value: f64) -> Result<()> {
        let invalid = |message| Error::invalid(self.op.name(), message);
        if !self.op.slots().contains(&slot) {
            return Err(invalid(format!("{slot} is a slot of another op")));
        }
        match (&self.values[slot.index], slot.scalar_value(value).map_err(invalid)?) {
            (Value::Unset, Value::Unset) => Ok(()),
            (&Value::Scalar(old), new @ Value::Scalar(_)) => {
                self.values[slot.index] = new;
                (self.op.check_scalars)(&Frame::of_scalars(self.op, &self.values))
                    .and_then(|()| self.built.check_scalars(&self.values))
                    .inspect_err(|_| self.values[slot.index] = Value::Scalar(old))
            }
            _ => Err(invalid(format!("{slot} moves to or from its default, which needs a new plan"))),
        }
    }

    /// Queues the call on `stream`, with no allocation or compilation. It waits only if the queue is full.
    ///
    /// # Safety
    /// `stream` must belong to the plan's device. Until the work has finished, the call's tensors and
    /// `scratch` must stay alive, and nothing else may touch what it writes or write what it reads. The
    /// device must stay alive too. Tensors are allocated and filled on its own queue, so
    /// [`synchronize`](Device::synchronize) before using new ones on another stream.
    pub unsafe fn launch(&self, stream: Stream, mut scratch: Option<ViewMut<'_>>) -> Result<()> {
        // SAFETY: the scratch is checked, and the caller vouches for the rest.
        unsafe { self.launch_with(stream, self.checked_scratch(scratch.as_mut())?) }
    }

    pub(crate) fn checked_scratch(&self, scratch: Option<&mut ViewMut<'_>>) -> Result<Mem> {
        let needed = self.scratch_bytes();
        let fits = |scratch: &ViewMut<'_>| {
            let view = scratch.view();
            let usable = view.layout.is_contiguous() && view.mem.alignment() == MAX_ALIGNMENT;
            usable && *view.device == self.device && view.layout.span_bytes() >= needed
        };
        match scratch {
            _ if needed == 0 => Ok(Mem::NULL),
            Some(scratch) if fits(scratch) => Ok(scratch.0.mem),
            _ => {
                let found = scratch.map_or("missing".into(), |scratch| format!("{:?}", scratch.view()));
                let message = format!(
                    "`scratch` is {found}, but must be {needed} contiguous bytes on {}, aligned to {MAX_ALIGNMENT}",
                    self.device.name()
                );
                Err(Error::invalid(self.kernel(), message))
            }
        }
    }

    /// # Safety
    /// As for [`launch`](Self::launch), and `scratch` must be large enough.
    pub(crate) unsafe fn launch_with(&self, stream: Stream, scratch: Mem) -> Result<()> {
        // SAFETY: the values came with the kernel's problem, and the caller vouches for lifetimes and ordering.
        unsafe { self.built.kernel.launch(&Frame::new(self.op, &self.values, scratch, stream)) }
    }

    /// Two launches do the same if these are equal while the kernel lives. Its problem fixes which slots are set.
    pub(crate) fn identity(&self, scratch: Mem) -> Vec<u64> {
        let mut words = vec![Arc::as_ptr(&self.built).addr() as u64, scratch.address()];
        for value in &self.values {
            words.extend(value.mems().iter().map(|mem| mem.address()));
            words.extend(if let Value::Scalar(scalar) = value { Some(scalar.to_bits()) } else { None });
        }
        words
    }
}

impl Graph {
    /// Whether the backend recorded a graph of its own, as opposed to launching the plans one by one.
    pub fn is_recorded(&self) -> bool {
        self.recording.is_some()
    }

    /// Queues every plan on the device's own queue.
    ///
    /// # Safety
    /// The tensors of every plan must still be alive, and no other thread may be using them.
    pub unsafe fn replay(&mut self) -> Result<()> {
        // SAFETY: the caller vouches for the tensors, and `&mut self` for the scratch.
        unsafe {
            match &self.recording {
                Some(recording) => recording.replay(),
                None => self.launch_each(Stream::Own),
            }
        }
    }

    unsafe fn launch_each(&self, stream: Stream) -> Result<()> {
        let scratch = self.scratch.view().mem;
        // SAFETY: the scratch fits the largest plan, and one stream runs them in turn.
        self.plans.iter().try_for_each(|plan| unsafe { plan.launch_with(stream, scratch) })
    }
}

impl fmt::Debug for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.kernel(), self.device.name())
    }
}

impl fmt::Debug for Graph {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Graph").field("is_recorded", &self.is_recorded()).field("plans", &self.plans).finish()
    }
}
