//! What is particular to CUDA. candle and kernary both use the device's primary context.

use candle_core::cuda::cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut, SyncOnDrop};
use candle_core::cuda::{CudaStorageSlice, WrapErr};
use candle_core::{CudaDevice, Error, Result, Storage};
use kernary::backend::Stream;
use kernary::{Layout, ViewMut};

use super::loan::{Buffer, each_dtype};

pub(super) fn open(cuda: &CudaDevice) -> kernary::Result<kernary::Device> {
    kernary::open(&format!("cuda:{}", cuda.cuda_stream().context().ordinal()))
}

/// Waits for the whole context, since candle's default stream is another one on every thread.
pub(super) fn drain(cuda: &CudaDevice) -> Result<()> {
    cuda.cuda_stream().context().synchronize().w()
}

/// Makes `stream` wait for the storage's writers. Dropping the guard makes later writers wait for `stream`.
pub(super) fn read<'a>(storage: &'a Storage, stream: &'a CudaStream) -> Option<(Buffer, SyncOnDrop<'a>)> {
    let Storage::Cuda(storage) = storage else { return None };
    each_dtype!(CudaStorageSlice, &storage.slice, |slice| {
        let (address, guard) = slice.device_ptr(stream);
        (Buffer { address, len: slice.len() }, guard)
    })
}

/// As [`read`], for readers too.
pub(super) fn write<'a>(
    storage: &'a mut Storage,
    stream: &'a CudaStream,
) -> Option<(Buffer, SyncOnDrop<'a>)> {
    let Storage::Cuda(storage) = storage else { return None };
    each_dtype!(CudaStorageSlice, &mut storage.slice, |slice| {
        let len = slice.len();
        let (address, guard) = slice.device_ptr_mut(stream);
        (Buffer { address, len }, guard)
    })
}

/// Gives `launch` candle's stream, and scratch from candle's allocator.
pub(super) fn with_scratch(
    cuda: &CudaDevice,
    device: &kernary::Device,
    layout: Layout,
    launch: impl FnOnce(Stream, Option<ViewMut<'_>>) -> Result<()>,
) -> Result<()> {
    let stream = cuda.cuda_stream();
    let handle = Stream::Raw(stream.cu_stream() as u64);
    if layout.is_empty() {
        return launch(handle, None);
    }
    // SAFETY: kernels assume nothing of their scratch's contents.
    let mut scratch = unsafe { cuda.alloc::<u8>(layout.len())? };
    let (address, _guard) = scratch.device_ptr_mut(&stream);
    // SAFETY: the bytes are ours alone, and are allocated and freed in order on the stream that uses them.
    launch(handle, Some(unsafe { ViewMut::from_raw(device, address, layout) }.map_err(Error::wrap)?))
}
