//! A tensor as a shader sees it: dense rows, one stride apart.

use std::ops::Range;

use kernary_core::backend::{Access, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::{DType, Refusal};

/// Where a matrix lies, which only a launch can turn into an address.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Home {
    Slot(Slot),
    /// Each segment of the dispatch names one tensor of this list.
    List(Slot),
    Scratch,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Matrix {
    pub home: Home,
    /// Bytes from the start of the home.
    pub offset: usize,
    /// Divides the address of the first element, and every distance by which the shader moves it.
    pub alignment: usize,
    pub dtype: DType,
    pub rows: usize,
    pub width: usize,
    pub stride: usize,
    /// The farthest, in elements, that the shader moves the start.
    pub travel: usize,
}

fn common_alignment(alignment: usize, bytes: usize) -> usize {
    1 << (alignment | bytes).trailing_zeros()
}

impl Matrix {
    pub fn new(home: Home, alignment: usize, dtype: DType, [rows, width]: [usize; 2], stride: usize) -> Self {
        Self { home, offset: 0, alignment, dtype, rows, width, stride, travel: 0 }
    }

    /// The tensor in `slot`, whatever its layout, under a shape that the caller knows to fit it.
    pub fn shaped(p: &Problem, slot: Slot, shape: [usize; 2], stride: usize) -> Self {
        let operand = p.operands(slot)[0];
        Self::new(Home::Slot(slot), operand.alignment, operand.layout.dtype(), shape, stride)
    }

    pub fn of(p: &Problem, slot: Slot) -> Result<Self, Refusal> {
        let rows = p.rows(slot)?;
        Ok(Self::shaped(p, slot, [rows.count, rows.width], rows.stride))
    }

    pub fn optional(p: &Problem, slot: Slot) -> Result<Option<Self>, Refusal> {
        p.has(slot).then(|| Self::of(p, slot)).transpose()
    }

    pub fn each<const N: usize>(p: &Problem, slots: [Slot; N]) -> Result<[Option<Self>; N], Refusal> {
        let mut matrices = [None; N];
        for (matrix, slot) in matrices.iter_mut().zip(slots) {
            *matrix = Self::optional(p, slot)?;
        }
        Ok(matrices)
    }

    /// A contiguous tensor with each element as a row.
    pub fn column(p: &Problem, slot: Slot) -> Result<Option<Self>, Refusal> {
        p.require_contiguous(&[slot])?;
        Ok(p.optional(slot).map(|layout| Self::shaped(p, slot, [layout.len(), 1], 1).in_words()))
    }

    /// With an i64 as two words.
    pub fn in_words(self) -> Self {
        if self.dtype == DType::I64 { self.recast(DType::I32) } else { self }
    }

    /// The same bytes as elements of `dtype`, which must divide the rows and the stride.
    pub fn recast(self, dtype: DType) -> Self {
        let scale = |elements: usize| elements * self.dtype.size() / dtype.size();
        Self {
            dtype,
            width: scale(self.width),
            stride: scale(self.stride),
            travel: scale(self.travel),
            ..self
        }
    }

    pub fn advance(self, elements: usize) -> Self {
        let bytes = elements * self.dtype.size();
        Self { offset: self.offset + bytes, alignment: common_alignment(self.alignment, bytes), ..self }
    }

    pub fn rows(self, rows: &Range<usize>) -> Self {
        Self { rows: rows.len(), ..self.advance(rows.start * self.stride) }
    }

    pub fn columns(self, columns: &Range<usize>) -> Self {
        Self { width: columns.len(), ..self.advance(columns.start) }
    }

    /// For a shader that moves the start to each of `positions`, `stride` elements apart.
    pub fn moving(self, positions: &Range<usize>, stride: usize) -> Self {
        let (start, step) =
            (self.advance(positions.start * stride), if positions.len() > 1 { stride } else { 0 });
        let alignment = common_alignment(start.alignment, step * self.dtype.size());
        Self { alignment, travel: self.travel + positions.len().saturating_sub(1) * step, ..start }
    }

    pub fn is_empty(&self) -> bool {
        self.rows == 0 || self.width == 0
    }

    /// A contiguous matrix as one row.
    pub fn joined(self) -> Self {
        Self { rows: 1, width: self.rows * self.width, stride: 0, ..self }
    }

    pub fn span_bytes(&self) -> usize {
        if self.is_empty() {
            return 0;
        }
        let last_row = (self.rows - 1).saturating_mul(self.stride);
        last_row.saturating_add(self.width).saturating_add(self.travel).saturating_mul(self.dtype.size())
    }

    /// Whether rows are made of whole runs of `run` elements, each of which can be loaded at once.
    pub fn is_aligned(&self, run: usize) -> bool {
        let starts = self.alignment >= (run * self.dtype.size()).min(MAX_ALIGNMENT);
        starts && self.width.is_multiple_of(run) && (self.rows <= 1 || self.stride.is_multiple_of(run))
    }

    pub fn is_written(&self) -> bool {
        match self.home {
            Home::Slot(slot) | Home::List(slot) => slot.access() != Some(Access::Read),
            Home::Scratch => true,
        }
    }
}

/// The same rows of several matrices.
pub(crate) fn rows_of<const N: usize>(
    matrices: [Option<Matrix>; N],
    rows: &Range<usize>,
) -> [Option<Matrix>; N] {
    matrices.map(|matrix| matrix.map(|matrix| matrix.rows(rows)))
}
