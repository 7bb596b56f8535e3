//! Choose, build, launch.

use std::collections::BTreeSet;
use std::fmt;
use std::sync::{Arc, Mutex, PoisonError};

use super::{Frame, OpDef, Problem, Slot};
use crate::formula::lowering::Formula;
use crate::{Grade, Layout, Refusal, Result, ops};

/// A kernel built for one [`Problem`]. It keeps no state between launches.
#[allow(unsafe_code)]
pub trait Kernel: Send + Sync + 'static {
    /// The scratch memory that a launch needs.
    fn scratch_bytes(&self) -> usize {
        0
    }

    /// Queues the work, with no device allocation, wait or compilation.
    ///
    /// # Safety
    /// `frame` must hold live memory with the layouts and alignments of the kernel's problem, and enough
    /// scratch. Until the work has finished, nothing else may touch what it writes or write what it reads.
    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()>;
}

/// A build step, not yet taken.
trait Build {
    fn sources(&self) -> Vec<String>;
    fn build(self: Box<Self>) -> Result<Box<dyn Kernel>>;
}

struct Pending<R, K> {
    recipe: R,
    sources: fn(&R) -> Vec<String>,
    build: fn(R) -> Result<K>,
}

impl<R, K: Kernel> Build for Pending<R, K> {
    fn sources(&self) -> Vec<String> {
        (self.sources)(&self.recipe)
    }

    fn build(self: Box<Self>) -> Result<Box<dyn Kernel>> {
        Ok(Box::new((self.build)(self.recipe)?))
    }
}

/// A kernel's yes to a problem: the build step, not yet taken.
pub struct Choice {
    pending: Box<dyn Build>,
    pub(crate) packed_layout: Option<Layout>,
    pub(crate) library_version: Option<usize>,
    pub(crate) grade: Option<Grade>,
    pub(crate) advice: Option<&'static str>,
    pub(crate) behind: Option<&'static str>,
}

impl Choice {
    /// Accepts. `build` runs on the first launch of the problem, and may compile.
    pub fn new<K: Kernel>(build: impl FnOnce() -> Result<K> + 'static) -> Self {
        Self::of_recipe(build, |_| Vec::new(), |build| build())
    }

    /// As [`new`](Self::new), for a kernel that can show the sources that it would compile.
    #[doc(hidden)]
    pub fn of_recipe<R: 'static, K: Kernel>(
        recipe: R,
        sources: fn(&R) -> Vec<String>,
        build: fn(R) -> Result<K>,
    ) -> Self {
        let pending = Box::new(Pending { recipe, sources, build });
        Self { pending, packed_layout: None, library_version: None, grade: None, advice: None, behind: None }
    }

    /// Sets the grade for this problem, in place of the target's usual one. `advice` says what holds the kernel back,
    /// and reads on from its name.
    pub fn graded(self, grade: Grade, advice: Option<&'static str>) -> Self {
        Self { grade: Some(grade), advice, ..self }
    }

    /// For a problem that a later `kernel` is faster at: puts this one after it. Unlike a refusal, that leaves it to
    /// the tests, to callers who name it, and as a fallback.
    pub fn behind(self, kernel: &'static str) -> Self {
        Self { behind: Some(kernel), ..self }
    }

    /// For a vendor's kernel: a verdict of the check on first use holds only for this version of its library.
    pub fn of_library(self, version: usize) -> Self {
        Self { library_version: Some(version), ..self }
    }

    pub(crate) fn sources(&self) -> Vec<String> {
        self.pending.sources()
    }

    pub(crate) fn build(self) -> Result<Box<dyn Kernel>> {
        self.pending.build()
    }

    /// For a packing op: the layout that the kernel writes.
    pub fn with_packed_layout(self, layout: Layout) -> Self {
        Self { packed_layout: Some(layout), ..self }
    }
}

impl fmt::Debug for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Choice").field("packed_layout", &self.packed_layout).finish_non_exhaustive()
    }
}

type Choose = Box<dyn Fn(&Problem) -> Result<Choice, Refusal> + Send + Sync>;
type Lower = dyn Fn(&'static str, &Problem, Formula) -> Result<Choice, Refusal> + Send + Sync;

/// A backend's way to make a kernel of any formula.
#[derive(Clone)]
struct Lowering {
    variant: &'static str,
    lower: Arc<Lower>,
}

impl Lowering {
    fn kernel(&self, op: &'static OpDef) -> Option<KernelDef> {
        op.formula?;
        let (name, lower) = (interned(format!("{}/{}", op.name(), self.variant)), Arc::clone(&self.lower));
        let kernel = KernelDef::new(name, op, op.slots(), move |p| lower(name, p, Formula::of(p)?));
        Some(KernelDef { lowering: Some(self.clone()), ..kernel })
    }
}

/// Ops and variants are static, so the names made of them are few.
fn interned(name: String) -> &'static str {
    static NAMES: Mutex<BTreeSet<&str>> = Mutex::new(BTreeSet::new());
    let mut names = NAMES.lock().unwrap_or_else(PoisonError::into_inner);
    let name = names.get(&*name).copied().unwrap_or_else(|| name.leak());
    names.insert(name);
    name
}

/// One entry in a backend's list of kernels.
pub struct KernelDef {
    name: &'static str,
    op: &'static OpDef,
    slots: &'static [Slot],
    /// `None` for the op's program.
    choose: Option<Choose>,
    /// Of a formula's kernel. It serves ops that are declared outside kernary too.
    lowering: Option<Lowering>,
}

impl KernelDef {
    /// A kernel named `op/variant` that implements `slots`.
    ///
    /// A call that sets any other slot is refused before `choose` sees it, so an option added to the op
    /// later is never ignored. `choose` must depend on the problem alone and must not touch the device.
    pub fn new(
        name: &'static str,
        op: &'static OpDef,
        slots: &'static [Slot],
        choose: impl Fn(&Problem) -> Result<Choice, Refusal> + Send + Sync + 'static,
    ) -> Self {
        Self { name, op, slots, choose: Some(Box::new(choose)), lowering: None }
    }

    /// A kernel named `op/variant` for every op that has a [formula](crate::formula), to come last in the list.
    ///
    /// `lower` is their choose step. It is given the kernel's name, the problem and the problem's formula.
    pub fn formulas(
        variant: &'static str,
        lower: impl Fn(&'static str, &Problem, Formula) -> Result<Choice, Refusal> + Send + Sync + 'static,
    ) -> Vec<Self> {
        let lowering = Lowering { variant, lower: Arc::new(lower) };
        ops::ALL.iter().filter_map(|op| lowering.kernel(op)).collect()
    }

    /// The kernel of a user's op, if this is a formula's.
    pub(crate) fn for_formula_of(&self, op: &'static OpDef) -> Option<Self> {
        self.lowering.as_ref()?.kernel(op)
    }

    /// The kernel of the op's program, which is released together with the op and so implements every slot.
    pub(crate) fn composed(op: &'static OpDef) -> Option<Self> {
        let name = op.program.map(|_| interned(format!("{}/composed", op.name())))?;
        Some(Self { name, op, slots: op.slots(), choose: None, lowering: None })
    }

    /// The kernel's name.
    pub fn name(&self) -> &'static str {
        self.name
    }

    /// The op that it implements.
    pub fn op(&self) -> &'static OpDef {
        self.op
    }

    /// Whether it comes from [`formulas`](Self::formulas).
    pub fn is_formula(&self) -> bool {
        self.lowering.is_some()
    }

    /// `None` for a program, whose verdict is that of the target's other kernels.
    pub(crate) fn choose(&self, problem: &Problem) -> Option<Result<Choice, Refusal>> {
        let unknown = self.op.slots().iter().find(|slot| problem.has(**slot) && !self.slots.contains(slot));
        self.choose.as_ref().map(|choose| match unknown {
            Some(slot) => Err(Refusal::new(format!("does not implement {slot}"))),
            None => choose(problem),
        })
    }
}

impl fmt::Debug for KernelDef {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}
