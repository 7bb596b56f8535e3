//! Threads, racing processes, bad caches, exhausted memory and long runs, on the device that `KERNARY_DEVICE` names,
//! or else the CPU.
//!
//! Each scenario runs alone, in a new process of this program, which needs no other file. Arguments select the
//! scenarios whose names contain any of them.
#![allow(
    unsafe_code,
    reason = "the scenarios confine their processes, and ask drivers for their free memory"
)]

#[cfg(target_os = "linux")]
mod cache;
#[cfg(target_os = "linux")]
mod flat_memory;
#[cfg(target_os = "linux")]
mod model;
#[cfg(target_os = "linux")]
mod out_of_memory;
#[cfg(target_os = "linux")]
mod runner;
#[cfg(target_os = "linux")]
mod subject;
#[cfg(target_os = "linux")]
mod threads;

#[cfg(target_os = "linux")]
fn main() -> std::process::ExitCode {
    runner::main(&[
        ("first result", cache::first_result),
        ("cache: eight processes", cache::eight_processes),
        ("cache: damaged", cache::damaged),
        ("cache: read-only", cache::read_only),
        ("cache: full disk", cache::full_disk),
        ("cache: file size limit", cache::file_size_limit),
        ("threads", threads::eight_threads),
        ("out of memory: each allocation", out_of_memory::each_allocation),
        ("out of memory: full device", out_of_memory::full_device),
        ("flat memory: changing shapes", flat_memory::changing_shapes),
        ("flat memory: changing lists", flat_memory::changing_lists),
        ("flat memory: opening again", flat_memory::opening_again),
    ])
}

#[cfg(not(target_os = "linux"))]
fn main() {
    println!("skipped every endurance scenario: they need Linux");
}
