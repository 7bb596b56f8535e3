//! Failures, and HIP's numbers for them.

use std::ffi::c_int;

/// A status of HIP, hipRTC, rocBLAS or RCCL, all of which take 0 for success.
pub(crate) type Status = c_int;

pub(crate) const INVALID_VALUE: Status = 1;
pub(crate) const OUT_OF_MEMORY: Status = 2;
pub(crate) const INVALID_CONFIGURATION: Status = 9;
pub(crate) const NO_DEVICE: Status = 100;
pub(crate) const INVALID_DEVICE: Status = 101;
pub(crate) const INVALID_IMAGE: Status = 200;
pub(crate) const NO_BINARY_FOR_GPU: Status = 209;
pub(crate) const OPERATING_SYSTEM: Status = 304;
pub(crate) const INVALID_HANDLE: Status = 400;
pub(crate) const ILLEGAL_STATE: Status = 401;
pub(crate) const NOT_FOUND: Status = 500;
pub(crate) const NOT_READY: Status = 600;
pub(crate) const ILLEGAL_ADDRESS: Status = 700;
pub(crate) const LAUNCH_TIMEOUT: Status = 702;
pub(crate) const LAUNCH_FAILURE: Status = 719;
pub(crate) const NOT_SUPPORTED: Status = 801;
pub(crate) const CAPTURE_UNSUPPORTED: Status = 900;
pub(crate) const CAPTURE_INVALIDATED: Status = 901;
pub(crate) const CAPTURE_WRONG_THREAD: Status = 908;

#[derive(Clone, Debug)]
pub(crate) struct Failure {
    pub status: Status,
    /// What exactly was wrong, which the real libraries do not say.
    pub detail: String,
}

pub(crate) type Result<T = ()> = std::result::Result<T, Failure>;

impl Failure {
    /// The same failure under another library's status.
    pub fn renumbered(self, status: Status) -> Self {
        Self { status, ..self }
    }
}

/// Returns a [`Failure`] of a status and a formatted detail.
macro_rules! refuse {
    ($status:expr, $($detail:tt)+) => {
        return Err($crate::status::Failure { status: $status, detail: format!($($detail)+) })
    };
}

/// Refuses unless a condition holds.
macro_rules! require {
    ($condition:expr, $($failure:tt)+) => {
        if !$condition {
            $crate::status::refuse!($($failure)+);
        }
    };
}
pub(crate) use {refuse, require};
