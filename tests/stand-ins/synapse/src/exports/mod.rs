//! The C functions. Each converts its pointers and calls the [`Runtime`] under one lock.
//!
//! All have one safety contract, that of `synapse_api.h`: a pointer is null, or valid for what the header says.
#![allow(unsafe_code, reason = "this is a C interface")]
#![allow(non_snake_case, clippy::too_many_arguments, reason = "the signatures are Synapse's")]

mod device;
mod graphs;
mod hccl;
mod memory;
mod probes;
mod recipes;
mod streams;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};
use std::sync::{LazyLock, Mutex, MutexGuard};

use crate::abi::Status;
use crate::refusal::{Result, require};
use crate::runtime::Runtime;
use crate::settings::Settings;

struct Library {
    runtime: Runtime,
    calls: BTreeMap<&'static str, u64>,
    misuses: u64,
}

fn library() -> MutexGuard<'static, Library> {
    static LIBRARY: LazyLock<Mutex<Library>> = LazyLock::new(|| {
        let runtime = Runtime::new(Settings::from_environment());
        Mutex::new(Library { runtime, calls: BTreeMap::new(), misuses: 0 })
    });
    LIBRARY.lock().expect("a panic in a C function aborts")
}

thread_local!(static LAST_ERROR: RefCell<Option<(c_int, CString)>> = const { RefCell::new(None) });

/// A call that needs `synInitialize` to have come first.
fn call(function: &'static str, body: &dyn Fn(&mut Runtime) -> Result) -> c_int {
    call_at_any_time(function, &|runtime| {
        require!(runtime.is_initialized, Uninitialized, "synInitialize has not been called");
        body(runtime)
    })
}

/// Counts the call and runs it, unless it is the one that is to fail.
fn call_at_any_time(function: &'static str, body: &dyn Fn(&mut Runtime) -> Result) -> c_int {
    let Library { runtime, calls, misuses } = &mut *library();
    let count = calls.entry(function).or_default();
    *count += 1;
    let error = match runtime.settings.failure.take_if(|(name, nth, _)| name == function && nth == count) {
        Some((.., status)) => Some((status, "an injected failure".into())),
        None => body(runtime).err().map(|refusal| {
            if refusal.is_misuse {
                *misuses += 1;
                eprintln!("Synapse stand-in: {function}: {}", refusal.reason);
            }
            (refusal.status as c_int, refusal.reason)
        }),
    };
    let status = error.as_ref().map_or(0, |(status, _)| *status);
    let error = error.filter(|_| runtime.settings.keeps_last_error());
    // A caller's destructors may run after this thread's own.
    _ = LAST_ERROR.try_with(|last| last.replace(error.map(|(status, reason)| (status, c_string(reason)))));
    status
}

fn c_string(text: String) -> CString {
    CString::new(text).expect("the text came from C strings")
}

fn no_flags(flags: u32) -> Result {
    require!(flags == 0, "the flags are {flags:#x}, but must be 0");
    Ok(())
}

/// A `T*` through which a result is returned. The caller need not have initialized it.
#[repr(transparent)]
struct Out<T>(*mut T);

impl<T> Out<T> {
    fn set(&self, value: T) -> Result {
        self.set_all([value])
    }

    /// For an array with room for all of `values`.
    fn set_all(&self, values: impl IntoIterator<Item = T>) -> Result {
        require!(!self.0.is_null(), InvalidArgument, "a result's pointer is null");
        for (index, value) in values.into_iter().enumerate() {
            // SAFETY: only a C caller makes an `Out`, under the module's contract.
            unsafe { self.0.add(index).write(value) };
        }
        Ok(())
    }
}

impl Out<u8> {
    fn set_text(&self, text: &str, room: usize) -> Result {
        require!(text.len() < room, InvalidArgument, "{text:?} does not fit in {room} bytes");
        self.set_all(text.bytes().chain([0]))
    }
}

/// A `const T*` whose length is another argument.
#[repr(transparent)]
struct List<T>(*const T);

impl<T> List<T> {
    fn get(&self, len: u32) -> Result<&[T]> {
        if len == 0 {
            return Ok(&[]);
        }
        require!(!self.0.is_null(), InvalidArgument, "a list of {len} is null");
        // SAFETY: only a C caller makes a `List`, under the module's contract.
        Ok(unsafe { std::slice::from_raw_parts(self.0, len as usize) })
    }
}

/// A `const char*`.
#[repr(transparent)]
struct Text(*const c_char);

impl Text {
    fn optional(&self) -> Option<String> {
        // SAFETY: a `Text` holds a C caller's string, under the module's contract.
        (!self.0.is_null()).then(|| unsafe { CStr::from_ptr(self.0) }.to_string_lossy().into_owned())
    }

    fn get(&self) -> Result<String> {
        self.optional().ok_or_else(|| Status::InvalidArgument.misuse("a string is null"))
    }
}

/// Exports functions that return a `synStatus`. Each body sees the runtime under the name that is given first.
macro_rules! export {
    ($call:ident, $runtime:ident; $(fn $name:ident($($argument:ident: $type:ty),* $(,)?) $body:block)*) => {$(
        #[unsafe(no_mangle)]
        unsafe extern "C" fn $name($($argument: $type),*) -> std::ffi::c_int {
            super::$call(stringify!($name), &|$runtime| $body)
        }
    )*};
}
use export;
