//! The answer to a query.

use std::fmt;
use std::time::Duration;

use crate::Refusal;
use crate::assessment::Assessment;

/// The answer to a capability query. See the example of [`Target`](crate::Target).
#[derive(Clone, Debug)]
pub struct Support {
    pub(crate) accepted: Vec<&'static str>,
    pub(crate) refusals: Vec<Refusal>,
    pub(crate) steps: Vec<&'static str>,
    pub(crate) assessment: Option<Assessment>,
    pub(crate) evidence: Evidence,
}

/// How good a kernel is for a problem. A better grade compares as greater.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Grade {
    /// Right, but several times slower than the device could be.
    LastResort,
    /// General code, which has not been tuned for this device and such problems.
    Portable,
    /// The vendor's own, or tuned on this architecture.
    Tuned,
}

/// The most that has been seen of an architecture's kernels. More compares as greater.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[non_exhaustive]
pub enum Evidence {
    /// They have only been compiled.
    #[default]
    Compiled,
    /// They pass the tests on an imitation of the device.
    StandIn,
    /// They pass the tests on such a device.
    Hardware,
}

impl Grade {
    /// `tuned`, `portable` or `last-resort`.
    pub fn name(self) -> &'static str {
        match self {
            Self::LastResort => "last-resort",
            Self::Portable => "portable",
            Self::Tuned => "tuned",
        }
    }
}

impl Evidence {
    /// `hardware`, `stand-in` or `compiled`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Compiled => "compiled",
            Self::StandIn => "stand-in",
            Self::Hardware => "hardware",
        }
    }
}

impl Support {
    /// The kernel that would run.
    pub fn kernel(&self) -> Option<&'static str> {
        self.accepted.first().copied()
    }

    /// If that is a [`Program`](crate::Program), the kernel of each of its steps, in order. Otherwise none.
    pub fn steps(&self) -> &[&'static str] {
        &self.steps
    }

    /// Every kernel that accepts, best first.
    pub fn accepted(&self) -> &[&'static str] {
        &self.accepted
    }

    /// Why each of the op's other kernels refuses.
    pub fn refusals(&self) -> &[Refusal] {
        &self.refusals
    }

    /// How good the kernel is for this problem. A program has the grade of its worst step that does much of the work.
    pub fn grade(&self) -> Option<Grade> {
        self.assessment.as_ref().map(|assessment| assessment.grade)
    }

    /// Unless the kernel is tuned: what holds it back, and what each better kernel needs.
    pub fn advice(&self) -> &[String] {
        self.assessment.as_ref().map_or(&[], |assessment| &assessment.advice)
    }

    /// The device's time for the call, from its bytes and operations. There is none for a last resort, or where the
    /// device's rates are unknown.
    pub fn estimate(&self) -> Option<Duration> {
        self.assessment.as_ref()?.estimate()
    }

    /// What has been seen of the kernel on this architecture.
    pub fn evidence(&self) -> Evidence {
        self.evidence
    }
}

/// The kernel's name. With `{:#}`, the rest of the answer too.
impl fmt::Display for Support {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((kernel, grade)) = self.kernel().zip(self.grade()) else {
            return write!(f, "unsupported: {}", crate::error::explain(&self.refusals));
        };
        f.write_str(kernel)?;
        if !f.alternate() {
            return Ok(());
        }
        write!(f, ": {grade}, {}", self.evidence)?;
        self.estimate().iter().try_for_each(|time| write!(f, ", about {time:.1?}"))?;
        self.advice().iter().try_for_each(|advice| write!(f, "\n  {advice}"))
    }
}

impl fmt::Display for Grade {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(if *self == Self::LastResort { "a last resort" } else { self.name() })
    }
}

impl fmt::Display for Evidence {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Compiled => "only compiled",
            Self::StandIn => "run on a stand-in",
            Self::Hardware => "run on hardware",
        })
    }
}
