//! Collectives on the CPU's memory.
//!
//! Data passes through a buffer, a piece at a time. That serves in-place calls, widens the 16-bit floats that MPI
//! lacks, and keeps every count within an `int`.
#![allow(unsafe_code, reason = "tensors come as addresses")]

use std::{ptr, slice};

use ::mpi::collective::SystemOperation;
use ::mpi::topology::SimpleCommunicator;
use ::mpi::traits::{Communicator as _, CommunicatorCollectives, Equivalence, Root};
use kernary_core::{Result, bf16, f16};

use super::World;
use crate::Reduction;
use crate::engine::{Collective, Engine, Reducible, Request};

/// The most elements in one call of MPI.
const PIECE: usize = 1 << 20;

pub(super) struct Host {
    world: World,
    name: String,
}

impl Host {
    pub fn new(world: World) -> Self {
        let version = world.with(|_| ::mpi::environment::library_version().ok()).ok().flatten();
        let name = version.as_deref().and_then(|text| text.split([',', '\n', '\0']).next()).unwrap_or("MPI");
        Self { name: name.into(), world }
    }

    /// Reduces elements of type `T` as `Wide`.
    ///
    /// # Safety
    /// As for [`Engine::issue`], with elements of type `T`.
    unsafe fn reduce<T: Copy, Wide: Equivalence + Copy + Default>(
        &self,
        world: &SimpleCommunicator,
        request: Request,
        reduction: Reduction,
        (widen, narrow): (impl Fn(T) -> Wide, impl Fn(Wide) -> T),
    ) {
        let operation = match reduction {
            Reduction::Sum => SystemOperation::sum(),
            Reduction::Max => SystemOperation::max(),
            Reduction::Min => SystemOperation::min(),
        };
        let scatters = matches!(request.collective, Collective::ReduceScatter(_));
        let parts = if scatters { self.world.ranks } else { 1 };
        let (mut sent, mut received) = (Vec::new(), Vec::new());
        for (start, len) in pieces(request.count, parts) {
            sent.clear();
            for part in 0..parts {
                // SAFETY: the piece lies in the input, and no other slice is alive.
                let piece = unsafe { elements::<T>(request.input, part * request.count + start, len) };
                sent.extend(piece.iter().map(|&value| widen(value)));
            }
            received.resize(len, Wide::default());
            if scatters {
                world.reduce_scatter_block_into(&sent[..], &mut received[..], operation);
            } else {
                world.all_reduce_into(&sent[..], &mut received[..], operation);
            }
            // SAFETY: the piece lies in the output, and no other slice is alive.
            let piece = unsafe { elements_mut::<T>(request.output, start, len) };
            piece.iter_mut().zip(&received).for_each(|(to, &value)| *to = narrow(value));
        }
    }

    /// # Safety
    /// As for [`Engine::issue`].
    unsafe fn gather(&self, world: &SimpleCommunicator, request: Request) {
        let (bytes, mut received) = (request.count * request.dtype.size(), Vec::new());
        for (start, len) in pieces(bytes, self.world.ranks) {
            received.resize(self.world.ranks * len, 0u8);
            // SAFETY: each piece lies in its buffer, and one slice is alive at a time.
            unsafe {
                world.all_gather_into(elements::<u8>(request.input, start, len), &mut received[..]);
                for (rank, piece) in received.chunks(len).enumerate() {
                    elements_mut(request.output, rank * bytes + start, len).copy_from_slice(piece);
                }
            }
        }
    }
}

impl Engine for Host {
    fn name(&self) -> &str {
        &self.name
    }

    unsafe fn issue(&self, request: Request) -> Result<()> {
        // SAFETY: the caller vouches for the memory, which is the host's, and the CPU's queue is this thread.
        self.world.with(|world| unsafe {
            match request.collective {
                Collective::AllReduce(how) | Collective::ReduceScatter(how) => {
                    match Reducible::of(request.dtype) {
                        Some(Reducible::F32) => self.reduce::<f32, f32>(world, request, how, (|x| x, |x| x)),
                        Some(Reducible::I32) => self.reduce::<i32, i32>(world, request, how, (|x| x, |x| x)),
                        Some(Reducible::F16) => {
                            self.reduce(world, request, how, (f16::to_f32, f16::from_f32))
                        }
                        Some(Reducible::Bf16) => {
                            self.reduce(world, request, how, (bf16::to_f32, bf16::from_f32))
                        }
                        None => unreachable!("the communicator refuses to reduce {}", request.dtype),
                    }
                }
                Collective::AllGather => self.gather(world, request),
                Collective::Broadcast { root } => {
                    let root = world.process_at_rank(root as i32);
                    for (start, len) in pieces(request.count * request.dtype.size(), 1) {
                        root.broadcast_into(elements_mut::<u8>(request.output, start, len));
                    }
                }
            }
        })
    }
}

/// The start and length of each piece of `count` elements, when `parts` such pieces travel together.
fn pieces(count: usize, parts: usize) -> impl Iterator<Item = (usize, usize)> {
    let step = PIECE.div_ceil(parts);
    (0..count).step_by(step).map(move |start| (start, step.min(count - start)))
}

/// # Safety
/// The elements must be live, and nothing may write them while the slice is alive.
unsafe fn elements<'a, T>(address: u64, start: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller vouches for the elements.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance::<T>(address as usize).add(start), len) }
}

/// # Safety
/// The elements must be live, and nothing else may touch them while the slice is alive.
unsafe fn elements_mut<'a, T>(address: u64, start: usize, len: usize) -> &'a mut [T] {
    // SAFETY: the caller vouches for the elements.
    unsafe {
        slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut::<T>(address as usize).add(start), len)
    }
}
