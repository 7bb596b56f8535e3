//! How much of the suite runs.

use std::fmt;
use std::str::FromStr;

use kernary_core::Error;

/// A set of cases.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub enum Tier {
    /// Small cases: a few seconds on two cores, and fit for a sanitizer. A formula's kernel that a hand-written one
    /// shadows gets only a sample of them.
    Quick,
    /// The quick cases, and the sizes at which kernels change variant.
    Full,
    /// Only the cases of over 2³¹ elements. They need up to 61 GB on the device.
    Huge,
    /// Random shapes, strides, offsets, dtypes and options, some of them invalid. A run must also refuse whatever
    /// a query refuses, and then touch nothing. A seed gives the same cases on every device, within a release.
    Drawn {
        /// Picks the cases.
        seed: u32,
        /// How many of each op, from 1 to 10,000.
        draws: u32,
    },
}

impl Tier {
    /// Every tier of written cases.
    pub const ALL: &[Self] = &[Self::Quick, Self::Full, Self::Huge];

    /// `quick`, `full`, `huge` or `drawn`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Quick => "quick",
            Self::Full => "full",
            Self::Huge => "huge",
            Self::Drawn { .. } => "drawn",
        }
    }

    pub(crate) fn includes(self, case: Self) -> bool {
        case == self || (self, case) == (Self::Full, Self::Quick)
    }
}

impl fmt::Display for Tier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(self.name())
    }
}

impl FromStr for Tier {
    type Err = Error;

    fn from_str(name: &str) -> Result<Self, Error> {
        Self::ALL.iter().copied().find(|tier| tier.name() == name).ok_or_else(|| {
            Error::invalid("conformance", format!("the tier is {name:?}, but must be quick, full or huge"))
        })
    }
}
