//! What tests call, and no real library has.

use std::ffi::c_char;

use super::{Library, string};
use crate::memory::Owner;
use crate::settings::Injection;
use crate::status::Status;

/// Marks the library as a stand-in.
#[unsafe(no_mangle)]
pub(crate) extern "C" fn kernary_stand_in() {}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn kernary_stand_in_fail(function: *const c_char, nth: u64, status: Status) {
    // SAFETY: the caller passes a C string.
    let (function, library) = (unsafe { string(function) }.unwrap_or_default(), &mut *Library::lock());
    let call = library.calls.get(&*function).unwrap_or(&0) + nth;
    if let Ok(runtime) = &mut library.runtime {
        runtime.settings.injections.push(Injection { function, call, status });
    }
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn kernary_stand_in_calls(function: *const c_char) -> u64 {
    // SAFETY: the caller passes a C string.
    let function = unsafe { string(function) }.unwrap_or_default();
    Library::lock().calls.get(&*function).copied().unwrap_or(0)
}

#[unsafe(no_mangle)]
pub(crate) extern "C" fn kernary_stand_in_refusals() -> u64 {
    Library::lock().refusals
}

#[unsafe(no_mangle)]
pub(crate) unsafe extern "C" fn kernary_stand_in_live(kind: *const c_char) -> i64 {
    // SAFETY: the caller passes a C string.
    let (kind, library) = (unsafe { string(kind) }.unwrap_or_default(), Library::lock());
    let Ok(runtime) = &library.runtime else { return -1 };
    let owners = runtime.memory.live().map(|(owner, _)| owner);
    let count = match &*kind {
        "allocations" => owners.filter(|&owner| owner != Owner::Host).count(),
        "host allocations" => owners.filter(|&owner| owner == Owner::Host).count(),
        "streams" => runtime.streams.count() - runtime.devices.len(),
        "events" => runtime.events.count(),
        "graphs" => runtime.graphs.count() + runtime.executables.count(),
        "modules" => runtime.modules.count(),
        "programs" => runtime.programs.count(),
        "rocblas handles" => runtime.blas.count(),
        "communicators" => runtime.communicators.count(),
        _ => return -1,
    };
    count as i64
}
