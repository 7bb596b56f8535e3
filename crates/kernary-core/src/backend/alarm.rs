//! Ending the waits for a queue whose work may never finish, as a collective does not when another rank has died.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, Instant};

use crate::{Error, Result};

/// A wait polls without a pause for this long, and then with naps, which make it at most a few percent longer.
const SPIN: Duration = Duration::from_millis(5);
const NAP: Duration = Duration::from_micros(50);

/// A place in a queue.
#[doc(hidden)]
pub trait Mark: Send {
    /// Whether the work before it has finished. Never waits.
    fn is_reached(&self) -> Result<bool>;
}

/// A vendor's wait cannot be interrupted, so a queue whose alarm is armed is polled instead.
#[doc(hidden)]
#[derive(Debug, Default)]
pub struct Alarm {
    is_armed: AtomicBool,
    error: OnceLock<Error>,
}

impl Alarm {
    /// Says that from now on the queue may hold work that never finishes.
    pub fn arm(&self) {
        self.is_armed.store(true, Ordering::Release);
    }

    /// Whether the queue must be waited for with [`wait_for`](Self::wait_for).
    pub fn is_armed(&self) -> bool {
        self.is_armed.load(Ordering::Acquire)
    }

    /// Fails every wait for good, since the work behind a failed collective runs on whatever that left.
    pub fn raise(&self, error: Error) {
        self.error.get_or_init(|| error);
    }

    /// The error that was raised first, if any.
    pub fn check(&self) -> Result<()> {
        self.error.get().cloned().map_or(Ok(()), Err)
    }

    /// Waits until `mark` is reached or the alarm is raised.
    pub fn wait_for(&self, mark: &dyn Mark) -> Result<()> {
        let start = Instant::now();
        while !mark.is_reached()? {
            self.check()?;
            if start.elapsed() < SPIN { thread::yield_now() } else { thread::sleep(NAP) }
        }
        self.check()
    }
}
