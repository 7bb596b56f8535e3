//! How well a kernel serves a problem, and how long it may take.

use std::time::Duration;

use crate::backend::{Choice, Problem};
use crate::cost::Cost;
use crate::{Evidence, Grade, Refusal};

/// A step with a smaller share of a program's work does not lower its grade.
const NOTABLE_SHARE: f64 = 0.02;
/// About how many operations of a product a device does in the time that it moves a byte.
const OPERATIONS_FOR_A_BYTE: f64 = 100.0;

/// What is known of an architecture. By default its kernels are portable and only compiled.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Profile {
    /// What has been seen of its kernels.
    pub evidence: Evidence,
    /// Whether its kernels count as tuned, unless one [says otherwise](Choice::graded).
    pub is_tuned: bool,
    /// Those of a device that is present, for estimates.
    pub rates: Option<Rates>,
}

/// What a good kernel reaches on a device, in a second.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Rates {
    /// Bytes read and written.
    pub bytes: f64,
    /// Operations of matrix products, in f32.
    pub f32_operations: f64,
    /// The same, in 16 bits.
    pub half_operations: f64,
    /// Calls that have next to no work.
    pub calls: f64,
}

impl Profile {
    /// With no rates.
    pub fn new(evidence: Evidence, is_tuned: bool) -> Self {
        Self { evidence, is_tuned, rates: None }
    }
}

impl Rates {
    /// The operations are those in f32, and then in 16 bits.
    pub fn new(bytes: f64, [f32_operations, half_operations]: [f64; 2], calls: f64) -> Self {
        Self { bytes, f32_operations, half_operations, calls }
    }

    fn seconds(&self, cost: Cost) -> f64 {
        let rate = if cost.is_f32 { self.f32_operations } else { self.half_operations };
        self.calls.recip() + (cost.bytes / self.bytes).max(cost.operations / rate)
    }
}

#[derive(Clone, Debug)]
pub(crate) struct Assessment {
    pub grade: Grade,
    pub advice: Vec<String>,
    seconds: Option<f64>,
    /// In bytes, to weigh the steps of a program where no rates are known.
    work: f64,
}

impl Assessment {
    pub fn of_kernel(name: &str, choice: &Choice, problem: &Problem, profile: &Profile) -> Self {
        let usual = if profile.is_tuned { Grade::Tuned } else { Grade::Portable };
        let (grade, cost) = (choice.grade.unwrap_or(usual), problem.cost());
        Self {
            grade,
            advice: Vec::from_iter(choice.advice.iter().map(|advice| format!("{name} {advice}"))),
            seconds: profile.rates.filter(|_| grade > Grade::LastResort).map(|rates| rates.seconds(cost)),
            work: cost.bytes.max(cost.operations / OPERATIONS_FOR_A_BYTE),
        }
    }

    /// Each distinct step comes with how often it runs.
    pub fn of_program(steps: &[(&Self, f64)]) -> Self {
        let work: f64 = steps.iter().map(|(step, count)| step.work * count).sum();
        let least = work * NOTABLE_SHARE.min(0.5 / steps.len() as f64);
        let notable =
            || steps.iter().filter(|(step, count)| step.work * count >= least).map(|(step, _)| step);
        let grade = notable().map(|step| step.grade).min().unwrap_or(Grade::Tuned);
        let mut advice = Vec::new();
        for line in notable().filter(|step| step.grade == grade).flat_map(|step| &step.advice) {
            if !advice.contains(line) {
                advice.push(line.clone());
            }
        }
        Self {
            grade,
            advice,
            seconds: steps.iter().map(|(step, count)| Some(step.seconds? * count)).sum(),
            work,
        }
    }

    pub fn estimate(&self) -> Option<Duration> {
        Duration::try_from_secs_f64(self.seconds?).ok()
    }

    /// `refusals` are those of the kernels that come before it in the list.
    pub fn after(mut self, refusals: &[Refusal]) -> Self {
        if self.grade < Grade::Tuned {
            self.advice.extend(refusals.iter().filter(|refusal| refusal.is_loss).map(Refusal::to_string));
        }
        self
    }
}
