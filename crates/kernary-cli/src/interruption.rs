//! Putting off a signal until a command has removed what it wrote.

use std::ffi::c_int;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use signal_hook::consts::{SIGINT, SIGTERM};

/// The signal that has asked the program to end, or 0.
pub struct Interruption(Arc<AtomicUsize>);

impl Interruption {
    /// From now on, Ctrl-C, `kill` and a closed terminal are only noted.
    pub fn watch() -> io::Result<Self> {
        let caught = Arc::new(AtomicUsize::new(0));
        for signal in [SIGINT, SIGTERM].into_iter().chain(hang_up()) {
            signal_hook::flag::register_usize(signal, Arc::clone(&caught), signal as usize)?;
        }
        Ok(Self(caught))
    }

    pub fn has_come(&self) -> bool {
        self.0.load(Ordering::Relaxed) != 0
    }

    /// A shell's loop ends only if its command dies of the signal.
    pub fn die(self) -> io::Result<()> {
        signal_hook::low_level::emulate_default_handler(self.0.load(Ordering::Relaxed) as c_int)
    }
}

/// The signal of a closed terminal, unless it is ignored: under `nohup` the work must go on.
#[cfg(unix)]
#[allow(unsafe_code)]
fn hang_up() -> Option<c_int> {
    // SAFETY: zeros are a valid `sigaction`, and with no new action the call only fills that one.
    let is_ignored = unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(libc::SIGHUP, std::ptr::null(), &mut action) == 0
            && action.sa_sigaction == libc::SIG_IGN
    };
    (!is_ignored).then_some(libc::SIGHUP)
}

#[cfg(not(unix))]
fn hang_up() -> Option<c_int> {
    None
}
