//! What a stream queues.

use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use stand_in_shared::Seat;

use crate::float::Element;
use crate::machine::Launch;
use crate::memory::Memory;
use crate::pages::fill_with_garbage;
use crate::status::{Failure, ILLEGAL_ADDRESS, LAUNCH_FAILURE, Result};

#[derive(Clone)]
pub(crate) enum Work {
    Launch(Arc<Launch>),
    Fill {
        to: usize,
        pattern: Vec<u8>,
        bytes: usize,
    },
    /// The host's side is pinned, or else borrowed by a call that waits for the copy.
    Copy {
        to: usize,
        from: usize,
        bytes: usize,
        is_upload: bool,
    },
    Gemm(Gemm),
    Stamp(Arc<OnceLock<Instant>>),
    Free(usize),
    /// The two steps of a collective. The second first runs the other ranks' streams as far as their first.
    Give(Arc<Seat>),
    Take(Arc<Seat>),
}

impl Work {
    /// Fails unless the device can reach the memory that the work names. A kernel's is left to the guards.
    pub fn check(&self, memory: &Memory, device: usize) -> Result {
        let ranges = match *self {
            Self::Fill { to, bytes, .. } => vec![(to, bytes)],
            Self::Copy { to, from, bytes, is_upload } => vec![(if is_upload { to } else { from }, bytes)],
            Self::Gemm(gemm) => [gemm.a, gemm.b, gemm.c, gemm.d]
                .map(Matrix::range)
                .into_iter()
                .chain([gemm.workspace])
                .collect(),
            Self::Give(ref seat) | Self::Take(ref seat) => {
                [seat.input(), seat.output()].map(|(address, bytes)| (address as usize, bytes)).into()
            }
            _ => Vec::new(),
        };
        let mut used = ranges.into_iter().filter(|&(_, bytes)| bytes > 0);
        used.try_for_each(|(address, bytes)| memory.require_reachable(device, address, bytes))
    }

    pub fn run(&self, memory: &mut Memory, device: usize, timeout: Duration) -> Result {
        // The memory may have been freed since the work was queued.
        self.check(memory, device).map_err(|failure| failure.renumbered(ILLEGAL_ADDRESS))?;
        memory.expose(device)?;
        match *self {
            Self::Launch(ref launch) => return launch.run(timeout),
            Self::Free(address) => return memory.release(address),
            Self::Stamp(ref time) => _ = time.set(Instant::now()),
            Self::Fill { bytes: 0, .. } | Self::Copy { bytes: 0, .. } => {}
            Self::Fill { to, ref pattern, bytes } => {
                // SAFETY: the range has just been checked.
                let to = unsafe { std::slice::from_raw_parts_mut(to as *mut u8, bytes) };
                match pattern[..] {
                    [byte] => to.fill(byte),
                    _ => to.chunks_exact_mut(pattern.len()).for_each(|word| word.copy_from_slice(pattern)),
                }
            }
            // SAFETY: the device's side has just been checked, and HIP's caller vouches for the host's.
            Self::Copy { to, from, bytes, .. } => unsafe {
                std::ptr::copy(from as *const u8, to as _, bytes)
            },
            // SAFETY: the matrices and the workspace have just been checked.
            Self::Gemm(gemm) => unsafe { gemm.run() },
            Self::Give(ref seat) => {
                let (from, bytes) = seat.input();
                seat.give(if bytes == 0 {
                    &[]
                } else {
                    // SAFETY: the range has just been checked.
                    unsafe { std::slice::from_raw_parts(from as _, bytes) }
                });
            }
            Self::Take(ref seat) => {
                let result = seat.result().map_err(|detail| Failure { status: LAUNCH_FAILURE, detail })?;
                // SAFETY: the range has just been checked, and the result has its size.
                unsafe { std::ptr::copy(result.as_ptr(), seat.output().0 as _, result.len()) };
            }
        }
        Ok(())
    }
}

/// D = alpha·A·Bᵀ + beta·C. A matrix that must not be read is empty.
#[derive(Clone, Copy)]
pub(crate) struct Gemm {
    pub alpha: f32,
    pub beta: f32,
    pub a: Matrix,
    pub b: Matrix,
    pub c: Matrix,
    pub d: Matrix,
    /// An address and a size.
    pub workspace: (usize, usize),
    /// Whether subnormal elements of A and B count as zero.
    pub flushes: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub address: usize,
    pub element: Element,
    pub shape: [usize; 2],
    pub strides: [usize; 2],
}

impl Matrix {
    fn index(self, row: usize, column: usize) -> usize {
        row * self.strides[0] + column * self.strides[1]
    }

    fn range(self) -> (usize, usize) {
        let elements = match self.shape {
            [0, _] | [_, 0] => 0,
            [rows, columns] => self.index(rows - 1, columns - 1) + 1,
        };
        (self.address, elements * self.element.bytes())
    }

    /// Row by row.
    ///
    /// # Safety
    /// Its range must be readable.
    unsafe fn read(self, flushes: bool) -> Vec<f32> {
        let [rows, columns] = self.shape;
        let indices = (0..rows).flat_map(|row| (0..columns).map(move |column| self.index(row, column)));
        // SAFETY: the indices are within the range.
        indices.map(|index| unsafe { self.element.read(self.address, index, flushes) }).collect()
    }
}

impl Gemm {
    /// # Safety
    /// The matrices and the workspace must be accessible.
    unsafe fn run(self) {
        let Self { alpha, beta, d, workspace: (workspace, workspace_bytes), .. } = self;
        let ([m, n], k) = (d.shape, self.a.shape[1]);
        // SAFETY: the caller vouches for all of these.
        unsafe {
            if workspace_bytes > 0 {
                // The real library may write anywhere in it. Its start is enough to show who else uses it.
                fill_with_garbage(std::slice::from_raw_parts_mut(
                    workspace as _,
                    workspace_bytes.min(1 << 16),
                ));
            }
            let (a, b, c) = (self.a.read(self.flushes), self.b.read(self.flushes), self.c.read(false));
            for (row, column) in (0..m).flat_map(|row| (0..n).map(move |column| (row, column))) {
                let terms = a[row * k..][..k].iter().zip(&b[column * k..][..k]);
                let dot = terms.fold(0.0, |sum, (&a, &b)| sum + f64::from(a) * f64::from(b)) as f32;
                let value = c.get(row * n + column).map_or(alpha * dot, |c| alpha * dot + beta * c);
                d.element.write(d.address, d.index(row, column), value);
            }
        }
    }
}
