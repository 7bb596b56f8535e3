//! The conformance suite and case files of kernary.
//!
//! [`run`] holds every kernel of a device to an f64 oracle of its op, on seeded cases. Around each call it
//! checks what a comparison of results would miss: guard bytes in every gap, outputs and scratch that start
//! as NaN, unchanged inputs, the same bits from a second run and from a graph replay, and the fault that bad
//! data must raise. A new backend needs nothing else:
//!
//! ```
//! use kernary_conformance::{Tier, run};
//!
//! let device = kernary_cpu::open()?;
//! let report = run(&device, Tier::Quick, "swiglu bf16", |_| {})?;
//! assert!(report.is_success(), "{report}");
//! # Ok::<(), kernary_core::Error>(())
//! ```
//!
//! [`run_partial`] does the same for a backend that lacks some ops, dtypes or options.
//! [`Tier::Drawn`] replaces the written cases with random ones.
//! [`compile`] and [`support`] put the same cases to a target with no device. [`replay`] runs a case file,
//! which holds another library's answers or, from [`save_failures`], the cases that failed here.

mod agreement;
mod approx;
mod arena;
mod array;
mod case;
mod case_file;
mod declared;
mod draw;
#[doc(hidden)]
pub mod first_use;
mod format;
mod ops;
mod oracle;
mod report;
mod spec;
mod suite;
mod support;
#[cfg(test)]
mod tests;
mod tier;
mod trial;

pub use case_file::{replay, save_failures};
pub use report::{Outcome, Progress, Report, Verdict};
#[doc(hidden)]
pub use suite::run_sample;
pub use suite::{compile, run, run_partial};
pub use support::{OpSupport, support};
pub use tier::Tier;
