//! Borrowed device memory.

use std::fmt;

use crate::backend::Mem;
use crate::{Device, Error, Layout, Result, Tensor};

/// A shared borrow of a tensor, or of part of one.
///
/// ```
/// let dev = kernary::best()?;
/// let matrix = dev.upload(&[1, 2, 3, 4, 5, 6], &[2, 3])?;
/// let last_two_columns = matrix.view().narrow(1, 1, 2)?;
/// assert_eq!(dev.download::<i32>(last_two_columns.transpose(0, 1)?)?, [2, 5, 3, 6]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<'a> {
    pub(crate) device: &'a Device,
    pub(crate) mem: Mem,
    pub(crate) layout: Layout,
    /// The borrow checker cannot vouch for this memory, so calls check it for aliasing.
    pub(crate) foreign: bool,
}

/// An exclusive borrow of a tensor, or of part of one.
///
/// ```
/// let dev = kernary::best()?;
/// let mut rows = dev.upload(&[1.0f32, 2.0, 0.0, 0.0], &[2, 2])?;
/// let (first, second) = rows.view_mut().split_at(0, 1)?;
/// dev.run(kernary::ops::CopyInto::new(first.view(), second))?;
/// assert_eq!(dev.download::<f32>(&rows)?, [1.0, 2.0, 1.0, 2.0]);
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Debug)]
pub struct ViewMut<'a>(pub(crate) View<'a>);

impl<'a> View<'a> {
    pub(crate) fn of_owned(device: &'a Device, mem: Mem, layout: Layout) -> Self {
        Self { device, mem, layout, foreign: false }
    }

    /// Wraps memory that another library owns.
    ///
    /// # Safety
    /// `address` must be valid on `device` for every element of `layout`, and nothing else may write to
    /// those elements until the work that reads them has finished.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(device: &'a Device, address: u64, layout: Layout) -> Result<Self> {
        let size = layout.dtype().size() as u64;
        let wraps = address.checked_add(layout.span_bytes() as u64).is_none();
        if wraps || !address.is_multiple_of(size) || (address == 0 && !layout.is_empty()) {
            let message =
                format!("`address` is {address:#x}, but {layout} needs a non-null multiple of {size}");
            return Err(Error::invalid("from_raw", message));
        }
        Ok(Self { device, mem: Mem::new(address), layout, foreign: true })
    }

    /// The dtype, shape and strides.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &'a Device {
        self.device
    }

    /// Where the first element is. Unlike an address, this tells places apart on every backend.
    #[doc(hidden)]
    pub fn mem(&self) -> Mem {
        self.mem
    }

    /// The address of the first element, on backends whose memory has addresses.
    pub fn address(&self) -> u64 {
        self.mem.address()
    }

    /// `len` entries of dimension `dim`, from `start` on.
    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Result<Self> {
        let (offset, layout) = self.layout.narrow(dim, start, len)?;
        Ok(Self { mem: self.mem.advance(offset), layout, ..self })
    }

    /// Entry `index` of dimension `dim`, without that dimension.
    pub fn select(self, dim: usize, index: usize) -> Result<Self> {
        let (offset, layout) = self.layout.select(dim, index)?;
        Ok(Self { mem: self.mem.advance(offset), layout, ..self })
    }

    /// The same elements with dimensions `a` and `b` swapped.
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        Ok(Self { layout: self.layout.transpose(a, b)?, ..self })
    }

    /// The same elements in another shape. They must be contiguous, or be [rows](Layout::rows) that are kept or split.
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        Ok(Self { layout: self.layout.reshape(shape)?, ..self })
    }

    /// The bytes from `byte_offset` on, read as any `layout` that fits. The view must be contiguous.
    pub fn reinterpret(self, byte_offset: usize, layout: Layout) -> Result<Self> {
        let (end, size) = (byte_offset.saturating_add(layout.span_bytes()), layout.dtype().size());
        let problem = if !self.layout.is_contiguous() {
            format!("the view is {}, but must be contiguous", self.layout)
        } else if end > self.layout.span_bytes() {
            format!("{layout} ends at byte {end}, but the view has {}", self.layout.span_bytes())
        } else if self.mem.advance(byte_offset).alignment() < size {
            format!("`byte_offset` is {byte_offset}, but {layout} must start at a multiple of {size} bytes")
        } else {
            return Ok(Self { mem: self.mem.advance(byte_offset), layout, ..self });
        };
        Err(Error::invalid("reinterpret", problem))
    }
}

impl<'a> ViewMut<'a> {
    /// Wraps memory that another library owns.
    ///
    /// # Safety
    /// `address` must be valid on `device` for every element of `layout`, and nothing else may touch those
    /// elements until the work that writes them has finished. Overlap within one call is an error instead.
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(device: &'a Device, address: u64, layout: Layout) -> Result<Self> {
        // SAFETY: this function's contract includes that of `View::from_raw`.
        unsafe { View::from_raw(device, address, layout) }.map(Self)
    }

    /// The dtype, shape and strides.
    pub fn layout(&self) -> Layout {
        self.0.layout
    }

    /// Borrows again, for reading.
    pub fn view(&self) -> View<'_> {
        self.0
    }

    /// Borrows again, for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }

    /// See [`View::narrow`].
    pub fn narrow(self, dim: usize, start: usize, len: usize) -> Result<Self> {
        self.0.narrow(dim, start, len).map(Self)
    }

    /// See [`View::select`].
    pub fn select(self, dim: usize, index: usize) -> Result<Self> {
        self.0.select(dim, index).map(Self)
    }

    /// See [`View::transpose`].
    pub fn transpose(self, a: usize, b: usize) -> Result<Self> {
        self.0.transpose(a, b).map(Self)
    }

    /// See [`View::reshape`].
    pub fn reshape(self, shape: &[usize]) -> Result<Self> {
        self.0.reshape(shape).map(Self)
    }

    /// See [`View::reinterpret`].
    pub fn reinterpret(self, byte_offset: usize, layout: Layout) -> Result<Self> {
        self.0.reinterpret(byte_offset, layout).map(Self)
    }

    /// The entries of dimension `dim` before `index`, and those from it on.
    pub fn split_at(self, dim: usize, index: usize) -> Result<(Self, Self)> {
        let (view, layout) = (self.0, self.0.layout);
        if layout.may_overlap_itself() {
            return Err(Error::invalid(
                "split_at",
                format!("the view is {layout}, but must not overlap itself"),
            ));
        }
        let first = view.narrow(dim, 0, index)?;
        Ok((Self(first), Self(view.narrow(dim, index, layout.shape()[dim] - index)?)))
    }
}

impl<'a> From<&'a Tensor> for View<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        tensor.view()
    }
}

impl<'a> From<&'a mut Tensor> for ViewMut<'a> {
    fn from(tensor: &'a mut Tensor) -> Self {
        tensor.view_mut()
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.layout, self.device.name())
    }
}
