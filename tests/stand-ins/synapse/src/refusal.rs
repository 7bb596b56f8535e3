//! Why a call fails.

use crate::abi::Status;

pub type Result<T = ()> = std::result::Result<T, Refusal>;

#[derive(Debug)]
pub struct Refusal {
    pub status: Status,
    pub reason: String,
    /// A correct caller could have avoided it.
    pub is_misuse: bool,
}

impl Status {
    pub fn misuse(self, reason: impl Into<String>) -> Refusal {
        Refusal { status: self, reason: reason.into(), is_misuse: true }
    }

    pub fn mishap(self, reason: impl Into<String>) -> Refusal {
        Refusal { is_misuse: false, ..self.misuse(reason) }
    }
}

/// Returns a misuse with the given status, or else `Fail`, unless the condition holds.
macro_rules! require {
    ($condition:expr, $status:ident, $($reason:tt)+) => {
        if !$condition {
            return Err($crate::abi::Status::$status.misuse(format!($($reason)+)));
        }
    };
    ($condition:expr, $($reason:tt)+) => { require!($condition, Fail, $($reason)+) };
}
pub(crate) use require;
