//! The check on first use, and its verdicts on disk.

use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use kernary_conformance::first_use;
use kernary_core::probation::{Examiner, Flaw};
use rayon::ThreadPoolBuilder;

use crate::backend::{DeviceInfo, DiskCache, Problem};
use crate::{Device, Error, Result};

/// For the oracle, and on the CPU for the kernel too.
const THREADS: usize = 4;

/// Checks kernels on another instance of their device, so that it neither waits for the user's queue nor takes its faults.
pub(super) struct OnDevice {
    open: Box<dyn Fn() -> Result<Device> + Send + Sync>,
    idle: Mutex<Option<Device>>,
    verdicts: DiskCache,
    /// All but the variant that a verdict depends on: the release, device, driver, compiler, flags and bundles.
    circumstances: String,
}

impl OnDevice {
    pub fn new(device: &Device, open: impl Fn() -> Result<Device> + Send + Sync + 'static) -> Self {
        let (DeviceInfo { name, model, architecture, details, .. }, policy) =
            (device.info(), device.target().policy());
        let settings =
            Vec::from_iter(policy.settings().iter().map(|setting| (setting.key(), setting.value())));
        let (release, bundles) = (env!("CARGO_PKG_VERSION"), crate::bundle::checksums());
        Self {
            open: Box::new(open),
            idle: Mutex::default(),
            verdicts: DiskCache::for_backend(policy.backend()),
            circumstances: format!(
                "verdict of {release} on {name} {model} {architecture} {details:?} {settings:?} {bundles:?}"
            ),
        }
    }

    fn idle(&self) -> MutexGuard<'_, Option<Device>> {
        self.idle.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn run(&self, problem: &Problem, kernel: &str) -> Result<Flaw> {
        let idle = self.idle().take();
        let device = idle.map_or_else(&self.open, Ok).map_err(|error| match error {
            // That says nothing against the kernel.
            Error::Driver { lacks_memory: false, .. } | Error::Compile { .. } => {
                unavailable("a device", error)
            }
            error => error,
        })?;
        let started = Instant::now();
        let examine = || {
            // The program may yet set up the global pool.
            let pool = ThreadPoolBuilder::new().num_threads(THREADS).build();
            pool.map_err(|error| unavailable("a thread", error))?
                .install(|| first_use::examine(&device, problem, kernel))
        };
        // A worker of the program's own pool would run other jobs while it waited for ours, under the caller's locks.
        let flaw = thread::scope(|scope| {
            let thread = thread::Builder::new().spawn_scoped(scope, examine);
            let joined = thread.map_err(|error| unavailable("a thread", error))?.join();
            joined.unwrap_or_else(|_| Err(unavailable("a result", format!("it panicked on {kernel}"))))
        })?;
        log::debug!("{}: checked {kernel} in {:.0?}", device.name(), started.elapsed());
        // This gives back the memory.
        device.synchronize()?;
        let _surplus = self.idle().replace(device);
        Ok(flaw)
    }
}

fn unavailable(what: &str, reason: impl ToString) -> Error {
    Error::unavailable(format!("{what} for the check on first use"), reason.to_string())
}

/// A pass is stored as no text.
fn flaw(stored: &[u8]) -> Flaw {
    (!stored.is_empty()).then(|| String::from_utf8_lossy(stored).into())
}

impl Examiner for OnDevice {
    fn recall(&self, variant: &str) -> Option<Flaw> {
        self.verdicts.get(&[&self.circumstances, variant]).as_deref().map(flaw)
    }

    fn examine(&self, problem: &Problem, kernel: &'static str, variant: &str) -> Result<Flaw> {
        let run = || Ok(self.run(problem, kernel)?.unwrap_or_default().into_bytes());
        Ok(flaw(&self.verdicts.get_or_compile(&[&self.circumstances, variant], run)?))
    }
}
