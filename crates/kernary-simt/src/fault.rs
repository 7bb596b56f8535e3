//! The host's side of `fault.h`.

use std::sync::atomic::{AtomicI64, AtomicU32, AtomicU64, Ordering};

use kernary_core::{Fault, FaultKind};

/// Where kernels report bad data. It lives, zeroed at first, in host memory that the device maps.
#[repr(C)]
#[derive(Default)]
pub struct FaultRecord {
    claimed: AtomicU32,
    kind: AtomicU32,
    row: AtomicU64,
    found: AtomicI64,
    limit: AtomicI64,
}

impl FaultRecord {
    /// The fault that has been reported, if any, which makes room for the next.
    pub fn take(&self) -> Option<Fault> {
        let kind = FaultKind::from_code(self.kind.swap(0, Ordering::Acquire))?;
        let [found, limit] = [&self.found, &self.limit].map(|field| field.load(Ordering::Relaxed));
        let fault = Fault::new(kind, self.row.load(Ordering::Relaxed), found, limit);
        self.claimed.store(0, Ordering::Release);
        Some(fault)
    }
}
