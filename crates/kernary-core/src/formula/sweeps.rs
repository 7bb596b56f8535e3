//! Dividing a pass into loops over a row.

use super::lowering::{Extent, Formula, Id, Operation, Store};

/// One loop over the columns of a row, and what comes before it. It needs only the reductions of earlier sweeps.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Sweep {
    /// The nodes to compute first, in order. They do not vary along the row, and later sweeps use them too.
    pub per_row: Vec<Id>,
    /// Stores to tensors with a value for each row, to make next.
    pub row_stores: Vec<Store>,
    /// The nodes to compute at each column, in order. Another sweep may have some of them again.
    pub per_element: Vec<Id>,
    /// The reductions that take a term from each column. One of a row is complete after the loop.
    pub reductions: Vec<Id>,
    /// The stores to make at each column.
    pub stores: Vec<Store>,
}

impl Sweep {
    /// Whether there is anything to do at each column.
    pub fn has_loop(&self) -> bool {
        !self.reductions.is_empty() || !self.stores.is_empty()
    }
}

impl Formula {
    /// The loops of a [pass](super::lowering::Passes). The stores of reductions that span rows are in none of them.
    pub fn sweeps(&self) -> Vec<Sweep> {
        // The first sweep that can use each node.
        let mut stages = Vec::new();
        for node in &self.nodes {
            let ready = node.operation.operands().map(|operand| stages[operand]).max().unwrap_or(0);
            stages.push(ready + usize::from(node.reduces_row()));
        }
        let mut sweeps = vec![Sweep::default(); stages.iter().max().map_or(1, |last| last + 1)];
        let extent = |store: &Store| self.tensors[store.tensor].extent;
        let in_loop = self.stores.iter().filter(|store| extent(store) != Extent::PerRow);
        let writing = in_loop.map(|store| stages[store.value]).max().unwrap_or(0);
        for (id, node) in self.nodes.iter().enumerate() {
            match node.operation {
                Operation::Reduce(..) if node.spans_rows() => sweeps[writing].reductions.push(id),
                Operation::Reduce(..) => sweeps[stages[id] - 1].reductions.push(id),
                _ if node.extent.has_columns() => {}
                _ => sweeps[stages[id]].per_row.push(id),
            }
        }
        for &store in &self.stores {
            match extent(&store) {
                Extent::PerRow => sweeps[stages[store.value]].row_stores.push(store),
                Extent::PerElement => sweeps[writing].stores.push(store),
                Extent::One | Extent::PerColumn => {}
            }
        }
        for sweep in &mut sweeps {
            let terms = sweep.reductions.iter().flat_map(|&id| self.nodes[id].operation.operands());
            let roots = terms.chain(sweep.stores.iter().map(|store| store.value));
            sweep.per_element = self.cone(roots, |node| node.extent.has_columns());
        }
        sweeps
    }
}
