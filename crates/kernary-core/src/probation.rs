//! The check on first use: a kernel that has not run on such hardware proves itself before it serves.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Mutex, MutexGuard, PoisonError};

use crate::backend::{Choice, Kernel, Problem, SlotKind, digest};
use crate::{Error, Refusal, Result};

/// What is wrong with a kernel's results, if anything.
pub type Flaw = Option<String>;

/// Runs the checks of one device, and keeps their verdicts between processes.
pub trait Examiner: Send + Sync + 'static {
    /// The verdict on a variant, if one is stored.
    fn recall(&self, variant: &str) -> Option<Flaw>;

    /// Checks the variant of `kernel` that takes `problem`. An error is no verdict.
    fn examine(&self, problem: &Problem, kernel: &'static str, variant: &str) -> Result<Flaw>;
}

/// What tells one build of a kernel from another.
pub(crate) struct Variant {
    /// Of the kernel's name and source, and the problem's dtypes and options.
    pub digest: String,
    /// Under which a failed build is remembered. In a vendor's library, it may be due to the shape.
    build: String,
}

impl Variant {
    pub fn of(kernel: &str, choice: &Choice, problem: &Problem) -> Self {
        let sources = BTreeSet::from_iter(choice.sources());
        let slots = problem.op().slots().iter().filter(|slot| problem.has(**slot)).map(|&slot| {
            let kinds = BTreeSet::from_iter(problem.operands(slot).iter().map(|operand| {
                let layout = operand.layout;
                (layout.dtype(), layout.packing(), layout.rows().is_some(), layout.is_empty())
            }));
            let choice = matches!(slot.kind(), SlotKind::Choice(_)).then(|| problem.integer(slot));
            format!("{slot}{kinds:?}{choice:?}")
        });
        let signature =
            String::from_iter(slots.chain(choice.library_version.map(|version| version.to_string())));
        let digest = digest([kernel, &signature].into_iter().chain(sources.iter().map(String::as_str)));
        let uses_library = sources.is_empty() || choice.library_version.is_some();
        Self { build: if uses_library { format!("{digest} {problem}") } else { digest.clone() }, digest }
    }
}

pub(crate) struct Probation {
    device: String,
    examiner: Box<dyn Examiner>,
    /// No lock is held during a check, so threads that race for a variant each make it.
    verdicts: Mutex<Verdicts>,
}

#[derive(Default)]
struct Verdicts {
    by_variant: HashMap<String, Flaw>,
    dismissals: usize,
    warned_of: HashSet<&'static str>,
}

impl Probation {
    pub fn new(device: &str, examiner: impl Examiner) -> Self {
        Self { device: device.into(), examiner: Box::new(examiner), verdicts: Mutex::default() }
    }

    fn verdicts(&self) -> MutexGuard<'_, Verdicts> {
        self.verdicts.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// It grows whenever a variant steps aside.
    pub fn dismissals(&self) -> usize {
        self.verdicts().dismissals
    }

    /// Refuses for a variant that has stepped aside, here or in an earlier process.
    pub fn require_standing(&self, kernel: &'static str, variant: &Variant) -> Result<(), Refusal> {
        let known = |key: &str| self.verdicts().by_variant.get(key).cloned();
        let recalled = || {
            let flaw = self.examiner.recall(&variant.digest)?;
            self.note(kernel, &variant.digest, flaw.clone());
            flaw
        };
        let flaw =
            known(&variant.build).flatten().or_else(|| known(&variant.digest).unwrap_or_else(recalled));
        flaw.map_or(Ok(()), |flaw| Err(Refusal::new(stepped_aside(&flaw))))
    }

    /// Builds a kernel and has it checked. If it steps aside, this fails and `dismissals` has grown.
    pub fn admit(
        &self,
        kernel: &'static str,
        choice: Choice,
        problem: &Problem,
        variant: &Variant,
        is_capturing: impl FnOnce() -> bool,
    ) -> Result<Box<dyn Kernel>> {
        // Neither failure is stored, since it may come from a full disk.
        let dismiss = |key: &str, error: &Error| {
            if matches!(error, Error::Compile { .. } | Error::Driver { lacks_memory: false, .. }) {
                self.note(kernel, key, Some(error.to_string()));
            }
        };
        let built = choice.build().inspect_err(|error| dismiss(&variant.build, error))?;
        if self.verdicts().by_variant.get(&variant.digest) == Some(&None) {
            return Ok(built);
        }
        if is_capturing() {
            return Err(problem.invalid(format!(
                "{kernel} has yet to be checked on {}, which cannot be done during a graph's capture; run the call \
                 once before capturing, as a warm-up",
                self.device
            )));
        }
        let examined = self.examiner.examine(problem, kernel, &variant.digest);
        let flaw = examined.inspect_err(|error| dismiss(&variant.digest, error))?;
        self.note(kernel, &variant.digest, flaw.clone());
        flaw.map_or(Ok(built), |flaw| {
            let refusals = vec![Refusal::new(stepped_aside(&flaw)).by(kernel)];
            Err(Error::Unsupported { op: problem.op().name(), device: self.device.clone(), refusals })
        })
    }

    fn note(&self, kernel: &'static str, key: &str, flaw: Flaw) {
        let mut verdicts = self.verdicts();
        verdicts.by_variant.insert(key.into(), flaw.clone());
        let Some(flaw) = flaw else { return };
        verdicts.dismissals += 1;
        let is_news = verdicts.warned_of.insert(kernel);
        drop(verdicts);
        if is_news {
            crate::env::warn(&format!(
                "on {}, kernary's {kernel} {}. Please report this, with the output of `kernary doctor`",
                self.device,
                stepped_aside(&flaw)
            ));
        }
    }
}

fn stepped_aside(flaw: &str) -> String {
    format!("failed its check on first use, and steps aside: {}", flaw.trim_end())
}
