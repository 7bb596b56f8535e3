//! A list of kernels, which answers queries with no device present.

use std::fmt;
use std::path::Path;
use std::sync::{Arc, OnceLock};

use crate::assessment::Assessment;
use crate::backend::{Choice, Kernel, KernelDef, PolicyDefaults, Problem, Profile, Value};
use crate::compose::{Draft, Schedule};
use crate::plan_cache::PlanCache;
use crate::policy::{self, Policy};
use crate::probation::{Examiner, Probation, Variant};
use crate::record::Record;
use crate::{Call, Error, Evidence, Layout, Refusal, Result, Support, ops};

/// The kernels of a device, or of an architecture that need not be present.
///
/// ```
/// use kernary::{DType, Layout, ops::RmsNorm};
///
/// let target = kernary::target("cpu")?;
/// let rows = Layout::new(DType::Bf16, &[8192, 4096])?;
/// assert!(target.query(RmsNorm::new(rows, rows))?.kernel().is_some());
///
/// let columns = rows.transpose(0, 1)?;
/// let support = target.query(RmsNorm::new(columns, columns))?;
/// assert!(support.kernel().is_none() && support.refusals()[0].reason().contains("dense rows"));
/// # Ok::<(), kernary::Error>(())
/// ```
pub struct Target {
    name: String,
    kernels: Vec<KernelDef>,
    policy: Policy,
    /// For each kernel, why the policy rules it out.
    exclusions: Vec<Option<String>>,
    profile: Profile,
    cache: PlanCache,
    probation: OnceLock<Probation>,
    is_capturing: OnceLock<Box<dyn Fn() -> bool + Send + Sync>>,
    record: OnceLock<Record>,
}

pub(crate) struct Built {
    pub(crate) name: &'static str,
    pub(crate) kernel: Box<dyn Kernel>,
    /// Of a program.
    pub(crate) schedule: Option<Arc<Schedule>>,
    pub(crate) assessment: Assessment,
}

impl Built {
    /// What the steps of a program ask of its scalars.
    pub(crate) fn check_scalars(&self, values: &[Value]) -> Result<()> {
        self.schedule.as_ref().map_or(Ok(()), |schedule| schedule.check_scalars(values))
    }
}

/// A kernel that accepts a problem.
pub(crate) struct Chosen {
    pub(crate) name: &'static str,
    pub(crate) assessment: Assessment,
    stage: Stage,
}

enum Stage {
    /// With its variant, if that is on probation.
    Kernel(Choice, Option<Variant>),
    Program(Draft),
    Built(Arc<Built>),
}

impl Chosen {
    fn behind(&self) -> Option<&'static str> {
        if let Stage::Kernel(choice, _) = &self.stage { choice.behind } else { None }
    }

    pub(crate) fn schedule(&self) -> Option<&Arc<Schedule>> {
        match &self.stage {
            Stage::Kernel(..) => None,
            Stage::Program(draft) => Some(&draft.schedule),
            Stage::Built(built) => built.schedule.as_ref(),
        }
    }
}

type Verdict = Result<Chosen, Refusal>;

/// Holds back each choice that is [`Choice::behind`] another kernel until that one's verdict, or the end.
fn in_turn(mut verdicts: impl Iterator<Item = Result<Verdict>>) -> impl Iterator<Item = Result<Verdict>> {
    let (mut held, mut last) = (Vec::<Chosen>::new(), None);
    std::iter::from_fn(move || {
        if let Some(due) = held.iter().position(|chosen| chosen.behind() == last) {
            return Some(Ok(Ok(held.remove(due))));
        }
        for verdict in &mut verdicts {
            match verdict {
                Ok(Ok(chosen)) if chosen.behind().is_some() => held.push(chosen),
                verdict => {
                    last = verdict
                        .as_ref()
                        .ok()
                        .map(|it| it.as_ref().map_or_else(Refusal::kernel, |it| it.name));
                    return Some(verdict);
                }
            }
        }
        (!held.is_empty()).then(|| Ok(Ok(held.remove(0))))
    })
}

impl Target {
    /// For backends: `kernels` lists those of each op best first. Compositions of them are added.
    pub fn new(name: impl Into<String>, mut kernels: Vec<KernelDef>) -> Self {
        kernels.extend(ops::ALL.iter().filter_map(|op| KernelDef::composed(op)));
        let (policy, exclusions) = (PolicyDefaults::new("").unchanged(), vec![None; kernels.len()]);
        let (profile, probation, is_capturing, record) = Default::default();
        let (name, cache) = (name.into(), PlanCache::new());
        Self { name, kernels, policy, exclusions, profile, cache, probation, is_capturing, record }
    }

    /// For backends: as [`new`](Self::new), with the policy that `kernels` were made to obey.
    ///
    /// The target itself applies `force` and `forbid`, and fails if they name a kernel that it lacks.
    pub fn with_policy(name: impl Into<String>, kernels: Vec<KernelDef>, policy: Policy) -> Result<Self> {
        let target = Self::new(name, kernels);
        let exclusions = policy::exclusions(&policy, &target.name, &target.kernels)?;
        Ok(Self { policy, exclusions, ..target })
    }

    /// For backends: what queries go by for their grades, estimates and evidence.
    pub fn with_profile(self, profile: Profile) -> Self {
        Self { profile, ..self }
    }

    /// What has been seen of the kernels on this architecture.
    pub fn evidence(&self) -> Evidence {
        self.profile.evidence
    }

    /// The settings in effect.
    pub fn policy(&self) -> &Policy {
        &self.policy
    }

    /// The name of the device or architecture.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Every kernel, whether or not it can run here.
    pub fn kernels(&self) -> &[KernelDef] {
        &self.kernels
    }

    /// Which kernel would run `call`, and why the others would not. Nothing is compiled or allocated on a
    /// device, and layouts may stand in for tensors. A call that is wrong everywhere is an error.
    pub fn query<'a>(&self, call: impl Into<Call<'a>>) -> Result<Support> {
        let call = call.into();
        let (accepted, refusals, steps) = Default::default();
        let mut support = Support { accepted, refusals, steps, assessment: None, evidence: self.evidence() };
        for verdict in self.verdicts(call.checked_problem()?, 0)? {
            match verdict? {
                Ok(chosen) => {
                    if let Some(schedule) = chosen.schedule().filter(|_| support.accepted.is_empty()) {
                        schedule.check_scalars(call.values())?;
                        support.steps = schedule.step_kernels();
                    }
                    support.accepted.push(chosen.name);
                    support.assessment.get_or_insert_with(|| chosen.assessment.after(&support.refusals));
                }
                Err(refusal) => support.refusals.push(refusal),
            }
        }
        Ok(support)
    }

    /// Builds the kernel for `call` without running it, which fills the disk cache.
    pub fn compile<'a>(&self, call: impl Into<Call<'a>>) -> Result<()> {
        self.built(call.into().checked_problem()?).map(drop)
    }

    /// `depth` programs enclose the problem.
    fn verdicts(&self, problem: &Problem, depth: usize) -> Result<impl Iterator<Item = Result<Verdict>>> {
        problem.validate()?;
        let (op, forced) = (problem.op(), problem.forced_kernel.as_deref());
        let listed = self.kernels.iter().zip(&self.exclusions).filter(move |(kernel, _)| kernel.op() == op);
        let unlisted = match listed.clone().next() {
            Some(_) => [None, None],
            None => {
                [self.kernels.iter().find_map(|kernel| kernel.for_formula_of(op)), KernelDef::composed(op)]
            }
        };
        let names =
            listed.clone().map(|(kernel, _)| kernel).chain(unlisted.iter().flatten()).map(KernelDef::name);
        if let Some(forced) = forced.filter(|forced| names.clone().all(|name| name != *forced)) {
            let known = Vec::from_iter(names);
            return Err(problem.invalid(format!("{} has no kernel {forced:?}, only {known:?}", self.name)));
        }
        let consider = move |kernel: &KernelDef, exclusion: &Option<String>| {
            forced.is_none_or(|forced| forced == kernel.name()).then(|| match exclusion {
                Some(why) => Ok(Err(Refusal::new(why.clone()).by(kernel.name()))),
                None => self.verdict(kernel, problem, depth),
            })
        };
        let unlisted = unlisted.into_iter().flatten().filter_map(move |kernel| consider(&kernel, &None));
        Ok(in_turn(listed.filter_map(move |(kernel, exclusion)| consider(kernel, exclusion)).chain(unlisted)))
    }

    fn verdict(&self, kernel: &KernelDef, problem: &Problem, depth: usize) -> Result<Verdict> {
        let name = kernel.name();
        let verdict = match kernel.choose(problem) {
            Some(verdict) => verdict.and_then(|choice| self.accept(name, choice, problem)),
            None => match Draft::new(problem, self, depth) {
                Ok(draft) => {
                    Ok(Chosen { name, assessment: draft.assessment(), stage: Stage::Program(draft) })
                }
                Err(Error::Unsupported { refusals, .. }) => {
                    Err(Refusal::new(Vec::from_iter(refusals.iter().map(Refusal::reason)).join("; ")))
                }
                Err(error) => return Err(error),
            },
        };
        Ok(verdict.map_err(|refusal| refusal.by(name)))
    }

    /// A kernel that is asked for by name is not on probation, so that tests see it as it is.
    fn accept(&self, name: &'static str, choice: Choice, problem: &Problem) -> Verdict {
        let is_exempt = problem.forced_kernel.is_some() || problem.asks_for_layout;
        let variant = self.probation.get().filter(|_| !is_exempt).map(|probation| {
            let variant = Variant::of(name, &choice, problem);
            probation.require_standing(name, &variant).map(|()| variant)
        });
        let assessment = Assessment::of_kernel(name, &choice, problem, &self.profile);
        Ok(Chosen { name, assessment, stage: Stage::Kernel(choice, variant.transpose()?) })
    }

    fn choose(&self, problem: &Problem, depth: usize) -> Result<Chosen> {
        let mut refusals = Vec::new();
        for verdict in self.verdicts(problem, depth)? {
            match verdict? {
                Ok(chosen) => return Ok(Chosen { assessment: chosen.assessment.after(&refusals), ..chosen }),
                Err(refusal) => {
                    log::debug!("{}: {refusal}", self.name);
                    refusals.push(refusal);
                }
            }
        }
        Err(Error::Unsupported { op: problem.op().name(), device: self.name.clone(), refusals })
    }

    /// Programs share steps, and a step that is built needs no choosing.
    pub(crate) fn choose_step(&self, problem: &Problem, depth: usize) -> Result<Chosen> {
        match self.cache.get(problem) {
            Some(built) => Ok(Chosen {
                name: built.name,
                assessment: built.assessment.clone(),
                stage: Stage::Built(built),
            }),
            None => self.choose(problem, depth),
        }
    }

    pub(crate) fn packed_layout(&self, call: &Call<'_>) -> Result<Layout> {
        match self.choose(call.checked_problem()?, 0)? {
            Chosen { stage: Stage::Kernel(Choice { packed_layout: Some(layout), .. }, _), .. } => Ok(layout),
            Chosen { name, .. } => Err(call.problem().invalid(format!("{name} reports no packed layout"))),
        }
    }

    pub(crate) fn built(&self, problem: &Problem) -> Result<Arc<Built>> {
        // The cache's lock is not held during a build, so one thread's compile does not stall another's launches.
        self.cache.get(problem).map_or_else(|| self.build_the_first_that_stands(problem), Ok)
    }

    fn build_the_first_that_stands(&self, problem: &Problem) -> Result<Arc<Built>> {
        let dismissals = || self.probation.get().map(Probation::dismissals);
        // If no kernel is left, this says more than their refusals.
        let mut failure = None;
        loop {
            let before = dismissals();
            let chosen = self.choose(problem, 0).map_err(|refused| failure.take().unwrap_or(refused))?;
            match self.build(problem.clone(), chosen) {
                Err(Error::Unsupported { .. }) if dismissals() != before => {}
                Err(error) if dismissals() != before => failure = failure.or(Some(error)),
                outcome => return outcome,
            }
        }
    }

    pub(crate) fn build(
        &self,
        problem: Problem,
        Chosen { name, assessment, stage }: Chosen,
    ) -> Result<Arc<Built>> {
        log::debug!("{}: {name} takes {problem}", self.name);
        let is_capturing = || self.is_capturing.get().is_some_and(|ask| ask());
        let (kernel, schedule) = match stage {
            Stage::Kernel(choice, variant) => match self.probation.get().zip(variant) {
                Some((probation, variant)) => {
                    (probation.admit(name, choice, &problem, &variant, is_capturing)?, None)
                }
                None => (choice.build()?, None),
            },
            Stage::Program(draft) => {
                draft.build(name, &problem, self).map(|(kernel, schedule)| (kernel, Some(schedule)))?
            }
            Stage::Built(built) => return Ok(built),
        };
        let built = Arc::new(Built { name, kernel, schedule, assessment });
        self.cache.put(problem, Arc::clone(&built));
        Ok(built)
    }

    /// A bundle is compiled with kernary's own ops alone, so any other program is noted as its steps.
    pub(crate) fn record(
        &self,
        problem: &Problem,
        values: &[Value],
        schedule: Option<&Schedule>,
    ) -> Result<()> {
        match (self.record.get(), schedule) {
            (None, _) => Ok(()),
            (_, Some(schedule)) if !ops::ALL.contains(&problem.op()) => {
                schedule.try_for_each(values, &mut |step, values, inner| self.record(step, values, inner))
            }
            (Some(record), _) => record.note(problem, values),
        }
    }
}

/// For kernary's own crates. Each setting is made once, before anything is built.
#[doc(hidden)]
impl Target {
    pub fn put_on_probation(&self, examiner: impl Examiner) {
        self.probation.get_or_init(|| Probation::new(&self.name, examiner));
    }

    /// `is_capturing` tells whether the calling thread is recording a graph, which a check would spoil.
    pub fn watch_captures(&self, is_capturing: impl Fn() -> bool + Send + Sync + 'static) {
        self.is_capturing.get_or_init(|| Box::new(is_capturing));
    }

    pub fn record_in(&self, path: &Path) -> Result<()> {
        Record::open(path).map(|record| drop(self.record.set(record)))
    }

    /// What tells the builds of a kernel apart, if `call` gets one that is no program.
    pub fn variant(&self, call: &Call<'_>) -> Option<String> {
        let problem = call.checked_problem().ok()?;
        let Chosen { name, stage: Stage::Kernel(choice, _), .. } = self.choose(problem, 0).ok()? else {
            return None;
        };
        Some(Variant::of(name, &choice, problem).digest)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
