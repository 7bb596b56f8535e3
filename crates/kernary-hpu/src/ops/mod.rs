//! The graph of each op that has no formula, and of each for which Synapse has a fused kernel.

mod attention;
mod cross_entropy;
mod embedding;
mod experts;
mod formula;
mod fp6;
mod gemm;
mod grad_norm;
mod group_norm;
mod kept_rows;
mod kv_append;
mod moves;
mod noise;
mod norm;
mod optimizer;
mod ranking;
mod rope;
mod sequences;
mod softmax;
mod swiglu;
mod tensor_list;

use std::sync::Arc;

use kernary_core::backend::{Choice, KernelDef, OpDef, Problem, Profile, Slot};
use kernary_core::policy::Overrides;
use kernary_core::{Evidence, Grade, Layout, Refusal, Result, Target};

use crate::generation::Generation;
use crate::graph::wire::MAX_RANK;
use crate::graph::{Elem, Home, Region};
use crate::launch::Loaded;
use crate::program::{Program, Step};
use crate::queue::Queue;
use crate::recipe::Recipes;

/// The kernels of a generation. With no queue they compile, but cannot be launched.
pub(crate) fn target(
    name: &str,
    generation: Generation,
    queue: Option<Arc<Queue>>,
    overrides: &Overrides,
) -> Result<Target> {
    let (policy, configuration) = crate::policy::resolve(overrides)?;
    let graphs = [
        &norm::graphs()[..],
        &group_norm::graphs(),
        &swiglu::graphs(),
        &rope::graphs(),
        &attention::graphs(),
        &kv_append::graphs(),
        &ranking::graphs(),
        &softmax::graphs(),
        &cross_entropy::graphs(),
        &optimizer::graphs(),
        &grad_norm::graphs(),
        &fp6::graphs(),
        &gemm::graphs(),
        &experts::graphs(),
        &embedding::graphs(),
        &kept_rows::graphs(),
        &moves::graphs(),
    ];
    let loader = Loader { recipes: Arc::new(Recipes::new(generation, configuration)), queue };
    let mut kernels = Vec::from_iter(graphs.concat().into_iter().map(|graph| graph.kernel(loader.clone())));
    kernels.extend(KernelDef::formulas("elementary", move |name, p, formula| {
        check_layouts(p, false)?;
        formula::check(&formula)?;
        Ok(loader.accept(name, p, move |s| formula::describe(s, &formula)))
    }));
    Ok(Target::with_policy(name, kernels, policy)?.with_profile(Profile::new(Evidence::StandIn, false)))
}

#[derive(Clone)]
struct Loader {
    recipes: Arc<Recipes>,
    queue: Option<Arc<Queue>>,
}

impl Loader {
    fn accept(&self, name: &'static str, p: &Problem, describe: impl FnOnce(&Step<'_>) + 'static) -> Choice {
        let (problem, Self { recipes, queue }) = (p.clone(), self.clone());
        Choice::new(move || Loaded::new(name, Program::describe(&problem, describe), &recipes, queue))
    }
}

type Check = fn(&Problem) -> Result<(), Refusal>;

/// The description of a kernel. One named `op/fused` uses a [`fused`](crate::graph::fused) kernel of Synapse's.
#[derive(Clone, Copy)]
struct OpGraph {
    name: &'static str,
    op: &'static OpDef,
    slots: &'static [Slot],
    describe: fn(&Step<'_>),
    check: Check,
    packed_layout: fn(&Problem) -> Option<Layout>,
}

impl OpGraph {
    fn new(name: &'static str, op: &'static OpDef, slots: &'static [Slot], describe: fn(&Step<'_>)) -> Self {
        Self { name, op, slots, describe, check: |_| Ok(()), packed_layout: |_| None }
    }

    fn only_if(self, check: Check) -> Self {
        Self { check, ..self }
    }

    fn kernel(self, loader: Loader) -> KernelDef {
        KernelDef::new(self.name, self.op, self.slots, move |p| {
            let is_fused = self.name.ends_with("/fused");
            check_layouts(p, is_fused)?;
            (self.check)(p)?;
            let is_the_vendors = is_fused || *self.op == kernary_core::ops::gemm::OP;
            let grade = if is_the_vendors { Grade::Tuned } else { Grade::Portable };
            let choice = loader.accept(self.name, p, self.describe).graded(grade, None);
            Ok((self.packed_layout)(p).into_iter().fold(choice, Choice::with_packed_layout))
        })
    }
}

fn check_layouts(p: &Problem, is_fused: bool) -> Result<(), Refusal> {
    for &slot in p.op().slots() {
        for layout in p.operands(slot).iter().map(|operand| operand.layout) {
            if Elem::try_of(layout.dtype()).is_none() {
                return Err(Refusal::new(format!("has no type for {slot}, which is {layout}")));
            }
            if is_fused && layout.is_empty() {
                return Err(Refusal::new(format!("needs {slot} not to be empty, got {layout}")));
            }
            let rank = || Region::of(Home::Operand(slot, 0), layout).collapsed().shape().len();
            if !layout.is_contiguous() && rank() > MAX_RANK {
                return Err(Refusal::new(format!(
                    "needs at most {MAX_RANK} dimensions of {slot} that do not merge, counting the two words \
                     of an i64 as one, got {layout}"
                )));
            }
        }
    }
    Ok(())
}

/// Refuses unless `count` things of `slot` can be numbered in an i32.
fn countable(slot: Slot, things: &str, count: usize) -> Result<(), Refusal> {
    match i32::try_from(count) {
        Ok(_) => Ok(()),
        Err(_) => Err(Refusal::new(format!("needs {slot} to have fewer than 2³¹ {things}, got {count}"))),
    }
}
