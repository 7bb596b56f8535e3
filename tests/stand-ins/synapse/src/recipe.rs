//! The graph compiler: it checks a graph and finds each node's kernel.

use std::ops::Range;
use std::sync::Arc;

use crate::abi::{Handle, INVALID_TENSOR_ID, Status};
use crate::graph::{Blueprint, Operand};
use crate::kernels::{self, Kernel};
use crate::refusal::{Refusal, Result, require};
use crate::runtime::Runtime;
use crate::settings::Settings;

pub struct Recipe {
    pub plan: Blueprint,
    /// One for each node.
    pub kernels: Vec<Kernel>,
    /// For each node, those that wait for it.
    followers: Vec<Vec<usize>>,
    pub workspace_bytes: usize,
}

/// Keeps a tensor's id from being its place in any list that the caller has.
const FIRST_ID: u64 = 0x7e50_0000;

impl Runtime {
    pub fn compile(&mut self, graph: Handle) -> Result<Handle> {
        let graph = self.graphs.get_mut(graph)?;
        require!(!graph.is_compiled, "a graph can be compiled only once");
        graph.is_compiled = true;
        for place in graph.plan.operands.iter().filter_map(|operand| operand.place) {
            self.sections.get(place.section)?;
        }
        let recipe = Recipe::new(graph.plan.clone(), &self.settings)?;
        for node in &recipe.plan.nodes {
            *self.kernel_uses.entry(node.guid.clone()).or_default() += 1;
        }
        Ok(self.recipes.add(Arc::new(recipe)))
    }
}

impl Recipe {
    pub fn new(plan: Blueprint, settings: &Settings) -> Result<Self> {
        require!(!plan.nodes.is_empty(), "the graph has no node");
        let forms = |list: &[usize]| list.iter().map(|&index| &plan.operands[index].form).collect::<Vec<_>>();
        let kernels = plan.nodes.iter().map(|node| {
            let (inputs, outputs) = (forms(&node.inputs), forms(&node.outputs));
            kernels::find(&node.guid, &inputs, &outputs, &node.params, settings).map_err(|refusal| Refusal {
                reason: format!("{} of {inputs:?} to {outputs:?}: {}", node.guid, refusal.reason),
                ..refusal
            })
        });
        let kernels = kernels.collect::<Result<_>>()?;

        let uses = uses(&plan)?;
        let mut followers = vec![Vec::new(); plan.nodes.len()];
        for (index, node) in plan.nodes.iter().enumerate() {
            let producers = node.inputs.iter().filter_map(|&input| uses[input].producer);
            producers.chain(node.blockers.iter().copied()).for_each(|earlier| followers[earlier].push(index));
        }
        let temporaries = plan.operands.iter().filter(|operand| operand.place.is_none());
        let workspace_bytes = temporaries.map(|operand| operand.form.bytes()).max().unwrap_or(1);
        let recipe = Self { plan, kernels, followers, workspace_bytes };
        recipe.check_order(&uses)?;
        Ok(recipe)
    }

    /// Like Synapse, it answers an unknown name with an invalid id and no error.
    pub fn id_of(&self, name: &str) -> u64 {
        let is_named = |operand: &Operand| operand.place.is_some() && operand.name == name;
        self.plan
            .operands
            .iter()
            .position(is_named)
            .map_or(INVALID_TENSOR_ID, |index| FIRST_ID + index as u64)
    }

    pub fn operand_with_id(&self, id: u64) -> Result<usize> {
        let index = id.wrapping_sub(FIRST_ID) as usize;
        let is_known = self.plan.operands.get(index).is_some_and(|operand| operand.place.is_some());
        require!(is_known, FailedSectionValidation, "the recipe has no persistent tensor with id {id:#x}");
        Ok(index)
    }

    /// An order in which the nodes may run, picked by `seed`. It is short if there is a cycle.
    pub fn schedule(&self, mut seed: u64) -> Vec<usize> {
        let mut waits = vec![0_usize; self.followers.len()];
        self.followers.iter().flatten().for_each(|&node| waits[node] += 1);
        let mut ready: Vec<_> = (0..waits.len()).filter(|&node| waits[node] == 0).collect();
        let mut order = Vec::with_capacity(waits.len());
        while !ready.is_empty() {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let node = ready.swap_remove((seed >> 33) as usize % ready.len());
            order.push(node);
            for &follower in &self.followers[node] {
                waits[follower] -= 1;
                ready.extend((waits[follower] == 0).then_some(follower));
            }
        }
        order
    }

    /// Where two tensors share memory, a path must join the writer of each to every user of the other.
    fn check_order(&self, uses: &[Uses]) -> Result {
        let order = self.schedule(0);
        require!(order.len() == self.followers.len(), "the graph has a cycle");
        let leads_to = self.paths(&order);
        let span = |(index, operand): (usize, &Operand)| {
            let place = operand.place?;
            Some((index, place.section, place.offset..place.offset + operand.form.bytes() as u64))
        };
        let spans: Vec<(usize, Handle, Range<u64>)> =
            self.plan.operands.iter().enumerate().filter_map(span).collect();
        for (written, section, bytes) in &spans {
            let Some(writer) = uses[*written].producer else { continue };
            for (other, other_section, other_bytes) in &spans {
                if section != other_section
                    || bytes.start >= other_bytes.end
                    || other_bytes.start >= bytes.end
                {
                    continue;
                }
                let mut users = uses[*other].readers.iter().chain(&uses[*other].producer);
                if let Some(&user) = users.find(|&&user| !leads_to(user, writer) && !leads_to(writer, user)) {
                    let Blueprint { operands, nodes, .. } = &self.plan;
                    return Err(Status::Fail.misuse(format!(
                        "{} and {} share memory, but nothing orders their nodes {} and {}",
                        operands[*written].name, operands[*other].name, nodes[writer].guid, nodes[user].guid
                    )));
                }
            }
        }
        Ok(())
    }

    /// Whether a path leads from one node to another, or they are the same.
    fn paths(&self, order: &[usize]) -> impl Fn(usize, usize) -> bool + use<> {
        let words = order.len().div_ceil(64);
        let mut reached = vec![0_u64; order.len() * words];
        for &node in order.iter().rev() {
            reached[node * words + node / 64] |= 1 << (node % 64);
            for &follower in &self.followers[node] {
                (0..words).for_each(|word| reached[node * words + word] |= reached[follower * words + word]);
            }
        }
        move |from, to| reached[from * words + to / 64] >> (to % 64) & 1 == 1
    }
}

#[derive(Clone, Default)]
struct Uses {
    producer: Option<usize>,
    readers: Vec<usize>,
}

fn uses(plan: &Blueprint) -> Result<Vec<Uses>> {
    let mut uses = vec![Uses::default(); plan.operands.len()];
    for (index, node) in plan.nodes.iter().enumerate() {
        node.inputs.iter().for_each(|&input| uses[input].readers.push(index));
        for &output in &node.outputs {
            require!(
                uses[output].producer.replace(index).is_none(),
                "two nodes write {}",
                plan.operands[output].name
            );
        }
    }
    for (Operand { name, place, .. }, uses) in plan.operands.iter().zip(&uses) {
        require!(place.is_some() || uses.producer.is_some(), "{name} is an input, but is not persistent");
    }
    // A kernel's spare outputs may lie in the workspace, but a node with nothing else is a lost result.
    let is_kept = |&output: &usize| plan.operands[output].place.is_some() || !uses[output].readers.is_empty();
    for node in &plan.nodes {
        require!(node.outputs.iter().any(is_kept), "no output of a {} is persistent or read", node.guid);
    }
    Ok(uses)
}
