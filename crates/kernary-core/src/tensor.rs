//! Owned device memory.

use std::fmt;

use crate::backend::{Allocation, Mem};
use crate::{DType, Device, Layout, Result, View, ViewMut};

/// Memory on one [`Device`], with a [`Layout`]. Dropping it frees the memory after the queued work.
///
/// ```
/// let dev = kernary::best()?;
/// let mut tensor = dev.upload(&[0i32; 6], &[2, 3])?;
/// assert_eq!((tensor.dtype(), tensor.shape()), (kernary::DType::I32, &[2, 3][..]));
/// dev.write(&mut tensor, &[1, 2, 3, 4, 5, 6])?;
/// assert_eq!(dev.download::<i32>(&tensor)?[5], 6);
/// # Ok::<(), kernary::Error>(())
/// ```
pub struct Tensor {
    // Declared before `device`, so that it is freed while its backend is still alive.
    allocation: Box<dyn Allocation>,
    layout: Layout,
    device: Device,
}

impl Tensor {
    pub(crate) fn new(device: Device, allocation: Box<dyn Allocation>, layout: Layout) -> Self {
        Self { allocation, layout, device }
    }

    /// The dtype, shape and strides.
    pub fn layout(&self) -> Layout {
        self.layout
    }

    /// The element type.
    pub fn dtype(&self) -> DType {
        self.layout.dtype()
    }

    /// The size of each dimension.
    pub fn shape(&self) -> &[usize] {
        self.layout.shape()
    }

    /// The device that holds the memory.
    pub fn device(&self) -> &Device {
        &self.device
    }

    /// Borrows the whole tensor for reading.
    pub fn view(&self) -> View<'_> {
        View::of_owned(&self.device, Mem::new(self.allocation.handle()), self.layout)
    }

    /// Borrows the whole tensor for writing.
    pub fn view_mut(&mut self) -> ViewMut<'_> {
        ViewMut(self.view())
    }

    /// See [`View::narrow`].
    pub fn narrow(&self, dim: usize, start: usize, len: usize) -> Result<View<'_>> {
        self.view().narrow(dim, start, len)
    }

    /// See [`View::select`].
    pub fn select(&self, dim: usize, index: usize) -> Result<View<'_>> {
        self.view().select(dim, index)
    }

    /// See [`View::transpose`].
    pub fn transpose(&self, a: usize, b: usize) -> Result<View<'_>> {
        self.view().transpose(a, b)
    }

    /// See [`View::reshape`].
    pub fn reshape(&self, shape: &[usize]) -> Result<View<'_>> {
        self.view().reshape(shape)
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.view(), f)
    }
}
