//! Each op as its formula. Linear cross-entropy is core's composition of these.

mod cross_entropy;
mod divergence;
mod embedding;
mod fp6;
mod gated;
mod gemm;
mod grad_norm;
mod group_norm;
mod kept_rows;
mod moves;
mod noise;
mod norm;
mod optimizer;
mod rope;
mod sequences;
mod softmax;
mod tensor_list;

use std::sync::Arc;

use kernary_core::backend::{Choice, KernelDef, OpDef, Problem, Slot};
use kernary_core::policy::Overrides;
use kernary_core::{Layout, Refusal, Result, Target};

use crate::generation::Generation;
use crate::graph::wire::MAX_RANK;
use crate::graph::{Home, Region};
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
        &gated::graphs(),
        &rope::graphs(),
        &softmax::graphs(),
        &cross_entropy::graphs(),
        &divergence::graphs(),
        &optimizer::graphs(),
        &grad_norm::graphs(),
        &fp6::graphs(),
        &gemm::graphs(),
        &embedding::graphs(),
        &kept_rows::graphs(),
        &moves::graphs(),
    ];
    let (recipes, mut kernels) = (Arc::new(Recipes::new(generation, configuration)), Vec::new());
    for graph in graphs.concat() {
        let forms = graph.fused_name.map(|name| (name, true)).into_iter().chain([(graph.name, false)]);
        kernels.extend(forms.map(|(name, is_fused)| graph.kernel(name, is_fused, &recipes, &queue)));
    }
    Target::with_policy(name, kernels, policy)
}

type Check = fn(&Problem) -> Result<(), Refusal>;

/// An op's description, which makes one kernel, or two if it has a fused form.
#[derive(Clone, Copy)]
struct OpGraph {
    name: &'static str,
    op: &'static OpDef,
    slots: &'static [Slot],
    describe: fn(&Step<'_>),
    check: Check,
    fused_name: Option<&'static str>,
    fused_check: Check,
    packed_layout: fn(&Problem) -> Option<Layout>,
}

impl OpGraph {
    fn new(name: &'static str, op: &'static OpDef, slots: &'static [Slot], describe: fn(&Step<'_>)) -> Self {
        let any: Check = |_| Ok(());
        Self {
            name,
            op,
            slots,
            describe,
            check: any,
            fused_name: None,
            fused_check: any,
            packed_layout: |_| None,
        }
    }

    fn only_if(self, check: Check) -> Self {
        Self { check, ..self }
    }

    fn fused(self, name: &'static str) -> Self {
        Self { fused_name: Some(name), ..self }
    }

    fn fused_only_if(self, name: &'static str, fused_check: Check) -> Self {
        Self { fused_check, ..self.fused(name) }
    }

    fn kernel(
        self,
        name: &'static str,
        is_fused: bool,
        recipes: &Arc<Recipes>,
        queue: &Option<Arc<Queue>>,
    ) -> KernelDef {
        let (recipes, queue) = (Arc::clone(recipes), queue.clone());
        KernelDef::new(name, self.op, self.slots, move |p| {
            check_layouts(p, is_fused)?;
            (self.check)(p)?;
            if is_fused {
                (self.fused_check)(p)?;
            }
            let (problem, recipes, queue) = (p.clone(), Arc::clone(&recipes), queue.clone());
            let program = move || Program::describe(&problem, is_fused, self.describe);
            let choice = Choice::new(move || Loaded::new(name, program(), &recipes, queue));
            Ok((self.packed_layout)(p).into_iter().fold(choice, Choice::with_packed_layout))
        })
    }
}

fn check_layouts(p: &Problem, is_fused: bool) -> Result<(), Refusal> {
    for &slot in p.op().slots() {
        for layout in p.operands(slot).iter().map(|operand| operand.layout) {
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
