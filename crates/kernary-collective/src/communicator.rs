//! The safe face of an engine.

use std::fmt;
use std::sync::Arc;

use kernary_core::{Device, Error, Result, View, ViewMut};

use crate::engine::{Collective, Engine, Reducible, Request};
use crate::vendor::Connection;
use crate::{Reduction, UniqueId};

/// One rank's end of a group of devices. Clones share it, and any thread may use them.
///
/// Every rank must call the same collectives in the same order, with the same dtypes and numbers of elements.
/// [`agree`](Self::agree) checks that at set-up.
///
/// On a card, a collective fails when the vendor's library reports an error, or when the other ranks have not finished
/// it within the policy's [`collective_timeout`](kernary_core::policy::Policy::collective_timeout). From then on every
/// collective on that instance of the device, and every wait for it, returns that [`Error::Driver`].
/// The timeout runs from when a collective becomes the oldest unfinished one. Work that was queued behind a failed
/// collective has no valid input, so nothing more can be read: exit, and resume from a checkpoint. No drop waits after
/// a failure. Otherwise, dropping a communicator waits at most 5 seconds for the other ranks, so that a rank with an
/// error can report it and exit. Between CPUs, `mpirun` ends the job when a rank dies.
///
/// A thread may be stuck inside the driver or the library, as when its launch has found the queue full. To release it,
/// NCCL and RCCL are aborted once the timeout and a further tenth of it have passed. Any sooner, the garbage that an
/// aborted kernel sends could complete another rank's collective. HCCL has no call that stops its work, so such a
/// thread is left to Synapse's own timeouts.
///
/// A collective takes its place on the device's own queue, like [`Device::run`], and the host does not wait for it
/// unless the device is the CPU. Tensors must be contiguous, and their shapes matter only for the number of elements.
/// Reductions take `f32`, `f16`, `bf16` and `i32`.
///
/// A collective therefore does not overlap the device's kernels. HCCL moves no dtype of one byte, and reduces `i32`
/// only from Synapse 1.20 on. Sums are in the engine's order. Over MPI, `f16` and `bf16` are summed in `f32` and
/// rounded once. A sum with a NaN is NaN, and what `Max` and `Min` make of one is up to the engine. The engine is
/// called even for one rank, though NCCL then launches no kernel. Only a call with no elements is skipped.
///
/// With the feature `mpi`, under `mpirun` or alone:
///
#[cfg_attr(feature = "mpi", doc = "```")]
#[cfg_attr(not(feature = "mpi"), doc = "```ignore")]
/// use kernary::collective::{Communicator, Reduction};
///
/// let ranks = Communicator::mpi(&kernary::open("cpu")?)?;
/// let mut count = ranks.device().upload(&[1i32], &[1])?;
/// ranks.all_reduce(&mut count, Reduction::Sum)?;
/// assert_eq!(ranks.device().download::<i32>(&count)?, [ranks.ranks() as i32]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone)]
pub struct Communicator {
    engine: Arc<dyn Engine>,
    device: Device,
    rank: usize,
    ranks: usize,
}

impl Communicator {
    /// Joins the group that `id` names, as `rank` of `ranks`, and waits for the others to join, up to that
    /// timeout.
    ///
    /// Each rank needs a device of its own, and a process or thread of its own. Gaudi needs a process. Up to NCCL
    /// 2.22, threads reach into each other's tensors, so joining opens each card's memory pool to the other cards of
    /// its group in that process. If the others do not join in time, this fails and the device stays usable.
    pub fn new(device: &Device, id: &UniqueId, rank: usize, ranks: usize) -> Result<Self> {
        let problem = if ranks == 0 || ranks > i32::MAX as usize {
            format!("`ranks` is {ranks}, but must be from 1 to {}", i32::MAX)
        } else if rank >= ranks {
            format!("`rank` is {rank}, but must be below `ranks`, which is {ranks}")
        } else {
            return Ok(Self::over(Connection::join(device, id, rank, ranks)?, device, rank, ranks));
        };
        Err(Error::invalid("communicator", problem))
    }

    pub(crate) fn over(engine: impl Engine + 'static, device: &Device, rank: usize, ranks: usize) -> Self {
        Self { engine: Arc::new(engine), device: device.clone(), rank, ranks }
    }

    /// This rank's number, from 0.
    pub fn rank(&self) -> usize {
        self.rank
    }

    /// How many ranks there are.
    pub fn ranks(&self) -> usize {
        self.ranks
    }

    /// This rank's device.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// The library that carries the data and its version, for people to read.
    pub fn engine(&self) -> &str {
        self.engine.name()
    }

    /// Replaces `tensor` on every rank by the reduction over the ranks.
    pub fn all_reduce<'a>(&self, tensor: impl Into<ViewMut<'a>>, reduction: Reduction) -> Result<()> {
        self.on_whole(Collective::AllReduce(reduction), tensor.into())
    }

    /// Replaces `tensor` on every rank by that of rank `root`.
    pub fn broadcast<'a>(&self, tensor: impl Into<ViewMut<'a>>, root: usize) -> Result<()> {
        if root >= self.ranks {
            let message = format!("`root` is {root}, but must be below the number of ranks, {}", self.ranks);
            return Err(Error::invalid("broadcast", message));
        }
        self.on_whole(Collective::Broadcast { root }, tensor.into())
    }

    /// Reduces `input` over the ranks, cuts the result into equal parts, and puts this rank's part in `output`.
    pub fn reduce_scatter<'a>(
        &self,
        input: impl Into<View<'a>>,
        output: impl Into<ViewMut<'a>>,
        reduction: Reduction,
    ) -> Result<()> {
        let (collective, input, output) = (Collective::ReduceScatter(reduction), input.into(), output.into());
        self.check_pair(collective, ("input", input), ("output", output.view()))?;
        self.issue(collective, output.layout().len(), input.address(), output)
    }

    /// [`reduce_scatter`](Self::reduce_scatter) whose output is this rank's part of `tensor`. The other parts hold
    /// unspecified values afterwards.
    pub fn reduce_scatter_in_place<'a>(
        &self,
        tensor: impl Into<ViewMut<'a>>,
        reduction: Reduction,
    ) -> Result<()> {
        let (collective, tensor) = (Collective::ReduceScatter(reduction), tensor.into());
        let count = self.part_len(collective, tensor.view())?;
        let (input, len) = (tensor.view().address(), tensor.layout().len());
        self.issue(collective, count, input, tensor.reshape(&[len])?.narrow(0, self.rank * count, count)?)
    }

    /// Fills `output` with every rank's `input`, in the order of the ranks.
    pub fn all_gather<'a>(&self, input: impl Into<View<'a>>, output: impl Into<ViewMut<'a>>) -> Result<()> {
        let (input, output) = (input.into(), output.into());
        self.check_pair(Collective::AllGather, ("output", output.view()), ("input", input))?;
        self.issue(Collective::AllGather, input.layout().len(), input.address(), output)
    }

    /// [`all_gather`](Self::all_gather) whose input is this rank's part of `tensor`.
    pub fn all_gather_in_place<'a>(&self, tensor: impl Into<ViewMut<'a>>) -> Result<()> {
        let tensor = tensor.into();
        let count = self.part_len(Collective::AllGather, tensor.view())?;
        let offset = self.rank * count * tensor.layout().dtype().size();
        self.issue(Collective::AllGather, count, tensor.view().address() + offset as u64, tensor)
    }

    fn on_whole(&self, collective: Collective, tensor: ViewMut<'_>) -> Result<()> {
        self.check(collective, "tensor", tensor.view())?;
        self.issue(collective, tensor.layout().len(), tensor.view().address(), tensor)
    }

    #[allow(unsafe_code)]
    fn issue(&self, collective: Collective, count: usize, input: u64, output: ViewMut<'_>) -> Result<()> {
        if count == 0 {
            return Ok(());
        }
        let (dtype, output) = (output.layout().dtype(), output.view().address());
        // SAFETY: each caller has checked that its borrows are this device's, contiguous and of these sizes. Later
        // uses and frees of the memory follow on the same queue.
        unsafe { self.engine.issue(Request { collective, dtype, count, input, output }) }
    }

    fn check(&self, collective: Collective, name: &str, view: View<'_>) -> Result<()> {
        let layout = view.layout();
        let reduces = matches!(collective, Collective::AllReduce(_) | Collective::ReduceScatter(_));
        let need = if view.device() != &self.device {
            format!("be on the communicator's instance of {}", self.device.name())
        } else if layout.packing().is_some() || !layout.is_contiguous() {
            "be contiguous and not packed".into()
        } else if reduces && Reducible::of(layout.dtype()).is_none() {
            "be f32, f16, bf16 or i32".into()
        } else {
            return Ok(());
        };
        Err(Error::invalid(collective.name(), format!("`{name}` is {view:?}, but must {need}")))
    }

    /// The elements in one rank's part of `whole`.
    fn part_len(&self, collective: Collective, whole: View<'_>) -> Result<usize> {
        self.check(collective, "tensor", whole)?;
        let (len, ranks) = (whole.layout().len(), self.ranks);
        if !len.is_multiple_of(ranks) {
            let message =
                format!("`tensor` has {len} elements, but must have a multiple of the {ranks} ranks");
            return Err(Error::invalid(collective.name(), message));
        }
        Ok(len / ranks)
    }

    fn check_pair(
        &self,
        collective: Collective,
        (whole_name, whole): (&str, View<'_>),
        (part_name, part): (&str, View<'_>),
    ) -> Result<()> {
        self.check(collective, whole_name, whole)?;
        self.check(collective, part_name, part)?;
        let end = |view: View<'_>| view.address() + view.layout().span_bytes() as u64;
        let (all, one, ranks) = (whole.layout(), part.layout(), self.ranks);
        let problem = if all.dtype() != one.dtype() {
            format!("`{part_name}` is {}, but must be {} like `{whole_name}`", one.dtype(), all.dtype())
        } else if one.len().checked_mul(ranks) != Some(all.len()) {
            let (all, one) = (all.len(), one.len());
            format!(
                "`{whole_name}` has {all} elements, but must have {ranks} times the {one} of `{part_name}`"
            )
        } else if whole.address() < end(part) && part.address() < end(whole) {
            format!("`input` and `output` overlap, which only `{}_in_place` allows", collective.name())
        } else {
            return Ok(());
        };
        Err(Error::invalid(collective.name(), problem))
    }
}

impl fmt::Debug for Communicator {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "rank {} of {} on {}, over {}", self.rank, self.ranks, self.device.name(), self.engine())
    }
}
