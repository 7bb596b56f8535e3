//! cudarc's slices as tensors.
#![allow(unsafe_code, reason = "cudarc owns the memory")]

use std::cell::Cell;
use std::marker::PhantomData;

use cudarc::driver::{CudaSlice, DevicePtr, DevicePtrMut};
use kernary_core::{Device, Element, Error, Layout, Result, View, ViewMut};

/// Makes views of slices that outlive a call of [`with_slices`].
#[derive(Debug)]
pub struct Lender<'env> {
    device: &'env Device,
    invariant: PhantomData<Cell<&'env ()>>,
}

/// Runs `work`, in which slices serve as tensors of `device` with no copy.
///
/// Lending a slice waits for cudarc's work on it, and this returns once the device has finished. To stay on a stream of
/// cudarc's and never wait, launch a [`Plan`](kernary_core::Plan) there.
///
/// ```no_run
/// use kernary::cuda::{cudarc::driver::CudaContext, with_slices};
///
/// let (dev, stream) = (kernary::open("cuda:0")?, CudaContext::new(0)?.default_stream());
/// let (x, mut y) = (stream.clone_htod(&[1.0f32, 2.0])?, stream.alloc_zeros::<f32>(2)?);
/// with_slices(&dev, |lender| {
///     let x = lender.lend(&x, &[1, 2])?;
///     dev.run(kernary::ops::Add::new(x, x, lender.lend_mut(&mut y, &[1, 2])?))
/// })?;
/// assert_eq!(stream.clone_dtoh(&y)?, [2.0, 4.0]);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub fn with_slices<'env, R>(
    device: &'env Device,
    work: impl FnOnce(&Lender<'env>) -> Result<R>,
) -> Result<R> {
    let lender = Lender { device, invariant: PhantomData };
    let result = work(&lender)?;
    device.synchronize().map(|()| result)
}

impl<'env> Lender<'env> {
    /// `slice` in row-major order.
    pub fn lend<T: Element>(&self, slice: &'env CudaSlice<T>, shape: &[usize]) -> Result<View<'_>> {
        let (layout, (address, _)) = (self.layout(slice, shape)?, slice.device_ptr(slice.stream()));
        slice.stream().synchronize().map_err(|error| Error::driver("lend", error.to_string()))?;
        // SAFETY: the slice holds the layout, its writers have finished, and it stays borrowed until `self` has waited.
        unsafe { View::from_raw(self.device, address, layout) }
    }

    /// As [`lend`](Self::lend), for writing.
    pub fn lend_mut<T: Element>(
        &self,
        slice: &'env mut CudaSlice<T>,
        shape: &[usize],
    ) -> Result<ViewMut<'_>> {
        let (layout, stream) = (self.layout(slice, shape)?, slice.stream().clone());
        let (address, _) = slice.device_ptr_mut(&stream);
        stream.synchronize().map_err(|error| Error::driver("lend", error.to_string()))?;
        // SAFETY: as above, and its readers have finished too.
        unsafe { ViewMut::from_raw(self.device, address, layout) }
    }

    fn layout<T: Element>(&self, slice: &CudaSlice<T>, shape: &[usize]) -> Result<Layout> {
        let (layout, name) = (Layout::new(T::DTYPE, shape)?, format!("cuda:{}", slice.ordinal()));
        let message = if name != self.device.name() || !slice.context().is_primary() {
            format!("`slice` is on {name}, but must be in the primary context of {}", self.device.name())
        } else if layout.len() != slice.len() {
            format!("`slice` has {} elements, but {layout} needs {}", slice.len(), layout.len())
        } else {
            return Ok(layout);
        };
        Err(Error::invalid("lend", message))
    }
}

/// After an error or a panic too, no kernel may outlive the borrows.
impl Drop for Lender<'_> {
    fn drop(&mut self) {
        // A device that cannot be waited for runs nothing more.
        _ = self.device.accelerator().synchronize();
    }
}

#[cfg(test)]
mod tests {
    use cudarc::driver::CudaContext;
    use kernary_core::ops::Add;

    use super::*;

    #[test]
    fn slices_are_read_and_written_in_place() {
        let Ok(dev) = crate::open(0).inspect_err(|error| crate::card::skip("lending slices", error)) else {
            return;
        };
        let (stream, len) = (CudaContext::new(0).unwrap().new_stream().unwrap(), 1 << 24);
        let (x, mut y) =
            (stream.clone_htod(&vec![1.5f32; len]).unwrap(), stream.alloc_zeros::<f32>(len).unwrap());
        let outcome = with_slices(&dev, |lender| {
            let error = lender.lend(&x, &[len + 1]).unwrap_err();
            assert!(error.to_string().contains("`slice` has 16777216 elements"), "{error}");
            let x = lender.lend(&x, &[len])?;
            dev.run(Add::new(x, x, lender.lend_mut(&mut y, &[len])?))
        });
        outcome.unwrap();
        assert!(stream.clone_dtoh(&y).unwrap().iter().all(|&sum| sum == 3.0));
    }
}
