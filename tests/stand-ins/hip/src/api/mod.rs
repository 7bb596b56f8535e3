//! The C interface, declared after AMD's headers. Each function asks of its caller what the real one does.
#![allow(non_snake_case, clippy::too_many_arguments, reason = "AMD's names and signatures")]

pub(crate) mod control;
pub(crate) mod device;
pub(crate) mod hiprtc;
pub(crate) mod memory;
pub(crate) mod module;
pub(crate) mod rccl;
pub(crate) mod rocblas;
pub(crate) mod stream;

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char};
use std::sync::{LazyLock, Mutex, MutexGuard, PoisonError};

use crate::runtime::Runtime;
use crate::settings::Settings;
use crate::status::{Failure, INVALID_VALUE, Result, Status, refuse, require};

pub(crate) struct Library {
    runtime: Result<Runtime>,
    calls: HashMap<&'static str, u64>,
    refusals: u64,
}

impl Library {
    pub fn new(variable: impl Fn(&str) -> Option<String>) -> Self {
        Self { runtime: Settings::read(variable).and_then(Runtime::new), calls: HashMap::new(), refusals: 0 }
    }

    pub fn lock() -> MutexGuard<'static, Self> {
        static LIBRARY: LazyLock<Mutex<Library>> =
            LazyLock::new(|| Mutex::new(Library::new(|name| std::env::var(name).ok())));
        LIBRARY.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn call<T>(&mut self, function: &'static str, body: impl FnOnce(&mut Runtime) -> Result<T>) -> Result<T> {
        let runtime = self.runtime.as_mut().map_err(|failure| failure.clone())?;
        let call = *self.calls.entry(function).and_modify(|calls| *calls += 1).or_insert(1);
        if let Some(injection) =
            runtime.settings.injections.iter().find(|i| i.function == function && i.call == call)
        {
            refuse!(injection.status, "an injected failure");
        }
        body(runtime).inspect_err(|_| self.refusals += 1)
    }
}

thread_local! {
    static LAST_FAILURE: RefCell<Option<Failure>> = const { RefCell::new(None) };
}

/// Runs the body of `function`, unless a failure has been injected in its place.
fn call(function: &'static str, body: impl FnOnce(&mut Runtime) -> Result) -> Status {
    let result = Library::lock().call(function, body);
    let status = conclude(result);
    if status != 0 && function.starts_with("hip") && !function.starts_with("hiprtc") {
        device::LAST_ERROR.set(status);
    }
    status
}

fn conclude(result: Result) -> Status {
    let Err(failure) = result else { return 0 };
    let status = failure.status;
    // A call from a thread-local's destructor may find this one gone.
    _ = LAST_FAILURE.try_with(|last| last.replace(Some(failure)));
    status
}

/// The text for a status, which is the detail of this thread's last failure if it had that status.
fn describe(status: Status) -> *const c_char {
    let last = LAST_FAILURE.try_with(|last| last.borrow().clone()).ok().flatten();
    let text = match last.filter(|failure| failure.status == status) {
        Some(failure) => failure.detail,
        None if status == 0 => "no error".into(),
        None => format!("status {status}"),
    };
    lasting(text)
}

/// A C string that is never freed.
fn lasting(text: String) -> *const c_char {
    CString::new(text).unwrap_or_default().into_raw()
}

/// A pointer through which a function returns a value.
type Out<'a, T> = Option<&'a mut T>;

/// Writes what `value` makes. That does not run, and so makes no object, if there is nowhere to put it.
fn give<T>(out: Out<'_, T>, value: impl FnOnce() -> Result<T>) -> Result {
    let Some(out) = out else { refuse!(INVALID_VALUE, "a pointer for a result is null") };
    *out = value()?;
    Ok(())
}

/// # Safety
/// `text` must be null or a C string.
unsafe fn string(text: *const c_char) -> Result<String> {
    require!(!text.is_null(), INVALID_VALUE, "a string is null");
    // SAFETY: the caller vouches for it.
    Ok(unsafe { CStr::from_ptr(text) }.to_string_lossy().into_owned())
}

/// Copies `bytes` to a buffer.
///
/// # Safety
/// `to` must be null or have room.
unsafe fn give_bytes(to: *mut u8, bytes: &[u8]) -> Result {
    require!(!to.is_null(), INVALID_VALUE, "a buffer is null");
    // SAFETY: the caller vouches for it.
    unsafe { to.copy_from(bytes.as_ptr(), bytes.len()) };
    Ok(())
}
