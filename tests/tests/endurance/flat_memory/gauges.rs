//! How much memory is in use.

use std::alloc::{GlobalAlloc, Layout, System};
use std::ffi::c_int;
use std::fs;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};

use kernary::backend::Library;
use kernary::{Device, Error};

use crate::runner::Fallible;

/// Counts the bytes that Rust holds. Unlike the resident size, that shows a leak of a few bytes a call.
struct Counting(AtomicI64);

#[global_allocator]
static HEAP: Counting = Counting(AtomicI64::new(0));

impl Counting {
    fn count(&self, block: *mut u8, layout: Layout) -> *mut u8 {
        self.0.fetch_add(if block.is_null() { 0 } else { layout.size() as i64 }, Relaxed);
        block
    }
}

// SAFETY: the system's allocator does the work.
#[allow(unsafe_op_in_unsafe_fn, reason = "each method has the contract of the one that it calls")]
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        self.count(System.alloc(layout), layout)
    }

    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        self.count(System.alloc_zeroed(layout), layout)
    }

    unsafe fn dealloc(&self, block: *mut u8, layout: Layout) {
        self.0.fetch_sub(layout.size() as i64, Relaxed);
        System.dealloc(block, layout);
    }
}

pub fn heap_bytes() -> i64 {
    HEAP.0.load(Relaxed)
}

/// The figure after `label` in one of Linux's tables.
pub fn kibibytes_in(path: &str, label: &str) -> Fallible<u64> {
    let table = fs::read_to_string(path)?;
    let line =
        table.lines().find_map(|line| line.strip_prefix(label)).ok_or(format!("{path} has no {label}"))?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

/// With the vendor's libraries, and without what the allocator holds for later.
pub fn resident_bytes() -> Fallible<i64> {
    // SAFETY: this releases only free memory.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
    let status = |label| kibibytes_in("/proc/self/status", label);
    // Pages of files come and go with the machine's load. Not every kernel counts them apart.
    Ok((status("RssAnon:").or_else(|_| status("VmRSS:"))? << 10) as i64)
}

/// What the vendor's driver counts as taken, with pools, modules and other processes. wgpu does not tell.
pub fn device_bytes(device: &Device) -> Fallible<Option<i64>> {
    type OfCurrent = unsafe extern "C" fn(*mut u64, *mut u64) -> c_int;
    type OfCard = unsafe extern "C" fn(u32, *mut u64, *mut u64) -> c_int;

    let maps = fs::read_to_string("/proc/self/maps")?;
    let mut mapped = maps.lines().filter_map(|line| line.find('/').map(|start| &line[start..]));
    let (files, function): (&[_], _) = match device.name().split(':').next() {
        Some("cuda") => (&["/libcuda.so"], "cuMemGetInfo_v2"),
        Some("rocm") => (&["/libamdhip64.so", "/libhip_stand_in.so"], "hipMemGetInfo"),
        Some("hpu") => (&["/libSynapse.so", "/libsynapse_stand_in.so"], "synDeviceGetMemoryInfo"),
        _ => return Ok(None),
    };
    let path =
        mapped.find(|path| files.iter().any(|file| path.contains(file))).ok_or("no driver is loaded")?;
    // SAFETY: the library is loaded already.
    let (library, mut free, mut total) = (unsafe { Library::open(path.as_ref())? }, 0, 0);
    // SAFETY: the signatures are the vendors', the device is current, and a process's one Gaudi card has id 0.
    let mut ask = || unsafe {
        match function.starts_with("syn") {
            true => library.symbol::<OfCard>(function).map(|ask| ask(0, &mut free, &mut total)),
            false => library.symbol::<OfCurrent>(function).map(|ask| ask(&mut free, &mut total)),
        }
    };
    device.accelerator().with_queue(&mut |_| match ask() {
        Ok(0) => Ok(()),
        outcome => Err(Error::driver(function, format!("{outcome:?}"))),
    })?;
    Ok(Some((total - free) as i64))
}
