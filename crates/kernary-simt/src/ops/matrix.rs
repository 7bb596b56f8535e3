//! Operands as rows, and how wide a vector they allow.

use kernary_core::backend::{MAX_ALIGNMENT, Operand, Problem, Slot};
use kernary_core::{DType, Refusal, Rows};

/// A tensor whose rows are dense.
#[derive(Clone, Copy)]
pub(crate) struct Matrix {
    pub slot: Slot,
    pub dtype: DType,
    pub rows: Rows,
    operand: Operand,
}

impl Matrix {
    pub fn of(p: &Problem, slot: Slot) -> Result<Self, Refusal> {
        let (rows, operand) = (p.rows(slot)?, p.operands(slot)[0]);
        Ok(Self { slot, dtype: operand.layout.dtype(), rows, operand })
    }

    /// The matrix in a slot that the call may leave unset, or that the op may not have.
    pub fn optional(p: &Problem, slot: impl Into<Option<Slot>>) -> Result<Option<Self>, Refusal> {
        slot.into().filter(|&slot| p.has(slot)).map(|slot| Self::of(p, slot)).transpose()
    }

    /// [`optional`](Self::optional) for several slots.
    pub fn each<const N: usize>(p: &Problem, slots: [Slot; N]) -> Result<[Option<Self>; N], Refusal> {
        let mut matrices = [None; N];
        for (matrix, slot) in matrices.iter_mut().zip(slots) {
            *matrix = Self::optional(p, slot)?;
        }
        Ok(matrices)
    }

    pub fn is_empty(&self) -> bool {
        self.rows.count == 0 || self.rows.width == 0
    }

    pub fn is_contiguous(&self) -> bool {
        self.rows.stride == self.rows.width
    }

    /// The elements in 16 bytes.
    pub fn widest_vector(&self) -> usize {
        MAX_ALIGNMENT / self.dtype.size()
    }

    /// Whether the first element can start a vector of `len` elements.
    pub fn starts_aligned(&self, len: usize) -> bool {
        starts_aligned(&self.operand, len)
    }

    /// Whether every row can.
    pub fn is_aligned(&self, len: usize) -> bool {
        self.starts_aligned(len) && (self.rows.count == 1 || self.rows.stride.is_multiple_of(len))
    }
}

/// Whether the first element of `operand` can start a vector of `len` elements.
pub(crate) fn starts_aligned(operand: &Operand, len: usize) -> bool {
    operand.alignment >= (len * operand.layout.dtype().size()).min(MAX_ALIGNMENT)
}

/// The greatest power of two up to `widest` that `fits`, or 1.
pub(crate) fn vector_len(widest: usize, fits: impl Fn(usize) -> bool) -> usize {
    (1..=widest.ilog2()).rev().map(|power| 1 << power).find(|&len| fits(len)).unwrap_or(1)
}
