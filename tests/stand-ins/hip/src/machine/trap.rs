//! Turns a kernel's fault or endless loop into an error.

use std::ffi::{c_int, c_void};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicI32, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;
use std::{io, mem, ptr};

use libc::{SIGBUS, SIGFPE, SIGILL, SIGSEGV, SIGVTALRM};

use super::fiber;
use crate::status::{
    Failure, ILLEGAL_ADDRESS, LAUNCH_FAILURE, LAUNCH_TIMEOUT, OPERATING_SYSTEM, Result, require,
};

const SIGNALS: [c_int; 5] = [SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGVTALRM];

/// What handled each of the signals before.
static EARLIER: OnceLock<[libc::sigaction; 5]> = OnceLock::new();
/// The signal that ended the launch, or 0, and the address that it named.
static CAUGHT: AtomicI32 = AtomicI32::new(0);
static ADDRESS: AtomicUsize = AtomicUsize::new(0);
static HAS_ADVANCED: AtomicBool = AtomicBool::new(false);

/// While this lives, traps are caught, and so is a whole period of this thread's CPU time with no `reset`.
pub(super) struct Watchdog(libc::timer_t);

impl Watchdog {
    pub fn start(period: Duration) -> Result<Self> {
        EARLIER.get_or_init(|| SIGNALS.map(install));
        CAUGHT.store(0, Relaxed);
        let period = libc::timespec { tv_sec: period.as_secs() as _, tv_nsec: period.subsec_nanos().into() };
        let mut timer = ptr::null_mut();
        // SAFETY: zeros are a valid event, and every pointer is to a live value.
        unsafe {
            let mut event: libc::sigevent = mem::zeroed();
            event.sigev_notify = libc::SIGEV_THREAD_ID;
            event.sigev_signo = SIGVTALRM;
            event.sigev_notify_thread_id = libc::gettid();
            let status = libc::timer_create(libc::CLOCK_THREAD_CPUTIME_ID, &mut event, &mut timer);
            require!(status == 0, OPERATING_SYSTEM, "there is no timer: {}", io::Error::last_os_error());
            libc::timer_settime(
                timer,
                0,
                &libc::itimerspec { it_interval: period, it_value: period },
                ptr::null_mut(),
            );
        }
        Ok(Self(timer))
    }

    pub fn reset(&self) {
        HAS_ADVANCED.store(true, Relaxed);
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        // SAFETY: this owns the timer.
        unsafe { libc::timer_delete(self.0) };
    }
}

/// What has ended the launch, if anything, said of the thread that ran last.
#[inline]
pub(super) fn caught(thread: usize) -> Option<Failure> {
    let (status, what) = match CAUGHT.load(Relaxed) {
        0 => return None,
        SIGVTALRM => (LAUNCH_TIMEOUT, "ran for longer than HIP_STAND_IN_TIMEOUT_MS".into()),
        SIGFPE => (LAUNCH_FAILURE, "divided an integer by zero".into()),
        SIGILL => (LAUNCH_FAILURE, "made a misaligned access, or trapped".into()),
        _ => (ILLEGAL_ADDRESS, format!("touched {:#x}, which is not its device's", ADDRESS.load(Relaxed))),
    };
    Some(Failure { status, detail: format!("thread {thread} {what}") })
}

fn install(signal: c_int) -> libc::sigaction {
    // SAFETY: zeros are a valid action, and the handler has the signature that SA_SIGINFO asks for.
    unsafe {
        let (mut action, mut earlier): (libc::sigaction, _) = (mem::zeroed(), mem::zeroed());
        action.sa_sigaction = handle as *const () as usize;
        action.sa_flags = libc::SA_SIGINFO | libc::SA_ONSTACK | libc::SA_RESTART;
        libc::sigaction(signal, &action, &mut earlier);
        earlier
    }
}

unsafe extern "C" fn handle(signal: c_int, info: *mut libc::siginfo_t, context: *mut c_void) {
    if signal == SIGVTALRM && HAS_ADVANCED.swap(false, Relaxed) {
        return;
    }
    // SAFETY: the system passes both structures, and `sigaction` may be called in a handler.
    unsafe {
        // A tick that finds the scheduler running is noticed at its next switch.
        if fiber::abandon(&mut *context.cast()) || signal == SIGVTALRM {
            ADDRESS.store((*info).si_addr() as usize, Relaxed);
            CAUGHT.store(signal, Relaxed);
        } else if let Some((earlier, at)) = EARLIER.get().zip(SIGNALS.iter().position(|&s| s == signal)) {
            // The fault is the program's own. It comes again, and goes where it would have gone.
            libc::sigaction(signal, &earlier[at], ptr::null_mut());
        }
    }
}
