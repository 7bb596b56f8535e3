//! Strided borrows, with every access checked.

use std::marker::PhantomData;
use std::ops::Range;
use std::ptr::{self, NonNull};

use bytemuck::Pod;
use kernary_core::DType;

use crate::prefetch::Ahead;

/// Rows with fewer elements are copied sooner a column at a time.
const FEW_COLUMNS: usize = 12;

/// A shared borrow of a matrix with any strides.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    start: *mut u8,
    dtype: DType,
    shape: [usize; 2],
    strides: [usize; 2],
    memory: PhantomData<&'a [u8]>,
}

// SAFETY: a matrix is a shared borrow of plain data. `Tile` writes through one, but only under `&mut self`.
unsafe impl Send for Matrix<'_> {}
// SAFETY: as for `Send`.
unsafe impl Sync for Matrix<'_> {}

impl<'a> Matrix<'a> {
    /// # Safety
    /// Every element must be aligned and live for `'a`, and written by nobody but a [`Tile`] made from this.
    pub(super) unsafe fn new(start: *mut u8, dtype: DType, shape: [usize; 2], strides: [usize; 2]) -> Self {
        // A stride that is never stepped along may be anything, even too large for an offset.
        let strides = [0, 1].map(|dim| if shape[dim] > 1 && !shape.contains(&0) { strides[dim] } else { 1 });
        Self { start, dtype, shape, strides, memory: PhantomData }
    }

    /// # Safety
    /// As for [`new`](Self::new), of the result.
    pub(super) unsafe fn moved_by(self, elements: usize) -> Self {
        Self { start: self.start.wrapping_add(elements * self.dtype.size()), ..self }
    }

    /// Dense rows at the start of `values`.
    pub(crate) fn of(values: &'a [f32], shape: [usize; 2]) -> Self {
        Self::dense(ptr::from_ref(values).cast_mut(), DType::F32, shape)
    }

    /// The same for a dtype of one byte.
    pub(crate) fn of_bytes(values: &'a [u8], dtype: DType, shape: [usize; 2]) -> Self {
        Self::dense(ptr::from_ref(values).cast_mut(), dtype, shape)
    }

    fn dense<T>(values: *mut [T], dtype: DType, shape: [usize; 2]) -> Self {
        assert_eq!(size_of::<T>(), dtype.size());
        assert!(shape[0].checked_mul(shape[1]).is_some_and(|len| len <= values.len()));
        Self { start: values.cast(), dtype, shape, strides: [shape[1], 1], memory: PhantomData }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.dtype
    }

    pub(crate) fn height(&self) -> usize {
        self.shape[0]
    }

    pub(crate) fn width(&self) -> usize {
        self.shape[1]
    }

    pub(crate) fn len(&self) -> usize {
        self.height() * self.width()
    }

    /// Whether [`row`](Self::row) may be used.
    pub(crate) fn has_dense_rows(&self) -> bool {
        self.strides[1] == 1
    }

    pub(crate) fn transposed(self) -> Self {
        Self { shape: [self.shape[1], self.shape[0]], strides: [self.strides[1], self.strides[0]], ..self }
    }

    /// Whether it is one dense row, or dense rows with no gaps.
    pub(crate) fn is_contiguous(&self) -> bool {
        self.has_dense_rows() && (self.height() <= 1 || self.len() == 0 || self.strides[0] == self.width())
    }

    /// The same elements in another shape. They must be contiguous.
    #[inline]
    pub(crate) fn reshaped(self, shape: [usize; 2]) -> Self {
        assert!(self.is_contiguous());
        assert_eq!(shape[0].checked_mul(shape[1]), Some(self.len()));
        Self { shape, strides: [shape[1], 1], ..self }
    }

    /// The part in `rows` and `cols`, numbered from 0 again.
    #[inline]
    pub(crate) fn part(self, rows: Range<usize>, cols: Range<usize>) -> Self {
        assert!(contains(&(0..self.height()), &rows) && contains(&(0..self.width()), &cols));
        let offset = (rows.start * self.strides[0]).wrapping_add(cols.start * self.strides[1]);
        let start = self.start.wrapping_add(offset.wrapping_mul(self.dtype.size()));
        Self { start, shape: [rows.len(), cols.len()], ..self }
    }

    /// Where a dense row goes on from `col`. It need not be one of ours.
    #[inline]
    pub(crate) fn ahead(&self, row: usize, col: usize) -> Ahead {
        let (offset, size) = (row.wrapping_mul(self.strides[0]).wrapping_add(col), self.dtype.size());
        Ahead::new(self.start.wrapping_add(offset.wrapping_mul(size)), size)
    }

    /// The first of `cols` in `row`, as a type of the elements' size.
    #[inline]
    fn locate<T: Pod>(&self, row: usize, cols: Range<usize>) -> *mut T {
        assert_eq!(size_of::<T>(), self.dtype.size());
        let part = self.part(row..row + 1, cols);
        if part.width() == 0 { NonNull::dangling().as_ptr() } else { part.start.cast() }
    }

    #[inline]
    pub(crate) fn row<T: Pod>(&self, row: usize, cols: Range<usize>) -> &'a [T] {
        assert!(self.has_dense_rows());
        // SAFETY: the elements are in bounds and adjacent, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts(self.locate(row, cols.clone()), cols.len()) }
    }

    /// All the elements, which must be contiguous.
    #[inline]
    pub(crate) fn as_slice<T: Pod>(self) -> &'a [T] {
        self.reshaped([1, self.len()]).row(0, 0..self.len())
    }

    /// Copies dense rows to `values`, one after the other.
    pub(crate) fn gather<T: Pod>(self, values: &mut [T]) {
        let [height, width] = self.shape;
        if self.is_contiguous() {
            values.copy_from_slice(self.as_slice());
        } else if width < FEW_COLUMNS {
            for col in 0..width {
                let column = self.transposed().elements(col, 0..height);
                values.chunks_exact_mut(width).zip(column).for_each(|(row, value)| row[col] = value);
            }
        } else {
            let rows = values.chunks_exact_mut(width).enumerate();
            rows.for_each(|(row, values)| values.copy_from_slice(self.row(row, 0..width)));
        }
    }

    /// Part of a row with any stride.
    pub(crate) fn elements<T: Pod>(self, row: usize, cols: Range<usize>) -> impl Iterator<Item = T> {
        let (first, stride) = (self.locate::<T>(row, cols.clone()), self.strides[1]);
        // SAFETY: the elements are in bounds, and any bits are a `T`.
        (0..cols.len()).map(move |col| unsafe { first.add(col * stride).read() })
    }
}

#[inline]
fn contains(outer: &Range<usize>, inner: &Range<usize>) -> bool {
    outer.start <= inner.start && inner.start <= inner.end && inner.end <= outer.end
}

/// An exclusive borrow of a rectangle of a matrix.
///
/// Rows and columns keep the numbers that they have in the whole, so a task uses the same coordinates for its
/// inputs and its outputs.
pub(crate) struct Tile<'a> {
    whole: Matrix<'a>,
    rows: Range<usize>,
    cols: Range<usize>,
}

impl<'a> Tile<'a> {
    /// # Safety
    /// The elements must be distinct and writable, and nothing else may touch them for `'a`.
    pub(super) unsafe fn new(whole: Matrix<'a>) -> Self {
        Self { whole, rows: 0..whole.height(), cols: 0..whole.width() }
    }

    /// Dense rows at the start of `values`.
    pub(crate) fn of(values: &'a mut [f32], shape: [usize; 2]) -> Self {
        // SAFETY: the elements are distinct ones of an exclusive slice.
        unsafe { Self::new(Matrix::dense(values, DType::F32, shape)) }
    }

    pub(crate) fn dtype(&self) -> DType {
        self.whole.dtype
    }

    pub(crate) fn rows(&self) -> Range<usize> {
        self.rows.clone()
    }

    pub(crate) fn cols(&self) -> Range<usize> {
        self.cols.clone()
    }

    pub(crate) fn len(&self) -> usize {
        self.rows.len() * self.cols.len()
    }

    /// The elements in the matrix that this is part of.
    pub(crate) fn whole_len(&self) -> usize {
        self.whole.len()
    }

    pub(crate) fn has_dense_rows(&self) -> bool {
        self.whole.has_dense_rows()
    }

    pub(crate) fn reborrow(&mut self) -> Tile<'_> {
        Tile { whole: self.whole, rows: self.rows(), cols: self.cols() }
    }

    /// The same elements, numbered from 0 again.
    pub(crate) fn renumbered(self) -> Self {
        Self {
            rows: 0..self.rows.len(),
            cols: 0..self.cols.len(),
            whole: self.whole.part(self.rows, self.cols),
        }
    }

    /// As [`Matrix::reshaped`], numbered from 0 again.
    #[inline]
    pub(crate) fn reshaped(self, shape: [usize; 2]) -> Self {
        Self {
            whole: self.whole.part(self.rows, self.cols).reshaped(shape),
            rows: 0..shape[0],
            cols: 0..shape[1],
        }
    }

    /// Some of the columns.
    #[inline]
    pub(crate) fn columns(&mut self, cols: Range<usize>) -> Tile<'_> {
        assert!(contains(&self.cols, &cols));
        Tile { cols, ..self.reborrow() }
    }

    /// Some of the rows.
    pub(crate) fn band(&mut self, rows: Range<usize>) -> Tile<'_> {
        assert!(contains(&self.rows, &rows));
        Tile { rows, ..self.reborrow() }
    }

    /// As [`Matrix::ahead`].
    #[inline]
    pub(crate) fn ahead(&self, row: usize, col: usize) -> Ahead {
        self.whole.ahead(row, col)
    }

    /// The tile for reading, numbered from 0 again.
    pub(crate) fn as_matrix(&self) -> Matrix<'_> {
        self.whole.part(self.rows(), self.cols())
    }

    /// Cuts into tiles of up to `height` by `width`, in row-major order. An empty tile yields none.
    pub(crate) fn split(self, [height, width]: [usize; 2]) -> impl Iterator<Item = Tile<'a>> + Send {
        let piece = |all: &Range<usize>, size: usize, index: usize| {
            let start = all.start + index * size;
            start..all.end.min(start.saturating_add(size))
        };
        let across = self.cols.len().div_ceil(width);
        (0..self.rows.len().div_ceil(height) * across).map(move |index| Tile {
            whole: self.whole,
            rows: piece(&self.rows, height, index / across),
            cols: piece(&self.cols, width, index % across),
        })
    }

    /// Cuts into bands of up to `height` whole rows.
    pub(crate) fn bands(self, height: usize) -> impl Iterator<Item = Tile<'a>> + Send {
        self.split([height, usize::MAX])
    }

    /// Part of one row for reading, as a matrix of its own.
    #[inline]
    pub(crate) fn segment(&self, row: usize, cols: Range<usize>) -> Matrix<'_> {
        assert!(self.rows.contains(&row) && contains(&self.cols, &cols));
        self.whole.part(row..row + 1, cols)
    }

    #[inline]
    pub(crate) fn row_mut<T: Pod>(&mut self, row: usize, cols: Range<usize>) -> &mut [T] {
        self.columns(cols).into_row(row)
    }

    #[inline]
    pub(crate) fn into_row<T: Pod>(self, row: usize) -> &'a mut [T] {
        assert!(self.has_dense_rows() && self.rows.contains(&row));
        // SAFETY: the elements are ours alone and adjacent, and any bits are a `T`.
        unsafe { std::slice::from_raw_parts_mut(self.whole.locate(row, self.cols()), self.cols.len()) }
    }

    /// Overwrites part of a row with any stride.
    pub(crate) fn set<T: Pod>(&mut self, row: usize, cols: Range<usize>, values: impl Iterator<Item = T>) {
        let first = self.segment(row, cols.clone()).locate::<T>(0, 0..cols.len());
        for (col, value) in (0..cols.len()).zip(values) {
            // SAFETY: `segment` checked that the element is ours.
            unsafe { first.add(col * self.whole.strides[1]).write(value) };
        }
    }

    /// All the elements, which must be contiguous.
    #[inline]
    pub(crate) fn into_slice<T: Pod>(self) -> &'a mut [T] {
        let len = self.len();
        self.reshaped([1, len]).into_row(0)
    }

    /// The inverse of [`Matrix::gather`].
    pub(crate) fn scatter<T: Pod>(mut self, values: &[T]) {
        let (rows, cols) = (self.rows(), self.cols());
        if self.as_matrix().is_contiguous() {
            self.into_slice().copy_from_slice(values);
        } else if cols.len() < FEW_COLUMNS {
            let mut columns = Self { whole: self.whole.transposed(), rows: self.cols, cols: self.rows };
            for (at, col) in cols.clone().enumerate() {
                columns.set(col, rows.clone(), values.chunks_exact(cols.len()).map(|row| row[at]));
            }
        } else {
            let rows = rows.zip(values.chunks_exact(cols.len()));
            rows.for_each(|(row, values)| self.row_mut(row, cols.clone()).copy_from_slice(values));
        }
    }

    /// `self = alpha · a·b + beta · self` in f32, on this thread. With `beta` 0, `self` is not read.
    pub(crate) fn multiply(&mut self, alpha: f32, a: Matrix<'_>, b: Matrix<'_>, beta: f32) {
        let c = self.as_matrix();
        let ([m, n], k) = (c.shape, a.width());
        assert!(a.shape == [m, k] && b.shape == [k, n] && [a, b, c].iter().all(|x| x.dtype == DType::F32));
        let [(a, rsa, csa), (b, rsb, csb), (c, rsc, csc)] =
            [a, b, c].map(|x| (x.start.cast::<f32>(), x.strides[0] as isize, x.strides[1] as isize));
        // SAFETY: the three are f32 matrices of these shapes and strides, and the elements of `c` are
        // distinct and ours alone.
        unsafe { matrixmultiply::sgemm(m, k, n, alpha, a, rsa, csa, b, rsb, csb, beta, c, rsc, csc) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn tiles_cover_each_element_once() {
        let mut counts = [0.0; 35];
        for mut tile in Tile::of(&mut counts, [5, 7]).split([2, 3]) {
            for row in tile.rows() {
                tile.row_mut::<f32>(row, tile.cols()).iter_mut().for_each(|count| *count += 1.0);
            }
        }
        assert_eq!(counts, [1.0; 35]);
        assert_eq!(Tile::of(&mut [], [usize::MAX / 8, 0]).bands(1).count(), 0);
    }

    #[test]
    #[should_panic = "assertion failed"]
    fn a_tile_cannot_reach_its_neighbour() {
        Tile::of(&mut [0.0; 4], [2, 2]).bands(1).next().unwrap().row_mut::<f32>(1, 0..2);
    }
}
