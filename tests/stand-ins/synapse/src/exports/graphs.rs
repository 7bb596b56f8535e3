//! Graphs, sections, tensors and nodes.

use std::ffi::c_int;

use super::{List, Out, Text, export};
use crate::abi::{DATA_TENSOR, GEOMETRY_SIZES, HABANA_DIM_MAX, Handle, TensorGeometry};
use crate::graph::Place;
use crate::refusal::{Result, require};

export! { call, runtime;
    fn synGraphCreate(graph: Out<Handle>, device_type: c_int) {
        graph.set(runtime.create_graph(device_type)?)
    }
    fn synGraphDestroy(graph: Handle) {
        runtime.destroy_graph(graph)
    }
    fn synSectionCreate(section: Out<Handle>, descriptor: u64, graph: Handle) {
        require!(descriptor == 0, InvalidArgument, "a section's descriptor must be 0");
        section.set(runtime.create_section(graph)?)
    }
    fn synSectionSetPersistent(section: Handle, is_persistent: bool) {
        runtime.set_persistent(section, is_persistent)
    }
    fn synSectionDestroy(section: Handle) {
        runtime.sections.remove(section).map(drop)
    }
    fn synTensorHandleCreate(tensor: Out<Handle>, graph: Handle, tensor_type: c_int, name: Text) {
        require!(tensor_type == DATA_TENSOR, Unsupported, "only data tensors are modelled");
        tensor.set(runtime.create_tensor(graph, name.optional())?)
    }
    fn synTensorSetGeometry(tensor: Handle, geometry: List<TensorGeometry>, geometry_type: c_int) {
        require!(geometry_type == GEOMETRY_SIZES, Unsupported, "only static sizes are modelled");
        let TensorGeometry { sizes, dims } = &geometry.get(1)?[0];
        runtime.set_sizes(tensor, &sizes[..HABANA_DIM_MAX.min(*dims as usize)])
    }
    fn synTensorSetDeviceDataType(tensor: Handle, data_type: c_int) {
        runtime.set_dtype(tensor, data_type)
    }
    fn synTensorAssignToSection(tensor: Handle, section: Handle, offset: u64) {
        runtime.assign(tensor, Place { section, offset })
    }
    fn synTensorDestroy(tensor: Handle) {
        runtime.destroy_tensor(tensor)
    }
    fn synNodeCreate(
        graph: Handle, inputs: List<Handle>, outputs: List<Handle>, input_count: u32, output_count: u32,
        params: List<u8>, params_size: u32, guid: Text, _name: Text,
        input_layouts: List<Text>, output_layouts: List<Text>,
    ) {
        no_layouts([&input_layouts, &output_layouts])?;
        let (inputs, outputs) = (inputs.get(input_count)?, outputs.get(output_count)?);
        runtime.add_node(graph, guid.get()?, params.get(params_size)?, inputs, outputs).map(drop)
    }
    fn synNodeCreateWithId(
        graph: Handle, inputs: List<Handle>, outputs: List<Handle>, input_count: u32, output_count: u32,
        params: List<u8>, params_size: u32, guid: Text, _name: Text, id: Out<u64>,
        input_layouts: List<Text>, output_layouts: List<Text>,
    ) {
        no_layouts([&input_layouts, &output_layouts])?;
        let (inputs, outputs) = (inputs.get(input_count)?, outputs.get(output_count)?);
        id.set(runtime.add_node(graph, guid.get()?, params.get(params_size)?, inputs, outputs)?)
    }
    fn synNodeDependencySet(
        graph: Handle, blocking: List<u64>, blocked: List<u64>, blocking_count: u32, blocked_count: u32,
    ) {
        runtime.order(graph, blocking.get(blocking_count)?, blocked.get(blocked_count)?)
    }
}

fn no_layouts(layouts: [&List<Text>; 2]) -> Result {
    require!(layouts.iter().all(|list| list.0.is_null()), Unsupported, "data layouts are not modelled");
    Ok(())
}
