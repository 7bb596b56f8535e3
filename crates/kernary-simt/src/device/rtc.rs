//! Calling a run-time compiler. The vendors' have the same interface under different names.

use std::ffi::{CStr, CString, c_char, c_int};
use std::ptr;

use kernary_core::{Error, Result};

use super::Object;

/// An array of C strings.
pub type Texts = *const *const c_char;

/// The functions that give the size and the bytes of one of a program's results.
pub type Getter =
    (unsafe extern "C" fn(Object, *mut usize) -> c_int, unsafe extern "C" fn(Object, *mut c_char) -> c_int);

/// A run-time compiler's functions.
pub struct Rtc {
    /// The library's name, for messages.
    pub name: &'static str,
    /// `GetErrorString`.
    pub error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    /// `CreateProgram`.
    pub create: unsafe extern "C" fn(*mut Object, *const c_char, *const c_char, c_int, Texts, Texts) -> c_int,
    /// `CompileProgram`.
    pub compile: unsafe extern "C" fn(Object, c_int, Texts) -> c_int,
    /// `DestroyProgram`.
    pub destroy: unsafe extern "C" fn(*mut Object) -> c_int,
    /// Reads the log.
    pub log: Getter,
    /// Reads the code.
    pub code: Getter,
}

impl Rtc {
    /// The code for `text`, or the compiler's log. `name` is for messages.
    ///
    /// # Safety
    /// The fields must be the functions that they name, of one library, and that must be able to take `options`.
    pub unsafe fn run(&self, name: &str, text: &str, options: &[&str]) -> Result<Vec<u8>> {
        log::debug!("compiling {name} with {}", options.join(" "));
        let program = Program::new(self, name, text)?;
        match program.compile(options) {
            Ok(()) => program.read(self.code),
            Err(error) => {
                let log = program.read(self.log)?;
                let log = String::from_utf8_lossy(&log);
                Err(Error::compile(name, format!("{}{error}", log.trim_end_matches('\0'))))
            }
        }
    }

    fn check(&self, status: c_int) -> Result<()> {
        if status == 0 {
            return Ok(());
        }
        // SAFETY: the compilers return a static string for every status that they give.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(Error::driver(self.name, text.to_string_lossy()))
    }
}

struct Program<'a> {
    rtc: &'a Rtc,
    handle: Object,
}

fn c_string(text: &str) -> CString {
    CString::new(text).expect("kernel sources and options hold no NUL")
}

impl<'a> Program<'a> {
    fn new(rtc: &'a Rtc, name: &str, text: &str) -> Result<Self> {
        let (name, text, mut handle, none) = (c_string(name), c_string(text), ptr::null_mut(), ptr::null());
        // SAFETY: the strings outlive the call, which copies them, and there are no headers.
        rtc.check(unsafe { (rtc.create)(&mut handle, text.as_ptr(), name.as_ptr(), 0, none, none) })?;
        Ok(Self { rtc, handle })
    }

    fn compile(&self, options: &[&str]) -> Result<()> {
        let options: Vec<_> = options.iter().map(|option| c_string(option)).collect();
        let pointers: Vec<_> = options.iter().map(|option| option.as_ptr()).collect();
        // SAFETY: the program is live, and so are the options that `pointers` counts.
        self.rtc.check(unsafe { (self.rtc.compile)(self.handle, pointers.len() as c_int, pointers.as_ptr()) })
    }

    fn read(&self, (get_size, get_bytes): Getter) -> Result<Vec<u8>> {
        let mut size = 0;
        // SAFETY: the program is live.
        self.rtc.check(unsafe { get_size(self.handle, &mut size) })?;
        let mut bytes = vec![0u8; size];
        // SAFETY: the buffer has the size that the matching function gave.
        self.rtc.check(unsafe { get_bytes(self.handle, bytes.as_mut_ptr().cast()) })?;
        Ok(bytes)
    }
}

impl Drop for Program<'_> {
    fn drop(&mut self) {
        // SAFETY: this is the handle's one owner.
        unsafe { (self.rtc.destroy)(&mut self.handle) };
    }
}
