//! Allocating, filling and copying. Pointers are plain addresses here.

use std::ffi::{c_int, c_uint};

use super::{Out, call, give};
use crate::memory::Owner;
use crate::runtime::{Handle, Runtime};
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, OUT_OF_MEMORY, Result, Status, require};
use crate::work::Work;

fn free_bytes(runtime: &Runtime, owner: Owner) -> usize {
    let used: usize =
        runtime.memory.live().filter(|&(other, _)| other == owner).map(|(_, bytes)| bytes).sum();
    runtime.settings.memory_bytes - used
}

fn allocate(runtime: &mut Runtime, bytes: usize, owner: Owner) -> Result<usize> {
    let free = free_bytes(runtime, owner);
    require!(bytes <= free, OUT_OF_MEMORY, "out of memory: {free} bytes are free, not {bytes}");
    if bytes == 0 { Ok(0) } else { runtime.memory.allocate(bytes, owner) }
}

/// Waits for every device that could be using the memory, as HIP does.
fn free(runtime: &mut Runtime, address: usize, is_on_host: bool) -> Result {
    if address == 0 {
        return Ok(());
    }
    runtime.forbid_in_capture(None)?;
    let owner = runtime.memory.give_up(address, |owner| (owner == Owner::Host) == is_on_host)?;
    runtime.finish(|stream| is_on_host || owner == Owner::Device(stream.device))?;
    runtime.memory.release(address)
}

/// The device of a stream that can allocate and free.
fn pool_of(runtime: &mut Runtime, stream: Handle) -> Result<Owner> {
    require!(runtime.settings.has_pools(), NOT_SUPPORTED, "this release has no memory pools");
    let stream = runtime.stream(stream)?;
    require!(stream.capture.is_none(), NOT_SUPPORTED, "the stand-in's graphs own no memory");
    let device = stream.device;
    let is_radeon = runtime.devices[device].chip.generation >= 10;
    require!(!is_radeon, NOT_SUPPORTED, "on a Radeon card, the pool can wipe memory that is in use");
    Ok(Owner::Device(device))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipMemGetInfo(free: Out<usize>, total: Out<usize>) -> Status {
    call("hipMemGetInfo", |runtime| {
        let owner = Owner::Device(runtime.current_device()?);
        give(free, || Ok(free_bytes(runtime, owner)))?;
        give(total, || Ok(runtime.settings.memory_bytes))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipMalloc(address: Out<usize>, bytes: usize) -> Status {
    call("hipMalloc", |runtime| {
        let owner = Owner::Device(runtime.current_device()?);
        runtime.forbid_in_capture(None)?;
        give(address, || allocate(runtime, bytes, owner))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipFree(address: usize) -> Status {
    call("hipFree", |runtime| free(runtime, address, false))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipMallocAsync(address: Out<usize>, bytes: usize, stream: Handle) -> Status {
    call("hipMallocAsync", |runtime| {
        let owner = pool_of(runtime, stream)?;
        give(address, || allocate(runtime, bytes, owner))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipFreeAsync(address: usize, stream: Handle) -> Status {
    call("hipFreeAsync", |runtime| {
        let pool = pool_of(runtime, stream)?;
        runtime.memory.give_up(address, |owner| owner == pool)?;
        runtime.enqueue(stream, Work::Free(address))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipHostMalloc(address: Out<usize>, bytes: usize, flags: c_uint) -> Status {
    const PORTABLE_OR_MAPPED: c_uint = 0x1 | 0x2;
    const COHERENT: c_uint = 0x4000_0000;

    call("hipHostMalloc", |runtime| {
        require!(
            flags & !(PORTABLE_OR_MAPPED | COHERENT) == 0,
            NOT_SUPPORTED,
            "the stand-in lacks flags {flags:#x}"
        );
        runtime.current_device()?;
        runtime.forbid_in_capture(None)?;
        give(address, || allocate(runtime, bytes, Owner::Host))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipHostGetDevicePointer(
    mapped: Out<usize>,
    address: usize,
    flags: c_uint,
) -> Status {
    call("hipHostGetDevicePointer", |runtime| {
        require!(flags == 0, INVALID_VALUE, "the flags are {flags}, not 0");
        require!(
            runtime.memory.owner(address, 1) == Some(Owner::Host),
            INVALID_VALUE,
            "{address:#x} is not pinned"
        );
        give(mapped, || Ok(address))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipHostFree(address: usize) -> Status {
    call("hipHostFree", |runtime| free(runtime, address, true))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipMemsetD8Async(to: usize, value: u8, count: usize, stream: Handle) -> Status {
    call("hipMemsetD8Async", |runtime| {
        runtime.enqueue(stream, Work::Fill { to, pattern: vec![value], bytes: count })
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipMemsetD32Async(to: usize, value: c_int, count: usize, stream: Handle) -> Status {
    call("hipMemsetD32Async", |runtime| {
        require!(to.is_multiple_of(4), INVALID_VALUE, "{to:#x} is not aligned to a word");
        runtime.enqueue(
            stream,
            Work::Fill { to, pattern: value.to_le_bytes().into(), bytes: count.saturating_mul(4) },
        )
    })
}

/// As HIP documents, a copy is queued if the host's side is pinned, and otherwise waited for.
fn copy(
    runtime: &mut Runtime,
    to: usize,
    from: usize,
    bytes: usize,
    is_upload: bool,
    stream: Handle,
) -> Result {
    let (host, work) = (if is_upload { from } else { to }, Work::Copy { to, from, bytes, is_upload });
    let owner = runtime.memory.owner(host, bytes);
    let is_host = host != 0 && !matches!(owner, Some(Owner::Device(_)));
    require!(is_host || bytes == 0, INVALID_VALUE, "{host:#x} is not in the host's memory");
    if owner == Some(Owner::Host) {
        return runtime.enqueue(stream, work);
    }
    runtime.forbid_in_capture(Some(stream))?;
    runtime.enqueue(stream, work)?;
    runtime.synchronize(stream)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipMemcpyHtoDAsync(
    to: usize,
    from: usize,
    bytes: usize,
    stream: Handle,
) -> Status {
    call("hipMemcpyHtoDAsync", |runtime| copy(runtime, to, from, bytes, true, stream))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipMemcpyDtoHAsync(
    to: usize,
    from: usize,
    bytes: usize,
    stream: Handle,
) -> Status {
    call("hipMemcpyDtoHAsync", |runtime| copy(runtime, to, from, bytes, false, stream))
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipMemcpy(to: usize, from: usize, bytes: usize, kind: c_int) -> Status {
    const HOST_TO_DEVICE: c_int = 1;
    const DEVICE_TO_HOST: c_int = 2;

    call("hipMemcpy", |runtime| {
        require!(
            matches!(kind, HOST_TO_DEVICE | DEVICE_TO_HOST),
            NOT_SUPPORTED,
            "the stand-in lacks copies of kind {kind}"
        );
        copy(runtime, to, from, bytes, kind == HOST_TO_DEVICE, 0)?;
        runtime.synchronize(0)
    })
}
