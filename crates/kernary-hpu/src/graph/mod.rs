//! Formulas as graphs of Synapse's stock kernels. Nothing here calls Synapse.
//!
//! Shapes and axes are row-major, as everywhere in kernary; [`wire`] alone knows that Synapse's are reversed.
//! An op need not think of empty tensors or unwanted results: an empty value has no node, equal nodes are
//! made once, and whatever no output needs is dropped.

mod blueprint;
mod exponent;
pub(crate) mod fused;
mod math;
mod region;
mod shape;
mod value;
mod wide;
pub(crate) mod wire;

use std::cell::RefCell;
use std::collections::HashMap;

pub(crate) use blueprint::{Blueprint, Node, Tensor};
pub(crate) use exponent::{BIAS, FRACTION_BITS, INFINITY_BITS, Magnitude};
pub(crate) use region::{Home, Region, Section};
pub(crate) use value::{Float, Int, Mask, Raw, Value};
pub(crate) use wide::Wide;
pub(crate) use wire::Elem;
use wire::Params;

/// A graph that is being described.
#[derive(Default)]
pub(crate) struct Graph(RefCell<Draft>);

#[derive(Default)]
struct Draft {
    tensors: Vec<Tensor>,
    /// Each after those that it reads.
    nodes: Vec<Node>,
    sections: Vec<Section>,
    /// The first output of each node, by all that decides its results.
    known: HashMap<(String, Vec<u8>, Vec<usize>, Tensor), usize>,
}

impl Graph {
    fn tensor(&self, tensor: Tensor) -> Raw<'_> {
        let tensors = &mut self.0.borrow_mut().tensors;
        tensors.push(tensor);
        Raw::new(self, tensors.len() - 1)
    }

    /// A value that nothing produces, which only an empty one may be.
    fn empty(&self, elem: Elem, shape: &[usize]) -> Raw<'_> {
        assert!(shape.contains(&0), "{shape:?} is not empty");
        self.tensor(Tensor::new(elem, shape))
    }

    /// The result of the kernel `guid`.
    fn node<'g>(&'g self, guid: &str, params: Params, inputs: &[Raw<'g>], output: Tensor) -> Raw<'g> {
        if output.shape.contains(&0) {
            return self.tensor(output);
        }
        let [output] = self.node_of(guid, params, inputs, [output]);
        output
    }

    /// The results of the kernel `guid`. Synapse's kernels are never shown an empty tensor.
    fn node_of<'g, const N: usize>(
        &'g self,
        guid: &str,
        params: Params,
        inputs: &[Raw<'g>],
        outputs: [Tensor; N],
    ) -> [Raw<'g>; N] {
        assert!(inputs.iter().all(|input| input.len() > 0), "{guid} is given an empty tensor");
        let params = params.encode(outputs[0].shape.len());
        let inputs: Vec<_> = inputs.iter().map(|input| input.id).collect();
        let Draft { tensors, nodes, known, .. } = &mut *self.0.borrow_mut();
        let key = (guid.to_owned(), params.clone(), inputs.clone(), outputs[0].clone());
        let first = *known.entry(key).or_insert_with(|| {
            let first = tensors.len();
            nodes.push(Node { guid: guid.into(), params, inputs, outputs: (first..first + N).collect() });
            tensors.extend(outputs);
            first
        });
        std::array::from_fn(|position| Raw::new(self, first + position))
    }

    /// What Synapse compiles, and the memory that each of its sections stands for.
    pub fn finish(self) -> (Blueprint, Vec<Section>) {
        let Draft { tensors, nodes, sections, .. } = self.0.into_inner();
        Blueprint::new(tensors, nodes, sections)
    }
}
