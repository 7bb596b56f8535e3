//! A finished graph.

use super::{Elem, Section};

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
        (Self { tensors: kept, nodes: needed_nodes }, bound)
    }
}
