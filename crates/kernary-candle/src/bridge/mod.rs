//! Runs kernary's calls on candle's memory and streams. All of the crate's unsafe code is here.
//!
//! `backend` picks the device and launches, `loan` turns tensors into views, `launch` fills an op's slots,
//! and `graph` puts a result into candle's autograd.
#![allow(unsafe_code, reason = "another library's addresses become views")]

mod backend;
#[cfg(feature = "cuda")]
mod cuda;
mod graph;
mod launch;
mod loan;
mod resident;

pub(crate) use backend::Backend;
pub use backend::synchronize;
pub(crate) use graph::{record, require_constant};
pub(crate) use launch::Launch;
pub(crate) use loan::Arg;
pub(crate) use resident::Resident;

/// An error in the form of kernary's own.
pub(crate) fn invalid(op: &'static str, message: impl Into<String>) -> candle_core::Error {
    candle_core::Error::wrap(kernary::Error::invalid(op, message))
}
