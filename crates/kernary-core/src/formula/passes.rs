//! Dividing a formula where one row needs a result from all the others.

use std::collections::HashSet;

use super::lowering::{Extent, Formula, Home, Id, Operation, Store, Tensor};
use crate::backend::{MAX_ALIGNMENT, Operand, Problem};
use crate::{DType, Layout, Refusal};

/// A formula as kernels that run in order.
///
/// In a pass, a reduction that [spans rows](super::lowering::Node::spans_rows) has an operand with a value for each
/// element, and its only use is one store to a tensor of its own extent. Every other store is to a tensor with a value
/// for each row or element. Work on vectors is a pass of one row.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Passes {
    /// The kernels.
    pub passes: Vec<Formula>,
    /// The room at the start of the scratch that they share, a multiple of [`MAX_ALIGNMENT`].
    pub scratch_bytes: usize,
}

impl Formula {
    /// Its passes, or the refusal of a layout in `p` that they cannot take.
    pub fn passes(&self, p: &Problem) -> Result<Passes, Refusal> {
        for tensor in &self.tensors {
            match tensor.home {
                Home::Slot(slot) if tensor.extent == Extent::PerElement => p.rows(slot).map(drop)?,
                Home::Slot(slot) if tensor.extent != Extent::One => p.require_contiguous(&[slot])?,
                Home::Slot(_) | Home::Scratch => {}
            }
        }
        let (cut, scratch_bytes) = self.cut()?;
        let mut waiting = Vec::from_iter(cut.stores.iter().map(|&store| cut.job(store)));
        let mut passes = Vec::new();
        // Vectors go first, so that as much as can be shares a reading of the matrix.
        while !waiting.is_empty() {
            let unwritten = HashSet::<_>::from_iter(waiting.iter().map(|job| job.store.tensor));
            let is_ready = |job: &Job| job.reads.is_disjoint(&unwritten);
            let domain = waiting.iter().filter(|job| is_ready(job)).map(|job| job.domain).min();
            let stores = waiting
                .extract_if(.., |job| is_ready(job) && Some(job.domain) == domain)
                .map(|job| job.store);
            let pass = cut.pruned(&Vec::from_iter(stores));
            passes.push(pass.over(domain.expect("a node comes after its operands"))?);
        }
        Ok(Passes { passes, scratch_bytes })
    }

    /// The same formula, in which every value that goes from one pass to another is stored and loaded.
    fn cut(&self) -> Result<(Self, usize), Refusal> {
        let mut uses = vec![0; self.nodes.len()];
        let operands = self.nodes.iter().flat_map(|node| node.operation.operands());
        operands.chain(self.stores.iter().map(|store| store.value)).for_each(|id| uses[id] += 1);
        let is_final = |id: Id| {
            let fits = |store: &Store| {
                store.value == id && self.tensors[store.tensor].extent == self.nodes[id].extent
            };
            uses[id] == 1 && self.stores.iter().any(fits)
        };

        let mut cut = Self { nodes: vec![], stores: vec![], ..self.clone() };
        let (mut ids, mut bytes) = (Vec::new(), 0);
        for (id, node) in self.nodes.iter().enumerate() {
            let mut operation = node.operation.with_operands(|operand| ids[operand]);
            if let Operation::Reduce(reduction, operand) = operation
                && cut.nodes[operand].extent == Extent::PerRow
                && cut.reads_matrix(operand)
            {
                operation = Operation::Reduce(reduction, cut.through_scratch(operand, &mut bytes)?);
            }
            let new = cut.push(operation, node.extent);
            ids.push(if node.spans_rows() && !is_final(id) {
                cut.through_scratch(new, &mut bytes)?
            } else {
                new
            });
        }
        cut.stores.extend(self.stores.iter().map(|&store| Store { value: ids[store.value], ..store }));
        Ok((cut, bytes))
    }

    fn reads_matrix(&self, value: Id) -> bool {
        self.cone([value], |_| true).iter().any(|&id| self.nodes[id].extent == Extent::PerElement)
    }

    fn through_scratch(&mut self, value: Id, bytes: &mut usize) -> Result<Id, Refusal> {
        let extent = self.nodes[value].extent;
        let (layout, offset) = (sized(Layout::new(DType::F32, &self.shape(extent)))?, *bytes);
        // Even an empty one takes room, since its offset is what tells it from the next.
        let end = bytes.saturating_add(layout.span_bytes().max(1).next_multiple_of(MAX_ALIGNMENT));
        *bytes = sized(Layout::new(DType::U8, &[end]))?.span_bytes();
        let tensor = self.adopt(Tensor { home: Home::Scratch, offset, operand: layout.into(), extent });
        self.stores.push(Store { tensor, value });
        Ok(self.push(Operation::Load(tensor), extent))
    }

    fn job(&self, store: Store) -> Job {
        let cone = self.cone([store.value], |_| true);
        let nodes = || cone.iter().map(|&id| self.nodes[id]);
        let domain = nodes().fold(self.tensors[store.tensor].extent, |extent, node| extent | node.extent);
        Job { store, domain, reads: nodes().filter_map(|node| node.operation.tensor()).collect() }
    }

    /// As a pass over a matrix with the values of `domain`.
    fn over(mut self, domain: Extent) -> Result<Self, Refusal> {
        if domain != Extent::PerElement {
            (self.rows, self.width) = (1, self.shape(domain).iter().product());
            let widened = |extent| if extent == domain { Extent::PerElement } else { extent };
            self.tensors.iter_mut().for_each(|tensor| tensor.extent = widened(tensor.extent));
            self.nodes.iter_mut().for_each(|node| node.extent = widened(node.extent));
            // What the host gives has one value, even in a pass of one element.
            for id in 0..self.nodes.len() {
                let operation = self.nodes[id].operation;
                if operation.tensor().is_none()
                    && !matches!(operation, Operation::Reduce(..) | Operation::Column)
                {
                    self.nodes[id].extent =
                        operation.operands().fold(Extent::One, |all, id| all | self.nodes[id].extent);
                }
            }
        }
        for index in 0..self.tensors.len() {
            let Tensor { operand: Operand { layout, .. }, extent, .. } = self.tensors[index];
            let shape = self.shape(extent);
            let rows = layout.rows().filter(|_| domain == Extent::PerElement && extent == domain);
            let strides = [rows.map_or(shape[1], |rows| rows.stride), 1];
            self.tensors[index].operand.layout = sized(Layout::strided(layout.dtype(), &shape, &strides))?;
        }
        Ok(self)
    }
}

struct Job {
    store: Store,
    /// What it must go over.
    domain: Extent,
    reads: HashSet<usize>,
}

fn sized(layout: crate::Result<Layout>) -> Result<Layout, Refusal> {
    layout.map_err(|error| Refusal::new(format!("needs too much scratch: {error}")))
}
