//! From a blueprint to a recipe, by Synapse's graph compiler.
#![allow(unsafe_code, reason = "Synapse's C interface")]

use std::ffi::{CString, c_int};
use std::ptr::{null, null_mut};

use kernary_core::Result;

use crate::generation::Generation;
use crate::graph::wire::reversed;
use crate::graph::{Blueprint, Node, Tensor};
use crate::synapse::{DATA_TENSOR, GEOMETRY_SIZES, Geometry, Handle, Owner, Synapse, call, create};

fn c_string(text: String) -> CString {
    CString::new(text).expect("names hold no NUL")
}

/// What a recipe calls the tensor with this number.
pub(crate) fn tensor_name(id: usize) -> CString {
    c_string(format!("tensor{id}"))
}

/// One of Synapse's graphs. Its tensors go with it, but its sections must go first.
struct Builder {
    synapse: &'static Synapse,
    sections: Vec<Owner>,
    tensors: Vec<Handle>,
    graph: Owner,
}

/// `name` is for Synapse's logs and profiles.
pub(crate) fn compile(
    synapse: &'static Synapse,
    generation: Generation,
    name: &str,
    blueprint: &Blueprint,
) -> Result<Owner> {
    // SAFETY: Synapse is initialized. It needs no card to compile.
    let graph = unsafe { create!(synapse, synGraphCreate(generation.device_type), synGraphDestroy)? };
    let mut builder = Builder { synapse, sections: Vec::new(), tensors: Vec::new(), graph };
    blueprint.tensors.iter().try_for_each(|tensor| builder.add_tensor(tensor))?;
    blueprint.nodes.iter().enumerate().try_for_each(|(id, node)| builder.add_node(id, node))?;
    let name = c_string(format!("kernary_{}", name.replace('/', "_")));
    // SAFETY: the graph and its sections are alive, and the recipe does not need them afterwards.
    unsafe { create!(synapse, synGraphCompile(builder.graph.get(), name.as_ptr(), null()), synRecipeDestroy) }
}

impl Builder {
    fn add_tensor(&mut self, tensor: &Tensor) -> Result<()> {
        let (synapse, graph, name) = (self.synapse, self.graph.get(), tensor_name(self.tensors.len()));
        let geometry = Geometry { sizes: reversed(&tensor.shape), rank: tensor.shape.len() as u32 };
        let mut handle = null_mut();
        // SAFETY: the handles are this graph's, and Synapse copies the name and the geometry.
        unsafe {
            call!(synapse, synTensorHandleCreate(&mut handle, graph, DATA_TENSOR, name.as_ptr()))?;
            call!(synapse, synTensorSetGeometry(handle, &geometry, GEOMETRY_SIZES))?;
            call!(synapse, synTensorSetDeviceDataType(handle, tensor.elem as c_int))?;
            if let Some(section) = tensor.section {
                // Sections are numbered in the order of their first use.
                if section == self.sections.len() {
                    self.sections.push(create!(synapse, synSectionCreate(0, graph), synSectionDestroy)?);
                    call!(synapse, synSectionSetPersistent(self.sections[section].get(), true))?;
                }
                call!(synapse, synTensorAssignToSection(handle, self.sections[section].get(), 0))?;
            }
        }
        self.tensors.push(handle);
        Ok(())
    }

    fn add_node(&self, id: usize, node: &Node) -> Result<()> {
        let [inputs, outputs] =
            [&node.inputs, &node.outputs].map(|ids| Vec::from_iter(ids.iter().map(|&id| self.tensors[id])));
        let (guid, name) = (c_string(node.guid.clone()), c_string(format!("{}.{id}", node.guid)));
        // Synapse reads the parameters as a struct, so they are given the alignment of one.
        let mut aligned = vec![0u64; node.params.len().div_ceil(size_of::<u64>())];
        let params = if aligned.is_empty() { null_mut() } else { aligned.as_mut_ptr().cast::<u8>() };
        // SAFETY: each array has the length given with it, and is copied. No layouts are named.
        unsafe {
            params.copy_from_nonoverlapping(node.params.as_ptr(), node.params.len());
            call!(
                self.synapse,
                synNodeCreate(
                    self.graph.get(),
                    inputs.as_ptr(),
                    outputs.as_ptr(),
                    inputs.len() as u32,
                    outputs.len() as u32,
                    params.cast(),
                    node.params.len() as u32,
                    guid.as_ptr(),
                    name.as_ptr(),
                    null_mut(),
                    null_mut(),
                )
            )
        }
    }
}
