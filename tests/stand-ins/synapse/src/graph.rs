//! Graphs under construction.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::c_int;

use crate::abi::{DEVICE_GAUDI2, DEVICE_GAUDI3, Handle, MAX_DIMENSIONS_NUM, MAX_NAME_BYTES, Status};
use crate::array::Form;
use crate::dtype::DType;
use crate::handles;
use crate::refusal::{Result, require};
use crate::runtime::Runtime;

pub struct Graph {
    pub plan: Blueprint,
    names: BTreeSet<String>,
    node_ids: BTreeMap<u64, usize>,
    pub is_compiled: bool,
}

/// What a recipe is compiled from. Tensors and nodes are known by their places in it.
#[derive(Clone)]
pub struct Blueprint {
    pub device_type: c_int,
    pub operands: Vec<Operand>,
    pub nodes: Vec<Node>,
}

/// A tensor that a node uses, and that can therefore change no more.
#[derive(Clone)]
pub struct Operand {
    pub name: String,
    pub form: Form,
    /// `None` in the workspace.
    pub place: Option<Place>,
}

#[derive(Clone, Copy)]
pub struct Place {
    pub section: Handle,
    pub offset: u64,
}

#[derive(Clone)]
pub struct Node {
    pub guid: String,
    pub params: Vec<u8>,
    pub inputs: Vec<usize>,
    pub outputs: Vec<usize>,
    /// The nodes that `synNodeDependencySet` put before it.
    pub blockers: Vec<usize>,
}

pub struct Section {
    graph: Handle,
    is_persistent: bool,
    is_used: bool,
}

pub struct Tensor {
    graph: Handle,
    name: String,
    dtype: Option<DType>,
    sizes: Option<Vec<usize>>,
    place: Option<Place>,
    operand: Option<usize>,
}

impl Runtime {
    pub fn create_graph(&mut self, device_type: c_int) -> Result<Handle> {
        let is_known = [DEVICE_GAUDI2, DEVICE_GAUDI3].contains(&device_type);
        require!(is_known, InvalidArgument, "a graph for devices of type {device_type}");
        let plan = Blueprint { device_type, operands: Vec::new(), nodes: Vec::new() };
        Ok(self.graphs.add(Graph {
            plan,
            names: BTreeSet::new(),
            node_ids: BTreeMap::new(),
            is_compiled: false,
        }))
    }

    /// Its tensors go with it, but its sections do not.
    pub fn destroy_graph(&mut self, graph: Handle) -> Result {
        self.graphs.remove(graph)?;
        self.tensors.objects.retain(|_, tensor| tensor.graph != graph);
        Ok(())
    }

    pub fn create_section(&mut self, graph: Handle) -> Result<Handle> {
        self.graphs.get(graph)?;
        Ok(self.sections.add(Section { graph, is_persistent: true, is_used: false }))
    }

    pub fn set_persistent(&mut self, section: Handle, is_persistent: bool) -> Result {
        let section = self.sections.get_mut(section)?;
        require!(!section.is_used, ObjectAlreadyInitialized, "the section already holds a tensor");
        section.is_persistent = is_persistent;
        Ok(())
    }

    pub fn create_tensor(&mut self, graph: Handle, name: Option<String>) -> Result<Handle> {
        let name = name.unwrap_or_else(|| format!("unnamed_{:x}", handles::unique()));
        require!(name.len() < MAX_NAME_BYTES, InvalidArgument, "a tensor's name has {} bytes", name.len());
        let is_new = self.graphs.get_mut(graph)?.names.insert(name.clone());
        require!(is_new, NameIsAlreadyUsed, "two tensors are called {name}");
        Ok(self.tensors.add(Tensor { graph, name, dtype: None, sizes: None, place: None, operand: None }))
    }

    pub fn destroy_tensor(&mut self, tensor: Handle) -> Result {
        self.tensors.remove(tensor).map(drop)
    }

    fn unused_tensor(&mut self, tensor: Handle) -> Result<&mut Tensor> {
        let tensor = self.tensors.get_mut(tensor)?;
        require!(tensor.operand.is_none(), ObjectAlreadyInitialized, "a node already uses {}", tensor.name);
        Ok(tensor)
    }

    pub fn set_sizes(&mut self, tensor: Handle, sizes: &[u64]) -> Result {
        let len = sizes.iter().try_fold(1_u64, |len, &size| len.checked_mul(size));
        let is_usual =
            (1..=MAX_DIMENSIONS_NUM).contains(&sizes.len()) && matches!(len, Some(1..0x100_0000_0000));
        require!(is_usual, InvalidTensorDimensions, "sizes {sizes:?}: a tensor needs 1 to 5, none of them 0");
        self.unused_tensor(tensor)?.sizes = Some(sizes.iter().map(|&size| size as usize).collect());
        Ok(())
    }

    pub fn set_dtype(&mut self, tensor: Handle, code: c_int) -> Result {
        let dtype = DType::from_code(code);
        require!(dtype.is_some(), InvalidArgument, "data type {code:#x} is unknown");
        self.unused_tensor(tensor)?.dtype = dtype;
        Ok(())
    }

    pub fn assign(&mut self, tensor: Handle, place: Place) -> Result {
        let graph = self.unused_tensor(tensor)?.graph;
        let section = self.sections.get_mut(place.section)?;
        require!(section.graph == graph, InvalidArgument, "the section belongs to another graph");
        require!(section.is_persistent, Unsupported, "only persistent sections are modelled");
        section.is_used = true;
        self.unused_tensor(tensor)?.place = Some(place);
        Ok(())
    }

    /// Returns the node's id. Its kernel is looked up only by the compiler.
    pub fn add_node(
        &mut self,
        graph: Handle,
        guid: String,
        params: &[u8],
        inputs: &[Handle],
        outputs: &[Handle],
    ) -> Result<u64> {
        let mut operands = |tensors: &[Handle]| -> Result<Vec<usize>> {
            tensors.iter().map(|&tensor| self.operand(graph, tensor)).collect()
        };
        let (inputs, outputs) = (operands(inputs)?, operands(outputs)?);
        let Graph { plan, node_ids, is_compiled, .. } = self.graphs.get_mut(graph)?;
        require!(!*is_compiled, "the graph is already compiled");
        let id = handles::unique() as u64;
        node_ids.insert(id, plan.nodes.len());
        plan.nodes.push(Node { guid, params: params.into(), inputs, outputs, blockers: Vec::new() });
        Ok(id)
    }

    fn operand(&mut self, graph: Handle, tensor: Handle) -> Result<usize> {
        let (operands, tensor) =
            (&mut self.graphs.get_mut(graph)?.plan.operands, self.tensors.get_mut(tensor)?);
        let name = &tensor.name;
        require!(tensor.graph == graph, InvalidArgument, "{name} belongs to another graph");
        let (Some(dtype), Some(sizes)) = (tensor.dtype, &tensor.sizes) else {
            return Err(Status::InvalidArgument.misuse(format!("{name} lacks a geometry or a data type")));
        };
        Ok(*tensor.operand.get_or_insert_with(|| {
            operands.push(Operand { name: name.clone(), form: Form::new(dtype, sizes), place: tensor.place });
            operands.len() - 1
        }))
    }

    pub fn order(&mut self, graph: Handle, blocking: &[u64], blocked: &[u64]) -> Result {
        let Graph { plan, node_ids, .. } = self.graphs.get_mut(graph)?;
        require!(!blocking.is_empty() && !blocked.is_empty(), InvalidArgument, "a list of nodes is empty");
        let unknown = blocking.iter().chain(blocked).find(|id| !node_ids.contains_key(id));
        require!(unknown.is_none(), InvalidArgument, "the graph has no node {unknown:?}");
        for id in blocked {
            plan.nodes[node_ids[id]].blockers.extend(blocking.iter().map(|id| node_ids[id]));
        }
        Ok(())
    }
}
