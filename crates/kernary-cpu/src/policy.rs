//! What a policy sets on the CPU.

use kernary_core::Result;
use kernary_core::backend::{PolicyDefaults, cannot_apply};
use kernary_core::policy::{Overrides, Policy};

use crate::NAME;
use crate::simd::Isa;
use crate::threads::Threads;

const SIMD: &str = "simd";
const THREADS: &str = "threads";
/// More than any processor has, so a larger number is a slip.
const MOST_THREADS: usize = 4096;

pub(crate) fn resolve(overrides: &Overrides) -> Result<Policy> {
    let why_simd =
        "The best that this processor has, found at run time. Nothing is built with -march=native.";
    let why_threads = "As many as the caller's rayon pool has, or under PyTorch as torch uses, so that the \
                       program's own limit holds.";
    PolicyDefaults::new(NAME)
        .word(SIMD, Isa::best().name(), Isa::NAMES, why_simd)
        .count(THREADS, "auto", 1..=MOST_THREADS, why_threads)
        .usual_collective()
        .first_use_check()
        .resolve(overrides)
}

pub(crate) fn isa(policy: &Policy) -> Result<Isa> {
    let setting = policy.get(SIMD).expect("`resolve` lists it");
    Isa::all().find(|isa| setting.value().as_word() == Some(isa.name())).ok_or_else(|| {
        cannot_apply(setting, format_args!("the best that this processor has is `{}`", Isa::best().name()))
    })
}

pub(crate) fn threads(policy: &Policy) -> Result<Threads> {
    let setting = policy.get(THREADS).expect("`resolve` lists it");
    let Some(count) = setting.value().as_count() else { return Ok(Threads::Callers) };
    Threads::own(count)
        .map_err(|error| cannot_apply(setting, format_args!("they cannot be started: {error}")))
}
