//! The one error type.

use std::borrow::Cow;
use std::fmt;
use std::path::PathBuf;

use crate::Fault;

/// The result of anything in kernary that can fail.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why something failed. Every error but [`Error::Driver`] leaves the device usable.
///
/// ```
/// use kernary::{Error, ops::RmsNorm};
///
/// let dev = kernary::best()?;
/// let (x, mut y) = (dev.upload(&[1.0f32; 4], &[1, 4])?, dev.upload(&[0.0f32; 3], &[1, 3])?);
/// let error = dev.run(RmsNorm::new(&x, &mut y)).unwrap_err();
/// assert!(matches!(error, Error::Invalid { op: "rms_norm", .. }));
/// # Ok::<(), kernary::Error>(())
/// ```
#[derive(Clone, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The arguments are wrong on every backend.
    #[error("{op}: {message}")]
    #[non_exhaustive]
    Invalid {
        /// The op or function that was called.
        op: &'static str,
        /// The argument, what was found and what is needed.
        message: String,
    },
    /// The arguments are valid, but no kernel of this device takes them.
    #[error("{op} is unsupported on {device}: {}", explain(refusals))]
    #[non_exhaustive]
    Unsupported {
        /// The op that was called.
        op: &'static str,
        /// The name of the device or target.
        device: String,
        /// Each kernel's reason. Empty if there is no kernel for the op.
        refusals: Vec<Refusal>,
    },
    /// A device or a vendor library is missing or too old.
    #[error("{what} is unavailable: {reason}")]
    #[non_exhaustive]
    Unavailable {
        /// The device or library.
        what: String,
        /// Why, and what to install.
        reason: String,
    },
    /// An allocation failed.
    #[error("{device} is out of memory: cannot allocate {bytes} bytes")]
    #[non_exhaustive]
    OutOfMemory {
        /// The name of the device, or `the host`.
        device: String,
        /// The size that was asked for.
        bytes: usize,
    },
    /// The device's compiler rejected a kernel.
    #[error("{source_name} failed to compile:\n{log}")]
    #[non_exhaustive]
    Compile {
        /// The kernel's source file.
        source_name: String,
        /// What the compiler said.
        log: String,
    },
    /// A vendor library reported a failure.
    #[error("{call} failed: {message}")]
    #[non_exhaustive]
    Driver {
        /// The library's function.
        call: &'static str,
        /// Its description of the failure.
        message: String,
        /// Whether the library said that it had run out of memory.
        lacks_memory: bool,
    },
    /// A kernel met bad data, such as a label out of range.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// A file could not be read or written, or does not hold what it should.
    #[error("{}: {message}", path.display())]
    #[non_exhaustive]
    File {
        /// The file or folder.
        path: PathBuf,
        /// What is wrong with it.
        message: String,
    },
}

impl Error {
    /// An [`Error::Invalid`]. Name the argument, what was found and what is needed.
    pub fn invalid(op: &'static str, message: impl Into<String>) -> Self {
        Self::Invalid { op, message: message.into() }
    }

    /// An [`Error::Unavailable`]. Say what to install.
    pub fn unavailable(what: impl Into<String>, reason: impl Into<String>) -> Self {
        Self::Unavailable { what: what.into(), reason: reason.into() }
    }

    /// An [`Error::OutOfMemory`].
    pub fn out_of_memory(device: impl Into<String>, bytes: usize) -> Self {
        Self::OutOfMemory { device: device.into(), bytes }
    }

    /// An [`Error::Compile`].
    pub fn compile(source_name: impl Into<String>, log: impl Into<String>) -> Self {
        Self::Compile { source_name: source_name.into(), log: log.into() }
    }

    /// An [`Error::Driver`].
    pub fn driver(call: &'static str, message: impl Into<String>) -> Self {
        Self::vendor(call, message, false)
    }

    /// An [`Error::Driver`] from a status that may be the library's own for a lack of memory.
    pub fn vendor(call: &'static str, message: impl Into<String>, lacks_memory: bool) -> Self {
        Self::Driver { call, message: message.into(), lacks_memory }
    }

    /// An [`Error::File`].
    pub fn file(path: impl Into<PathBuf>, message: impl fmt::Display) -> Self {
        Self::File { path: path.into(), message: message.to_string() }
    }
}

// `unwrap` and a failing `main` print this form, so it is the readable one.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

pub(crate) fn explain(refusals: &[Refusal]) -> String {
    if refusals.is_empty() {
        return "it has no kernel for this op".into();
    }
    refusals.iter().map(Refusal::to_string).collect::<Vec<_>>().join("; ")
}

/// One kernel's reason for not taking a problem. See the example of [`Target`](crate::Target).
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Refusal {
    kernel: &'static str,
    reason: Cow<'static, str>,
    pub(crate) is_loss: bool,
}

impl Refusal {
    /// A reason that reads on from the kernel's name, such as `needs f16 or bf16, got f32`.
    pub fn new(reason: impl Into<Cow<'static, str>>) -> Self {
        Self { kernel: "", reason: reason.into(), is_loss: true }
    }

    /// For a kernel that would be no faster than the next, so that its reason is no advice.
    pub fn no_gain(reason: impl Into<Cow<'static, str>>) -> Self {
        Self { is_loss: false, ..Self::new(reason) }
    }

    pub(crate) fn by(self, kernel: &'static str) -> Self {
        Self { kernel, ..self }
    }

    /// The kernel that refused.
    pub fn kernel(&self) -> &'static str {
        self.kernel
    }

    /// What the kernel needs.
    pub fn reason(&self) -> &str {
        &self.reason
    }
}

impl fmt::Display for Refusal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}", self.kernel, self.reason)
    }
}
