//! Selects the stand-in for Synapse, and reads its counters from within [`StandIn::run`].
#![allow(dead_code, reason = "each test program uses a part")]
#![allow(unsafe_code, reason = "the stand-in's probes are C functions")]

use std::collections::BTreeMap;
use std::ffi::{CStr, CString, c_char, c_int};

use kernary_core::backend::Library;
use kernary_core::{c_functions, env};
pub use stand_in_setup::StandIn;
use stand_in_setup::synapse;

pub fn gaudi2() -> StandIn {
    synapse::stand_in("gaudi2")
}

pub fn gaudi3() -> StandIn {
    synapse::stand_in("gaudi3")
}

pub fn each_card() -> impl Iterator<Item = StandIn> {
    synapse::TARGETS.iter().copied().map(synapse::stand_in)
}

/// What a caller of Synapse can hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Handle {
    Device,
    DeviceMemory,
    HostMemory,
    Mapping,
    Stream,
    Event,
    Graph,
    Section,
    Tensor,
    Recipe,
}

c_functions!(Probes {
    fn kernary_stand_in_counters() -> *const c_char;
    fn kernary_stand_in_fail(*const c_char, u64, c_int) -> ();
});

fn probes() -> Probes {
    let folder = env::library_path().into_iter().next().expect("this runs within `StandIn::run`");
    // SAFETY: the stand-in does nothing as it loads, and these are its functions' signatures.
    unsafe { Probes::load(&Library::open(&folder.join("libSynapse.so")).unwrap()).unwrap() }
}

fn counters(group: &str) -> BTreeMap<String, u64> {
    // SAFETY: the text is a C string that lasts until this thread asks again.
    let text = unsafe { CStr::from_ptr((probes().kernary_stand_in_counters)()) }.to_str().unwrap();
    let lines = text.lines().filter_map(|line| line.strip_prefix(group)?.trim_start().split_once(' '));
    lines.map(|(name, count)| (name.into(), count.parse().unwrap())).collect()
}

/// How often a function of Synapse has been called.
pub fn count(function: &str) -> u64 {
    counters("calls").get(function).copied().unwrap_or(0)
}

/// The functions that have been called.
pub fn called() -> Vec<String> {
    counters("calls").into_keys().collect()
}

/// The names of the kernels that have been compiled.
pub fn kernels() -> Vec<String> {
    counters("kernels").into_keys().collect()
}

pub fn live(handle: Handle) -> u64 {
    counters("live")[&format!("{handle:?}")]
}

/// The kinds of handle of which some are alive, and how many.
pub fn leaks() -> Vec<(String, u64)> {
    counters("live").into_iter().filter(|&(_, count)| count > 0).collect()
}

/// How many calls broke a rule. Each has been explained on the standard error.
pub fn violations() -> u64 {
    counters("misuses")["all"]
}

/// The `nth` call of `function` from now does nothing and returns `status`, even if that is success.
pub fn fail(function: &str, nth: u64, status: c_int) {
    let function = CString::new(function).unwrap();
    // SAFETY: the name is a C string.
    unsafe { (probes().kernary_stand_in_fail)(function.as_ptr(), nth, status) }
}
