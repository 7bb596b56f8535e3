//! Shapes and strides.

use std::fmt;
use std::hash::{Hash, Hasher};

use crate::{DType, Error, Result};

const MAX_RANK: usize = 6;

/// A dtype, a shape of rank up to 6, and non-negative strides counted in elements.
///
/// Every layout's size in bytes fits an `isize`, so arithmetic on its dimensions cannot overflow.
///
/// ```
/// use kernary::{DType, Layout};
///
/// let dense = Layout::new(DType::Bf16, &[2, 3])?;
/// assert_eq!((dense.strides(), dense.span_bytes()), (&[3, 1][..], 12));
///
/// let padded = Layout::strided(DType::Bf16, &[2, 3], &[8, 1])?;
/// assert!(!padded.is_contiguous());
/// assert_eq!(padded.rows().map(|rows| (rows.count, rows.width, rows.stride)), Some((2, 3, 8)));
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Layout {
    dtype: DType,
    rank: u8,
    shape: [usize; MAX_RANK],
    strides: [usize; MAX_RANK],
    span_bytes: usize,
    packing: Option<&'static str>,
}

/// A tensor seen as rows along its last dimension, each dense, one stride apart. See the example of [`Layout`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Rows {
    /// The product of the leading dimensions.
    pub count: usize,
    /// The last dimension.
    pub width: usize,
    /// Elements from one row to the next: `width` if there is no second row, 0 for a broadcast row.
    pub stride: usize,
}

fn invalid(message: String) -> Error {
    Error::invalid("layout", message)
}

impl Layout {
    /// A dense, row-major layout. An empty `shape` is a scalar.
    pub fn new(dtype: DType, shape: &[usize]) -> Result<Self> {
        let mut strides = [0; MAX_RANK];
        let strides = &mut strides[..shape.len().min(MAX_RANK)];
        let mut step = 1usize;
        for (stride, &size) in strides.iter_mut().zip(shape).rev() {
            *stride = step;
            step = step.saturating_mul(size.max(1));
        }
        Self::strided(dtype, shape, strides)
    }

    /// A layout with the given strides. A stride of 0 broadcasts, which only inputs may do.
    pub fn strided(dtype: DType, shape: &[usize], strides: &[usize]) -> Result<Self> {
        let rank = shape.len();
        if rank > MAX_RANK {
            return Err(invalid(format!("shape {shape:?} has rank {rank}, but the limit is {MAX_RANK}")));
        }
        if strides.len() != rank {
            return Err(invalid(format!("shape {shape:?} needs {rank} strides, got {strides:?}")));
        }
        let bytes =
            |elements: usize| elements.checked_mul(dtype.size()).filter(|&b| b <= isize::MAX as usize);
        let dense = shape.iter().try_fold(1usize, |n, &size| n.checked_mul(size.max(1))).and_then(bytes);
        let span = (shape.iter().zip(strides))
            .try_fold(1usize, |n, (&size, &stride)| {
                n.checked_add(size.saturating_sub(1).checked_mul(stride)?)
            })
            .and_then(bytes);
        let (Some(_), Some(span)) = (dense, span) else {
            return Err(invalid(format!("{dtype}{shape:?} overflows: it must fit {} bytes", isize::MAX)));
        };
        let mut layout = Self {
            dtype,
            rank: rank as u8,
            shape: [0; MAX_RANK],
            strides: [0; MAX_RANK],
            span_bytes: if shape.contains(&0) { 0 } else { span },
            packing: None,
        };
        layout.shape[..rank].copy_from_slice(shape);
        layout.strides[..rank].copy_from_slice(strides);
        Ok(layout)
    }

    /// For backends: `bytes` of data in a private arrangement, named and versioned by `packing`.
    ///
    /// Anyone can make such a layout, so a kernel compares the whole of it with the one it expects.
    pub fn packed(dtype: DType, shape: &[usize], packing: &'static str, bytes: usize) -> Result<Self> {
        let span_bytes = Self::new(DType::U8, &[bytes])?.span_bytes;
        Ok(Self { span_bytes, packing: Some(packing), ..Self::new(dtype, shape)? })
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        &self.shape[..usize::from(self.rank)]
    }

    /// Elements between neighbours along each dimension.
    pub fn strides(&self) -> &[usize] {
        &self.strides[..usize::from(self.rank)]
    }

    /// The name of the backend's private arrangement, if this is a packed tensor.
    pub fn packing(&self) -> Option<&'static str> {
        self.packing
    }

    /// The number of elements.
    pub fn len(&self) -> usize {
        self.shape().iter().product()
    }

    /// Whether some dimension is 0.
    pub fn is_empty(&self) -> bool {
        self.shape().contains(&0)
    }

    /// Bytes from the start of the first element to the end of the last.
    pub fn span_bytes(&self) -> usize {
        self.span_bytes
    }

    /// Whether the elements are dense and in row-major order.
    pub fn is_contiguous(&self) -> bool {
        self.rows().is_some_and(|rows| rows.stride == rows.width)
    }

    /// The tensor as rows, if the last dimension is dense and one stride steps through all the others.
    pub fn rows(&self) -> Option<Rows> {
        if self.packing.is_some() {
            return None;
        }
        let (&width, leading) = self.shape().split_last().unwrap_or((&1, &[]));
        let count = leading.iter().product();
        if self.is_empty() {
            return Some(Rows { count, width, stride: width });
        }
        if width > 1 && self.strides[leading.len()] != 1 {
            return None;
        }
        let mut outer = leading.iter().zip(&self.strides).rev().filter(|(size, _)| **size > 1).peekable();
        let stride = outer.peek().map_or(width, |(_, stride)| **stride);
        let mut expected = stride;
        for (&size, &found) in outer {
            if found != expected {
                return None;
            }
            expected = expected.saturating_mul(size);
        }
        Some(Rows { count, width, stride })
    }

    /// Whether two indices might name the same element.
    pub(crate) fn may_overlap_itself(&self) -> bool {
        if self.is_empty() {
            return false;
        }
        let mut dims: Vec<_> =
            self.strides().iter().zip(self.shape()).filter(|(_, size)| **size > 1).collect();
        dims.sort();
        let mut covered = 1;
        dims.into_iter().any(|(&stride, &size)| {
            let overlaps = stride < covered;
            covered += (size - 1) * stride;
            overlaps
        })
    }

    pub(crate) fn require_unpacked(&self, op: &'static str) -> Result<()> {
        match self.packing {
            Some(_) => Err(Error::invalid(op, format!("the tensor is {self}, but must not be packed"))),
            None => Ok(()),
        }
    }

    /// `len` entries of `dim` from `start` on, and the byte offset of the first.
    pub(crate) fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<(usize, Self)> {
        self.require_unpacked("narrow")?;
        let end = start.saturating_add(len);
        if self.shape().get(dim).is_none_or(|&size| end > size) {
            let message = format!("{start}..{end} of dimension {dim} lies outside shape {:?}", self.shape());
            return Err(Error::invalid("narrow", message));
        }
        let mut shape = self.shape;
        shape[dim] = len;
        let part = Self::strided(self.dtype, &shape[..usize::from(self.rank)], self.strides())?;
        let offset = if part.is_empty() { 0 } else { start * self.strides[dim] * self.dtype.size() };
        Ok((offset, part))
    }

    /// Entry `index` of `dim`, without that dimension, and its byte offset.
    pub(crate) fn select(&self, dim: usize, index: usize) -> Result<(usize, Self)> {
        let (offset, entry) = self.narrow(dim, index, 1)?;
        let without = |all: &[usize]| [&all[..dim], &all[dim + 1..]].concat();
        Ok((offset, Self::strided(self.dtype, &without(entry.shape()), &without(entry.strides()))?))
    }

    /// The same elements with dimensions `a` and `b` swapped.
    pub fn transpose(&self, a: usize, b: usize) -> Result<Self> {
        self.require_unpacked("transpose")?;
        if a.max(b) >= usize::from(self.rank) {
            let message = format!("shape {:?} has no dimension {}", self.shape(), a.max(b));
            return Err(Error::invalid("transpose", message));
        }
        let mut swapped = *self;
        swapped.shape.swap(a, b);
        swapped.strides.swap(a, b);
        Ok(swapped)
    }

    /// The same elements in another shape. They must be contiguous, or be [rows](Self::rows) that are kept or split.
    pub(crate) fn reshape(&self, shape: &[usize]) -> Result<Self> {
        let dense = Self::new(self.dtype, shape)?;
        // Where the dimensions that make up a row start.
        let first_of_row = |width| (0..shape.len()).rfind(|&dim| dense.strides[dim] * shape[dim] == width);
        let needed = match self.rows().and_then(|rows| Some((rows, first_of_row(rows.width)?))) {
            _ if dense.len() != self.len() => "hold as many elements as",
            _ if self.is_contiguous() => return Ok(dense),
            Some((rows, first)) => {
                let (leading, within) = dense.strides().split_at(first);
                let strides = leading.iter().map(|step| (step / rows.width).saturating_mul(rows.stride));
                return Self::strided(
                    self.dtype,
                    shape,
                    &Vec::from_iter(strides.chain(within.iter().copied())),
                );
            }
            None => "be contiguous to take the shape",
        };
        Err(Error::invalid("reshape", format!("{self} must {needed} {shape:?}")))
    }
}

// Hashes the dimensions in use alone: a list of thousands of tensors is hashed on every optimizer step.
impl Hash for Layout {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.dtype.hash(state);
        self.shape().iter().chain(self.strides()).for_each(|&n| state.write_usize(n));
    }
}

impl fmt::Display for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{:?}", self.dtype, self.shape())?;
        match self.packing {
            Some(packing) => write!(f, " packed as {packing}"),
            None if !self.is_contiguous() => write!(f, " with strides {:?}", self.strides()),
            None => Ok(()),
        }
    }
}

impl fmt::Debug for Layout {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn strided(shape: &[usize], strides: &[usize]) -> Layout {
        Layout::strided(DType::F32, shape, strides).unwrap()
    }

    #[test]
    fn rows_collapse_leading_dimensions_that_share_a_stride() {
        let rows = |shape, strides| strided(shape, strides).rows().map(|r| (r.count, r.width, r.stride));
        assert_eq!(rows(&[2, 3, 4], &[24, 8, 1]), Some((6, 4, 8)));
        assert_eq!(rows(&[2, 1, 4], &[0, 99, 1]), Some((2, 4, 0)));
        assert_eq!(rows(&[], &[]), Some((1, 1, 1)));
        assert_eq!(rows(&[3, 1], &[5, 7]), Some((3, 1, 5)));
        assert_eq!(rows(&[2, 3, 4], &[25, 8, 1]), None);
        assert_eq!(rows(&[2, 4], &[8, 2]), None);
    }

    #[test]
    fn sizes_that_overflow_are_errors() {
        assert!(Layout::new(DType::F32, &[usize::MAX / 4, 2]).is_err());
        assert!(Layout::new(DType::U8, &[0, usize::MAX, usize::MAX]).is_err());
        assert!(Layout::strided(DType::F32, &[3], &[usize::MAX / 2]).is_err());
        assert!(Layout::new(DType::F32, &[1; 7]).unwrap_err().to_string().contains("rank 7"));
    }

    #[test]
    fn self_overlap_is_found() {
        assert!(strided(&[2, 4], &[0, 1]).may_overlap_itself());
        assert!(strided(&[2, 4], &[3, 1]).may_overlap_itself());
        assert!(!strided(&[2, 4], &[1, 2]).may_overlap_itself());
    }
}
