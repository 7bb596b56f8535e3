//! A finished graph.

use std::collections::HashSet;

use super::{Elem, Section};

/// The compiler makes the output of these a view of their input, so whatever reads the one reads the other.
const VIEWS: &[&str] = &["reshape", "slice_axis", "broadcast", "strided_view", "reinterpret_cast"];

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tensor {
    pub elem: Elem,
    pub shape: Vec<usize>,
    /// The section that it starts, if it is an input or output. Other tensors live in the workspace.
    pub section: Option<usize>,
}

impl Tensor {
    pub fn new(elem: Elem, shape: &[usize]) -> Self {
        Self { elem, shape: shape.into(), section: None }
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Node {
    pub guid: String,
    pub params: Vec<u8>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
}

/// All that a recipe is compiled from. It names no memory, so equal graphs share one recipe.
#[derive(Debug, PartialEq, Eq, Hash)]
pub(crate) struct Blueprint {
    pub tensors: Vec<Tensor>,
    pub nodes: Vec<Node>,
    /// Nodes that read what another overwrites, and that one, where no flow of data orders them.
    pub orderings: Vec<(Vec<usize>, usize)>,
}

/// The position of `item` among those `kept`, which it joins on its first use.
fn renumber<T>(
    item: usize,
    numbers: &mut [Option<usize>],
    kept: &mut Vec<T>,
    keep: impl FnOnce() -> T,
) -> usize {
    *numbers[item].get_or_insert_with(|| {
        kept.push(keep());
        kept.len() - 1
    })
}

impl Blueprint {
    /// Keeps only what the outputs need.
    pub(super) fn new(
        tensors: Vec<Tensor>,
        nodes: Vec<Node>,
        sections: Vec<Section>,
    ) -> (Self, Vec<Section>) {
        let mut is_needed: Vec<_> = tensors.iter().map(|tensor| tensor.section.is_some()).collect();
        let mut needed_nodes = Vec::new();
        for node in nodes.into_iter().rev() {
            if node.outputs.iter().any(|&output| is_needed[output]) {
                node.inputs.iter().for_each(|&input| is_needed[input] = true);
                needed_nodes.push(node);
            }
        }
        needed_nodes.reverse();

        let (mut kept, mut numbers) = (Vec::new(), vec![None; tensors.len()]);
        for id in needed_nodes.iter_mut().flat_map(|node| node.inputs.iter_mut().chain(&mut node.outputs)) {
            *id = renumber(*id, &mut numbers, &mut kept, || tensors[*id].clone());
        }
        let (mut bound, mut numbers) = (Vec::new(), vec![None; sections.len()]);
        for id in kept.iter_mut().filter_map(|tensor| tensor.section.as_mut()) {
            *id = renumber(*id, &mut numbers, &mut bound, || sections[*id].clone());
        }
        let orderings = orderings(&kept, &needed_nodes, bound.len());
        (Self { tensors: kept, nodes: needed_nodes, orderings }, bound)
    }
}

fn orderings(tensors: &[Tensor], nodes: &[Node], sections: usize) -> Vec<(Vec<usize>, usize)> {
    let mut producers = vec![None; tensors.len()];
    let mut viewed: Vec<_> = tensors.iter().map(|tensor| tensor.section).collect();
    let (mut readers, mut writers) = (vec![Vec::new(); sections], Vec::new());
    for (index, node) in nodes.iter().enumerate() {
        node.inputs.iter().filter_map(|&input| viewed[input]).for_each(|read| readers[read].push(index));
        node.outputs.iter().for_each(|&output| producers[output] = Some(index));
        writers.extend(tensors[node.outputs[0]].section.map(|section| (section, index)));
        if VIEWS.contains(&node.guid.as_str()) {
            viewed[node.outputs[0]] = viewed[node.inputs[0]];
        }
    }
    let unordered = |(section, writer): (usize, usize)| {
        let (mut earlier, mut pending) = (HashSet::new(), vec![writer]);
        while let Some(index) = pending.pop().filter(|_| !readers[section].is_empty()) {
            if earlier.insert(index) {
                pending.extend(nodes[index].inputs.iter().filter_map(|&input| producers[input]));
            }
        }
        let readers: Vec<_> = readers[section].iter().copied().filter(|&node| earlier.insert(node)).collect();
        (!readers.is_empty()).then_some((readers, writer))
    };
    writers.into_iter().filter_map(unordered).collect()
}
