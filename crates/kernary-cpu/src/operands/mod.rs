//! Turns the addresses of a launch into borrows, so that kernels are safe code.
//!
//! Two operands may be interleaved columns of one matrix, so no slice ever spans the gap between two rows.
#![allow(unsafe_code, reason = "this is where addresses become slices")]

mod matrix;
mod pass;

use std::cell::Cell;

use bytemuck::Pod;
use kernary_core::backend::{Access, Frame, Problem, Slot};
use kernary_core::{DType, Layout};
pub(crate) use matrix::{Matrix, Tile};
pub(crate) use pass::PassOperands;

use crate::memory::{ask_for_huge_pages, pointer};

/// The arguments of one launch.
///
/// What the op writes is handed out once, and only as a mutable borrow. A breach of that, or a view that the
/// kernel's `accept` did not ensure, is a bug in the kernel and panics.
pub(crate) struct Operands<'a> {
    pub(crate) problem: &'a Problem,
    frame: &'a Frame<'a>,
    scratch_bytes: Cell<usize>,
    /// A bit for each slot that has been borrowed mutably.
    taken: Cell<u64>,
}

/// Labels or indices.
#[derive(Clone, Copy)]
pub(crate) enum Indices<'a> {
    I32(&'a [i32]),
    I64(&'a [i64]),
}

impl<'a> Indices<'a> {
    /// The elements of a contiguous matrix of i32 or i64.
    pub(crate) fn of(matrix: Matrix<'a>) -> Self {
        if matrix.dtype() == DType::I32 { Self::I32(matrix.as_slice()) } else { Self::I64(matrix.as_slice()) }
    }

    pub(crate) fn get(self, position: usize) -> i64 {
        match self {
            Self::I32(indices) => indices[position].into(),
            Self::I64(indices) => indices[position],
        }
    }

    pub(crate) fn iter(self) -> impl Iterator<Item = i64> {
        let len = match self {
            Self::I32(indices) => indices.len(),
            Self::I64(indices) => indices.len(),
        };
        (0..len).map(move |position| self.get(position))
    }
}

impl<'a> Operands<'a> {
    /// # Safety
    /// As for `Kernel::launch` of a kernel for `problem` that asks for `scratch_bytes`, for all of `'a`.
    pub(crate) unsafe fn new(problem: &'a Problem, frame: &'a Frame<'a>, scratch_bytes: usize) -> Self {
        Self { problem, frame, scratch_bytes: Cell::new(scratch_bytes), taken: Cell::new(0) }
    }

    pub(crate) fn scalar(&self, slot: Slot) -> f64 {
        self.frame.scalar(slot)
    }

    pub(crate) fn flag(&self, slot: Slot) -> bool {
        self.problem.integer(slot) != 0
    }

    /// The tensors of a slot, with the right to read them or, if `write`, the sole right to write them.
    fn claim(&self, slot: Slot, write: bool) -> impl Iterator<Item = (*mut u8, &'a Layout)> + Send + use<'a> {
        if slot.exists() {
            let position = self.problem.op().slots().iter().position(|own| *own == slot);
            let bit =
                1u64.checked_shl(position.expect("a slot of this op") as u32).expect("at most 64 slots");
            assert_eq!(slot.access() != Some(Access::Read), write, "{slot} has another kind of access");
            assert!(!write || self.taken.replace(self.taken.get() | bit) & bit == 0, "{slot} is taken twice");
        }
        let tensors = self.frame.list(slot).iter().zip(self.problem.operands(slot));
        tensors.map(move |(&mem, operand)| {
            if slot.access() == Some(Access::Write) && operand.layout.is_contiguous() {
                // A framework's fresh output would be faulted in a small page at a time.
                ask_for_huge_pages(pointer(mem), operand.layout.span_bytes());
            }
            (pointer(mem), &operand.layout)
        })
    }

    fn view(&self, slot: Slot, write: bool) -> Option<Matrix<'a>> {
        let (start, layout) = self.claim(slot, write).next()?;
        let rows = layout.rows().expect("dense rows");
        // SAFETY: these are the layout's own elements.
        Some(unsafe { Matrix::new(start, layout.dtype(), [rows.count, rows.width], [rows.stride, 1]) })
    }

    fn flat_views(&self, slot: Slot, write: bool) -> impl Iterator<Item = Matrix<'a>> + Send + use<'a> {
        self.claim(slot, write).map(|(start, layout)| {
            assert!(layout.is_contiguous() || layout.packing().is_some());
            let len = layout.span_bytes() / layout.dtype().size();
            // SAFETY: a contiguous or packed tensor owns its whole span.
            unsafe { Matrix::new(start, layout.dtype(), [1, len], [len, 1]) }
        })
    }

    fn plane_views(
        &self,
        slot: Slot,
        write: bool,
        dims: [usize; 2],
    ) -> impl Iterator<Item = Matrix<'a>> + Send + use<'a> {
        let (start, layout) = self.claim(slot, write).next().expect("a required slot");
        assert!(dims[0] != dims[1] && layout.packing().is_none());
        let shape = dims.map(|dim| layout.shape().get(dim).copied().unwrap_or(1));
        let strides = dims.map(|dim| layout.strides().get(dim).copied().unwrap_or(0));
        let others = (0..layout.shape().len()).rev().filter(move |dim| !dims.contains(dim));
        // SAFETY: this is the plane whose other coordinates are 0. It is empty or in bounds if it is yielded.
        let first = unsafe { Matrix::new(start, layout.dtype(), shape, strides) };
        (0..others.clone().map(|dim| layout.shape()[dim]).product()).map(move |mut plane: usize| {
            let mut offset = 0;
            for dim in others.clone() {
                offset += plane % layout.shape()[dim] * layout.strides()[dim];
                plane /= layout.shape()[dim];
            }
            // SAFETY: the offset is that of in-range coordinates, which differ from plane to plane.
            unsafe { first.moved_by(offset) }
        })
    }

    /// An input as rows along its last dimension, if it is set.
    pub(crate) fn optional(&self, slot: Slot) -> Option<Matrix<'a>> {
        self.view(slot, false)
    }

    /// An output as rows along its last dimension, if it is set.
    pub(crate) fn optional_mut(&self, slot: Slot) -> Option<Tile<'a>> {
        // SAFETY: `claim` grants a written slot once, and core refuses an output that overlaps itself.
        self.view(slot, true).map(|matrix| unsafe { Tile::new(matrix) })
    }

    pub(crate) fn rows(&self, slot: Slot) -> Matrix<'a> {
        self.optional(slot).expect("a required slot")
    }

    pub(crate) fn rows_mut(&self, slot: Slot) -> Tile<'a> {
        self.optional_mut(slot).expect("a required slot")
    }

    /// Each contiguous or packed input in `slot` as one row.
    pub(crate) fn flat(&self, slot: Slot) -> impl Iterator<Item = Matrix<'a>> + Send + use<'a> {
        self.flat_views(slot, false)
    }

    /// Each contiguous or packed output in `slot` as one row.
    pub(crate) fn flat_mut(&self, slot: Slot) -> impl Iterator<Item = Tile<'a>> + Send + use<'a> {
        // SAFETY: as in `optional_mut`.
        self.flat_views(slot, true).map(|matrix| unsafe { Tile::new(matrix) })
    }

    /// An input with any strides, as matrices over `dims`. A dimension beyond its rank has one entry.
    pub(crate) fn planes(&self, slot: Slot, dims: [usize; 2]) -> impl Iterator<Item = Matrix<'a>> + Send {
        self.plane_views(slot, false, dims)
    }

    /// An output, as [`planes`](Self::planes) gives an input.
    pub(crate) fn planes_mut(&self, slot: Slot, dims: [usize; 2]) -> impl Iterator<Item = Tile<'a>> + Send {
        // SAFETY: as in `optional_mut`; different planes hold different elements.
        self.plane_views(slot, true, dims).map(|matrix| unsafe { Tile::new(matrix) })
    }

    /// The elements of a contiguous input, or the bytes of a packed one. Empty if the slot is unset.
    pub(crate) fn slice<T: Pod>(&self, slot: Slot) -> &'a [T] {
        self.flat(slot).next().map_or(&[], Matrix::as_slice)
    }

    /// An output, as [`slice`](Self::slice) gives an input.
    pub(crate) fn slice_mut<T: Pod>(&self, slot: Slot) -> &'a mut [T] {
        self.flat_mut(slot).next().map_or(&mut [], |tile| tile.into_row(0))
    }

    /// The value of an optional input that holds one f32.
    pub(crate) fn single(&self, slot: Slot) -> Option<f64> {
        self.slice::<f32>(slot).first().map(|&value| value.into())
    }

    pub(crate) fn indices(&self, slot: Slot) -> Indices<'a> {
        self.flat(slot).next().map_or(Indices::I64(&[]), Indices::of)
    }

    /// The scratch that the kernel asked for, with any contents. A second call gets none.
    pub(crate) fn scratch<T: Pod>(&self) -> &'a mut [T] {
        match self.scratch_bytes.take() {
            0 => &mut [],
            // SAFETY: the frame has this much scratch for us alone, and it is handed out once.
            bytes => bytemuck::cast_slice_mut(unsafe {
                std::slice::from_raw_parts_mut(pointer(self.frame.scratch()), bytes)
            }),
        }
    }
}
