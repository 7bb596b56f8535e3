//! A list of kernels, which answers queries with no device present.

use std::fmt;
use std::sync::Arc;

use crate::backend::{Choice, Kernel, KernelDef, PolicyDefaults, Problem, Value};
use crate::compose::{Draft, Schedule};
use crate::plan_cache::PlanCache;
use crate::policy::{self, Policy};
use crate::{Call, Error, Layout, Refusal, Result, ops};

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
    cache: PlanCache,
}

pub(crate) struct Built {
    pub(crate) name: &'static str,
    pub(crate) kernel: Box<dyn Kernel>,
    /// Of a program.
    pub(crate) schedule: Option<Arc<Schedule>>,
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
    stage: Stage,
}

enum Stage {
    Kernel(Choice),
    Program(Draft),
    Built(Arc<Built>),
}

impl Chosen {
    pub(crate) fn schedule(&self) -> Option<&Arc<Schedule>> {
        match &self.stage {
            Stage::Kernel(_) => None,
            Stage::Program(draft) => Some(&draft.schedule),
            Stage::Built(built) => built.schedule.as_ref(),
        }
    }
}

type Verdict = Result<Chosen, Refusal>;

/// The answer to a capability query. See the example of [`Target`].
#[derive(Clone, Debug)]
pub struct Support {
    accepted: Vec<&'static str>,
    refusals: Vec<Refusal>,
    steps: Vec<&'static str>,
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
}

impl fmt::Display for Support {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.kernel() {
            Some(kernel) => f.write_str(kernel),
            None => write!(f, "unsupported: {}", crate::error::explain(&self.refusals)),
        }
    }
}

impl Target {
    /// For backends: `kernels` lists those of each op best first. Compositions of them are added.
    pub fn new(name: impl Into<String>, mut kernels: Vec<KernelDef>) -> Self {
        kernels.extend(ops::ALL.iter().filter_map(|op| KernelDef::composed(op)));
        let (policy, exclusions) = (PolicyDefaults::new("").unchanged(), vec![None; kernels.len()]);
        Self { name: name.into(), kernels, policy, exclusions, cache: PlanCache::new() }
    }

    /// For backends: as [`new`](Self::new), with the policy that `kernels` were made to obey.
    ///
    /// The target itself applies `force` and `forbid`, and fails if they name a kernel that it lacks.
    pub fn with_policy(name: impl Into<String>, kernels: Vec<KernelDef>, policy: Policy) -> Result<Self> {
        let target = Self::new(name, kernels);
        let exclusions = policy::exclusions(&policy, &target.name, &target.kernels)?;
        Ok(Self { policy, exclusions, ..target })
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
        let mut support = Support { accepted: Vec::new(), refusals: Vec::new(), steps: Vec::new() };
        for verdict in self.verdicts(call.checked_problem()?, 0)? {
            match verdict? {
                Ok(chosen) => {
                    if let Some(schedule) = chosen.schedule().filter(|_| support.accepted.is_empty()) {
                        schedule.check_scalars(call.values())?;
                        support.steps = schedule.step_kernels();
                    }
                    support.accepted.push(chosen.name);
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
        Ok(listed.filter_map(move |(kernel, exclusion)| consider(kernel, exclusion)).chain(unlisted))
    }

    fn verdict(&self, kernel: &KernelDef, problem: &Problem, depth: usize) -> Result<Verdict> {
        let stage = match kernel.choose(problem) {
            Some(verdict) => verdict.map(Stage::Kernel),
            None => match Draft::new(problem, self, depth) {
                Err(Error::Unsupported { refusals, .. }) => {
                    Err(Refusal::new(Vec::from_iter(refusals.iter().map(Refusal::reason)).join("; ")))
                }
                draft => Ok(Stage::Program(draft?)),
            },
        };
        let name = kernel.name();
        Ok(stage.map(|stage| Chosen { name, stage }).map_err(|refusal| refusal.by(name)))
    }

    fn choose(&self, problem: &Problem, depth: usize) -> Result<Chosen> {
        let mut refusals = Vec::new();
        for verdict in self.verdicts(problem, depth)? {
            match verdict? {
                Ok(chosen) => return Ok(chosen),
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
            Some(built) => Ok(Chosen { name: built.name, stage: Stage::Built(built) }),
            None => self.choose(problem, depth),
        }
    }

    pub(crate) fn packed_layout(&self, call: &Call<'_>) -> Result<Layout> {
        match self.choose(call.checked_problem()?, 0)? {
            Chosen { stage: Stage::Kernel(Choice { packed_layout: Some(layout), .. }), .. } => Ok(layout),
            Chosen { name, .. } => Err(call.problem().invalid(format!("{name} reports no packed layout"))),
        }
    }

    pub(crate) fn built(&self, problem: &Problem) -> Result<Arc<Built>> {
        // The cache's lock is not held during a build, so one thread's compile does not stall another's launches.
        self.cache.get(problem).map_or_else(|| self.build(problem.clone(), self.choose(problem, 0)?), Ok)
    }

    pub(crate) fn build(&self, problem: Problem, Chosen { name, stage }: Chosen) -> Result<Arc<Built>> {
        log::debug!("{}: {name} takes {problem}", self.name);
        let built = Arc::new(match stage {
            Stage::Kernel(choice) => Built { name, kernel: (choice.build)()?, schedule: None },
            Stage::Program(draft) => draft.build(name, &problem, self)?,
            Stage::Built(built) => return Ok(built),
        });
        self.cache.put(problem, Arc::clone(&built));
        Ok(built)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
