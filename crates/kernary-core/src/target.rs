//! A list of kernels, which answers queries with no device present.

use std::fmt;
use std::sync::Arc;

use crate::backend::{Choice, Kernel, KernelDef, PolicyDefaults, Problem};
use crate::plan_cache::PlanCache;
use crate::policy::{self, Policy};
use crate::{Call, Error, Layout, Refusal, Result};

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
}

/// The answer to a capability query. See the example of [`Target`].
#[derive(Clone, Debug)]
pub struct Support {
    accepted: Vec<&'static str>,
    refusals: Vec<Refusal>,
}

impl Support {
    /// The kernel that would run.
    pub fn kernel(&self) -> Option<&'static str> {
        self.accepted.first().copied()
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
        kernels.extend(crate::compose::kernels());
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
        let mut support = Support { accepted: Vec::new(), refusals: Vec::new() };
        for (name, verdict) in self.verdicts(call.into().checked_problem()?)? {
            match verdict {
                Ok(_) => support.accepted.push(name),
                Err(refusal) => support.refusals.push(refusal),
            }
        }
        Ok(support)
    }

    /// Builds the kernel for `call` without running it, which fills the disk cache.
    pub fn compile<'a>(&self, call: impl Into<Call<'a>>) -> Result<()> {
        self.built(call.into().checked_problem()?).map(drop)
    }

    fn verdicts(
        &self,
        problem: &Problem,
    ) -> Result<impl Iterator<Item = (&'static str, Result<Choice, Refusal>)>> {
        problem.validate()?;
        let (op, forced) = (problem.op(), problem.forced_kernel.as_deref());
        let listed = self.kernels.iter().zip(&self.exclusions).filter(move |(kernel, _)| kernel.op() == op);
        let is_unlisted = listed.clone().next().is_none();
        let unlisted =
            self.kernels.iter().filter(|_| is_unlisted).find_map(|kernel| kernel.for_formula_of(op));
        let names = listed.clone().map(|(kernel, _)| kernel).chain(&unlisted).map(KernelDef::name);
        if let Some(forced) = forced.filter(|forced| names.clone().all(|name| name != *forced)) {
            let known = Vec::from_iter(names);
            return Err(problem.invalid(format!("{} has no kernel {forced:?}, only {known:?}", self.name)));
        }
        let considered =
            listed.filter(move |(kernel, _)| forced.is_none_or(|forced| forced == kernel.name()));
        let verdicts = considered.map(|(kernel, exclusion)| match exclusion {
            Some(why) => (kernel.name(), Err(Refusal::new(why.clone()).by(kernel.name()))),
            None => (kernel.name(), kernel.choose(problem, self)),
        });
        Ok(verdicts.chain(unlisted.map(|kernel| (kernel.name(), kernel.choose(problem, self)))))
    }

    pub(crate) fn choose(&self, problem: &Problem) -> Result<(&'static str, Choice)> {
        let mut refusals = Vec::new();
        for (name, verdict) in self.verdicts(problem)? {
            match verdict {
                Ok(choice) => return Ok((name, choice)),
                Err(refusal) => {
                    log::debug!("{}: {refusal}", self.name);
                    refusals.push(refusal);
                }
            }
        }
        Err(Error::Unsupported { op: problem.op().name(), device: self.name.clone(), refusals })
    }

    pub(crate) fn packed_layout(&self, call: &Call<'_>) -> Result<Layout> {
        let (name, choice) = self.choose(call.checked_problem()?)?;
        choice.packed_layout.ok_or_else(|| call.problem().invalid(format!("{name} reports no packed layout")))
    }

    pub(crate) fn built(&self, problem: &Problem) -> Result<Arc<Built>> {
        if let Some(built) = self.cache.get(problem) {
            return Ok(built);
        }
        // The lock is not held here, so one thread's compile does not stall another's launches.
        let (name, choice) = self.choose(problem)?;
        log::debug!("{}: {name} takes {problem}", self.name);
        let built = Arc::new(Built { name, kernel: (choice.build)(self)? });
        self.cache.put(problem.clone(), Arc::clone(&built));
        Ok(built)
    }
}

impl fmt::Debug for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.name)
    }
}
