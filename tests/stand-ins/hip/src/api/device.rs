//! Versions, errors and devices.

use std::cell::Cell;
use std::ffi::{c_char, c_int, c_uint};

use super::{Out, call, describe, give, give_bytes};
use crate::chip::Chip;
use crate::compiler::fingerprint;
use crate::machine::MAX_THREADS;
use crate::runtime::CURRENT_DEVICE;
use crate::status::{INVALID_VALUE, NOT_SUPPORTED, Result, Status, refuse, require};

thread_local! {
    pub(super) static LAST_ERROR: Cell<Status> = const { Cell::new(0) };
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGetLastError() -> Status {
    LAST_ERROR.take()
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGetErrorString(status: Status) -> *const c_char {
    describe(status)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipRuntimeGetVersion(version: Out<c_int>) -> Status {
    call("hipRuntimeGetVersion", |runtime| {
        let (major, minor) = runtime.settings.release;
        give(version, || Ok(major * 10_000_000 + minor * 100_000 + fingerprint(&runtime.settings.compiler)))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipInit(flags: c_uint) -> Status {
    call("hipInit", |runtime| {
        require!(flags == 0, INVALID_VALUE, "the flags are {flags}, not 0");
        runtime.device(0).map(drop)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGetDeviceCount(count: Out<c_int>) -> Status {
    call("hipGetDeviceCount", |runtime| {
        give(count, || Ok(runtime.devices.len() as c_int))?;
        runtime.device(0).map(drop)
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipGetDevice(ordinal: Out<c_int>) -> Status {
    call("hipGetDevice", |runtime| give(ordinal, || Ok(runtime.current_device()? as c_int)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipSetDevice(ordinal: c_int) -> Status {
    call("hipSetDevice", |runtime| runtime.device(ordinal).map(|_| CURRENT_DEVICE.set(ordinal as usize)))
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipDeviceSynchronize() -> Status {
    call("hipDeviceSynchronize", |runtime| {
        let current = runtime.current_device()?;
        runtime.forbid_in_capture(None)?;
        runtime.finish(|stream| stream.device == current)?;
        runtime.require_usable(current)
    })
}

fn model(chip: &Chip) -> String {
    format!("HIP stand-in for {}", chip.name)
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipDeviceGetName(name: *mut u8, room: c_int, ordinal: c_int) -> Status {
    call("hipDeviceGetName", |runtime| {
        require!(room > 0, INVALID_VALUE, "the name has {room} bytes of room");
        let mut model = model(&runtime.device(ordinal)?.chip).into_bytes();
        model.truncate(room as usize - 1);
        model.push(0);
        // SAFETY: the caller has this much room.
        unsafe { give_bytes(name, &model) }
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipDeviceTotalMem(bytes: Out<usize>, ordinal: c_int) -> Status {
    call("hipDeviceTotalMem", |runtime| {
        give(bytes, || runtime.device(ordinal).map(|_| runtime.settings.memory_bytes))
    })
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn hipDeviceGetAttribute(
    value: Out<c_int>,
    attribute: c_int,
    ordinal: c_int,
) -> Status {
    const MAX_THREADS_PER_BLOCK: c_int = 56;
    const MULTIPROCESSOR_COUNT: c_int = 63;
    const MAX_SHARED_MEMORY_PER_BLOCK: c_int = 74;
    const WARP_SIZE: c_int = 87;
    const MEMORY_POOLS_SUPPORTED: c_int = 88;

    call("hipDeviceGetAttribute", |runtime| {
        let chip = &runtime.device(ordinal)?.chip;
        let found = match attribute {
            MAX_THREADS_PER_BLOCK => MAX_THREADS,
            MULTIPROCESSOR_COUNT => chip.multiprocessors(),
            MAX_SHARED_MEMORY_PER_BLOCK => chip.shared_bytes(),
            WARP_SIZE => chip.wave(),
            MEMORY_POOLS_SUPPORTED => runtime.settings.has_pools().into(),
            _ => refuse!(NOT_SUPPORTED, "the stand-in lacks attribute {attribute}"),
        };
        give(value, || Ok(found as c_int))
    })
}

/// Writes a `hipDeviceProp_t` of `BYTES`, with `name` and `gcnArchName`. The other members are garbage.
///
/// # Safety
/// `to` must be null or have room.
unsafe fn give_properties<const BYTES: usize>(to: *mut u8, target_at: usize, chip: &Chip) -> Result {
    let mut properties = [0xa5; BYTES];
    for (at, mut text) in [(0, model(chip).into_bytes()), (target_at, chip.target_id().into_bytes())] {
        text.resize(256, 0);
        properties[at..][..256].copy_from_slice(&text);
    }
    // SAFETY: the caller vouches for it.
    unsafe { give_bytes(to, &properties) }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipGetDevicePropertiesR0600(properties: *mut u8, ordinal: c_int) -> Status {
    // SAFETY: the caller passes the structure of ROCm 6 and later.
    call("hipGetDevicePropertiesR0600", |runtime| unsafe {
        give_properties::<1472>(properties, 1160, &runtime.device(ordinal)?.chip)
    })
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn hipGetDeviceProperties(properties: *mut u8, ordinal: c_int) -> Status {
    // SAFETY: the caller passes the structure of ROCm 5.
    call("hipGetDeviceProperties", |runtime| unsafe {
        give_properties::<792>(properties, 396, &runtime.device(ordinal)?.chip)
    })
}
