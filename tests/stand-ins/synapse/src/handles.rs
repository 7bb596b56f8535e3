//! Objects that the caller holds by handle.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::abi::{Handle, Status};
use crate::refusal::{Refusal, Result};

/// A number that nothing else has had, so that a stale handle or one of another kind matches no object.
pub fn unique() -> Handle {
    static NEXT: AtomicUsize = AtomicUsize::new(0x1000);
    NEXT.fetch_add(8, Ordering::Relaxed)
}

pub struct Table<T> {
    pub kind: &'static str,
    status: Status,
    pub objects: BTreeMap<Handle, T>,
}

impl<T> Table<T> {
    /// An unknown handle is refused with `status`.
    pub fn new(kind: &'static str, status: Status) -> Self {
        Self { kind, status, objects: BTreeMap::new() }
    }

    pub fn add(&mut self, object: T) -> Handle {
        let handle = unique();
        self.objects.insert(handle, object);
        handle
    }

    pub fn get(&self, handle: Handle) -> Result<&T> {
        self.objects.get(&handle).ok_or_else(|| self.unknown(handle))
    }

    pub fn get_mut(&mut self, handle: Handle) -> Result<&mut T> {
        self.get(handle)?;
        Ok(self.objects.get_mut(&handle).expect("it was just found"))
    }

    pub fn remove(&mut self, handle: Handle) -> Result<T> {
        self.objects.remove(&handle).ok_or_else(|| self.unknown(handle))
    }

    pub fn census(&self) -> (&'static str, usize) {
        (self.kind, self.objects.len())
    }

    fn unknown(&self, handle: Handle) -> Refusal {
        self.status.misuse(format!("{} {handle:#x} was destroyed, or never existed", self.kind))
    }
}
