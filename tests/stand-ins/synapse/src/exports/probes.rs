//! What Synapse does not export: a mark, counters and a way to inject a failure.

use std::cell::RefCell;
use std::ffi::{CString, c_char, c_int};

use super::{Library, Text, c_string, library};

/// Its presence tells a loader that this is not the vendor's library.
#[unsafe(no_mangle)]
extern "C" fn kernary_stand_in() {}

/// Lines of a group, a name and a count. The text lasts until this thread asks again.
#[unsafe(no_mangle)]
extern "C" fn kernary_stand_in_counters() -> *const c_char {
    thread_local!(static TEXT: RefCell<CString> = RefCell::default());
    let Library { runtime, calls, misuses } = &*library();
    let calls = calls.iter().map(|(function, count)| format!("calls {function} {count}\n"));
    let live = runtime.census().map(|(kind, count)| format!("live {kind} {count}\n"));
    let kernels = runtime.kernel_uses.iter().map(|(guid, count)| format!("kernels {guid} {count}\n"));
    let lines = calls.chain(live).chain(kernels).chain([format!("misuses all {misuses}\n")]);
    TEXT.set(c_string(lines.collect()));
    TEXT.with_borrow(|text| text.as_ptr())
}

/// The `nth` call of `function` from now returns `status` and does nothing. Status 0 thus skips a call unseen.
#[unsafe(no_mangle)]
unsafe extern "C" fn kernary_stand_in_fail(function: Text, nth: u64, status: c_int) {
    let Library { runtime, calls, .. } = &mut *library();
    runtime.settings.failure = function.optional().map(|function| {
        let made = calls.get(function.as_str()).copied().unwrap_or(0);
        (function, made + nth, status)
    });
}
