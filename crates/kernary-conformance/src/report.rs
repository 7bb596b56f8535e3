//! What a run, a build or a replay found.

use std::fmt;

/// What became of one case on one kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Verdict {
    /// Every check held.
    Passed,
    /// What was wrong.
    Failed(String),
    /// Why nothing ran. The suite says this only where a refusal is allowed.
    Unsupported(String),
    /// A replayed case ran, but its file records nothing to compare with.
    Unchecked,
}

/// One line of a [`Report`].
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The case's line, which works as a filter, or its name in a case file.
    pub case: String,
    /// The kernel, where the outcome is about one.
    pub kernel: Option<&'static str>,
    /// What became of it.
    pub verdict: Verdict,
}

impl Outcome {
    pub(crate) fn new(case: impl ToString, kernel: Option<&'static str>, verdict: Verdict) -> Self {
        Self { case: case.to_string(), kernel, verdict }
    }

    /// Whether the verdict is [`Verdict::Failed`].
    pub fn is_failure(&self) -> bool {
        matches!(self.verdict, Verdict::Failed(_))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (word, detail) = match &self.verdict {
            Verdict::Passed => ("ok", None),
            Verdict::Failed(why) => ("FAILED", Some(why.as_str())),
            Verdict::Unsupported(why) => ("unsupported", Some(why.as_str())),
            Verdict::Unchecked => ("unchecked", Some("it ran, but has no recorded outputs")),
        };
        write!(f, "{word} {}", self.case)?;
        match (self.kernel, detail) {
            (Some(kernel), Some(detail)) => write!(f, "\n    {kernel}: {detail}"),
            (Some(kernel), None) => write!(f, " ({kernel})"),
            (None, Some(detail)) => write!(f, "\n    {detail}"),
            (None, None) => Ok(()),
        }
    }
}

/// How far the work has come. It is reported on the calling thread.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// `building`, `running` or `replaying`. Each stage counts from 0.
    pub stage: &'static str,
    /// The steps of this stage that have finished.
    pub done: usize,
    /// All the steps of this stage.
    pub total: usize,
    /// What the last step adds to the report.
    pub outcomes: &'a [Outcome],
}

/// Every outcome, in order. It displays as one line of counts.
#[derive(Clone, Debug, Default)]
pub struct Report {
    pub(crate) outcomes: Vec<Outcome>,
}

impl Report {
    /// Every outcome.
    pub fn outcomes(&self) -> &[Outcome] {
        &self.outcomes
    }

    /// The outcomes that failed.
    pub fn failures(&self) -> impl Iterator<Item = &Outcome> {
        self.outcomes.iter().filter(|outcome| outcome.is_failure())
    }

    /// How many passed.
    pub fn passed(&self) -> usize {
        self.count(|verdict| *verdict == Verdict::Passed)
    }

    /// How many failed.
    pub fn failed(&self) -> usize {
        self.failures().count()
    }

    /// How many could not run on the device.
    pub fn unsupported(&self) -> usize {
        self.count(|verdict| matches!(verdict, Verdict::Unsupported(_)))
    }

    /// Whether nothing failed.
    pub fn is_success(&self) -> bool {
        self.failed() == 0
    }

    fn count(&self, matches: impl Fn(&Verdict) -> bool) -> usize {
        self.outcomes.iter().filter(|outcome| matches(&outcome.verdict)).count()
    }
}

impl fmt::Display for Report {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} passed, {} failed, {} unsupported", self.passed(), self.failed(), self.unsupported())?;
        match self.count(|verdict| *verdict == Verdict::Unchecked) {
            0 => Ok(()),
            unchecked => write!(f, ", {unchecked} with no recorded outputs"),
        }
    }
}
