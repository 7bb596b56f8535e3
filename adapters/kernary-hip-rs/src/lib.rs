//! Runs kernary's ops on the devices, streams and memory of [hip-rs](https://crates.io/crates/hip-rs), with no copy.
//!
//! [`open`] the device, wrap memory with [`view`] and [`view_mut`], make a [`Plan`](kernary_core::Plan) of a call,
//! and launch it on a [`stream`]. `examples/rms_norm.rs` does all four. The types are those of the `kernary` crate.

use hip_rs::MemoryPointer;
use kernary_core::backend::Stream;
use kernary_core::{Device, Element, Error, Layout, Result, View, ViewMut};

/// Opens kernary's side of `device`. Each call compiles and loads kernels of its own, so keep the result.
pub fn open(device: hip_rs::Device) -> Result<Device> {
    let ordinal = usize::try_from(device.id()).map_err(|_| {
        Error::invalid("open", format!("the id of `device` is {}, but must not be negative", device.id()))
    })?;
    kernary_rocm::open(ordinal)
}

/// `stream` as [`Plan::launch`](kernary_core::Plan::launch) takes it. It is valid while `stream` lives.
pub fn stream(stream: &hip_rs::Stream) -> Stream {
    Stream::Raw(stream.handle() as u64)
}

/// The first elements of `memory` as a row-major tensor, for reading.
///
/// # Safety
/// `memory` must have been allocated on `device`. Until the work that reads it has finished, it must stay alive
/// and nothing may write to it: neither hip-rs nor a plan keeps track of that.
pub unsafe fn view<'a, T: Element>(
    device: &'a Device,
    memory: &'a MemoryPointer<T>,
    shape: &[usize],
) -> Result<View<'a>> {
    let layout = layout_within("view", device, memory, shape)?;
    // SAFETY: the layout fits the allocation, and the caller vouches for the rest.
    unsafe { View::from_raw(device, memory.as_pointer() as u64, layout) }
}

/// The first elements of `memory` as a row-major tensor, for writing. Bytes serve as a plan's scratch.
///
/// # Safety
/// As for [`view`], and nothing else may read the memory either.
pub unsafe fn view_mut<'a, T: Element>(
    device: &'a Device,
    memory: &'a mut MemoryPointer<T>,
    shape: &[usize],
) -> Result<ViewMut<'a>> {
    let layout = layout_within("view_mut", device, memory, shape)?;
    // SAFETY: the layout fits the allocation, and the caller vouches for the rest.
    unsafe { ViewMut::from_raw(device, memory.as_pointer() as u64, layout) }
}

fn layout_within<T: Element>(
    op: &'static str,
    device: &Device,
    memory: &MemoryPointer<T>,
    shape: &[usize],
) -> Result<Layout> {
    if !device.name().starts_with("rocm:") {
        return Err(Error::invalid(op, format!("`device` is {}, but must be a ROCm device", device.name())));
    }
    let layout = Layout::new(T::DTYPE, shape)?;
    if layout.len() > memory.size() {
        let message =
            format!("`memory` has {} elements, but shape {shape:?} needs {}", memory.size(), layout.len());
        return Err(Error::invalid(op, message));
    }
    Ok(layout)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_negative_id_is_an_error() {
        let error = open(hip_rs::Device::new(-1)).unwrap_err();
        assert_eq!(error.to_string(), "open: the id of `device` is -1, but must not be negative");
    }

    #[test]
    #[ignore = "needs a ROCm device"]
    fn a_view_is_the_memory_itself_and_stays_inside_it() {
        let device = open(hip_rs::get_device().unwrap()).unwrap();
        let memory = MemoryPointer::<f32>::alloc(6).unwrap();
        // SAFETY: the memory is on the current device, and no work is queued.
        let (whole, beyond) = unsafe { (view(&device, &memory, &[2, 3]), view(&device, &memory, &[7])) };
        assert_eq!(whole.unwrap().address(), memory.as_pointer() as u64);
        assert_eq!(beyond.unwrap_err().to_string(), "view: `memory` has 6 elements, but shape [7] needs 7");
    }
}
