//! How teams go over the matrix of a pass.

use std::ops::Range;

use kernary_core::formula::lowering::{self, Extent, Formula, Id, Operation, Reduction, Store, Sweep};
use kernary_core::{DType, Refusal};

use crate::capabilities::{Capabilities, QUADS_OF_A_REDUCTION, require_few_iterations};
use crate::dispatch::Access;
use crate::matrix::{Home, Matrix};
use crate::teams::Teams;

/// Rows of up to so many stripes keep their one team, however few they are.
const FEW_STRIPES: usize = 32;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Schedule {
    /// A team keeps its stripe in registers through all sweeps. If rows are reduced, that stripe is the whole row.
    Resident,
    /// A team reads its row again for each sweep, mostly from cache.
    Streamed,
    /// Each sweep is a dispatch with a team for each stripe, and the reductions of rows go through scratch.
    Staged,
}

pub(super) struct Pass {
    pub formula: Formula,
    /// With only the nodes that the stores need.
    pub sweeps: Vec<Sweep>,
    pub teams: Teams,
    pub schedule: Schedule,
    /// Whether a row's quads start where those of memory do, up to three elements before the row.
    pub shifts: bool,
    /// The reductions of rows that go through scratch.
    pub staged_reductions: Vec<Id>,
    /// The most columns that fit a binding.
    pub most_columns: usize,
    /// The most rows or stripes that one team may go through.
    pub most_iterations: usize,
}

impl Pass {
    /// The part of `whole` that makes `stores`.
    pub fn new(whole: &Formula, stores: &[Store], capabilities: &Capabilities) -> Result<Self, Refusal> {
        let mut formula = whole.clone();
        formula.stores = stores.into();
        let sweeps = live_sweeps(&formula);
        let is_dense = |tensor: &lowering::Tensor| tensor.operand.layout.is_contiguous();
        if formula.is_elementwise() && formula.tensors.iter().all(is_dense) {
            (formula.rows, formula.width) = (1, formula.rows * formula.width);
        } else if formula.width == 0 && sweeps.iter().all(|sweep| sweep.row_stores.is_empty()) {
            formula.rows = 0;
        }

        let reductions = || sweeps.iter().flat_map(|sweep| sweep.reductions.iter().copied());
        let giving = |extent| Vec::from_iter(reductions().filter(|&id| formula.nodes[id].extent == extent));
        let (of_rows, of_columns) = (giving(Extent::PerRow), giving(Extent::PerColumn).len());
        let striped =
            (0..formula.tensors.len()).filter(|&tensor| access(&formula, tensor) == Access::Stripes);
        let striped = Vec::from_iter(striped.map(|tensor| matrix(&formula, tensor)));
        // A column's sum stays with one thread, so it cannot shift from row to row.
        let shifts =
            of_columns == 0 && striped.iter().any(|matrix| !matrix.is_empty() && !matrix.is_aligned(4));

        let shape @ [rows, width] = [formula.rows, formula.width + if shifts { 3 } else { 0 }];
        let teams = match (of_rows.len(), of_columns) {
            (0, _) => Teams::on_stripes(shape),
            // So many reductions come with values that fill the registers.
            (4.., _) => Teams::on_rows(capabilities, shape, 4),
            (_, 0) => Teams::on_rows(capabilities, shape, 8),
            _ => Teams::on_rows(capabilities, shape, 6),
        };
        // In an iteration, every sweep may move every tensor.
        let of_shares = of_columns * teams.held * (1 + teams.in_workgroup() / 4);
        let moved = teams.held * striped.len() * if teams.fits { 2 } else { sweeps.len() + 1 };
        let quads = moved + of_shares + reductions().count() * QUADS_OF_A_REDUCTION;
        require_few_iterations(quads)?;
        let most_iterations = capabilities.loop_limit(quads);

        let sizes = formula.tensors.iter().filter(|tensor| tensor.extent.has_columns());
        let column_bytes =
            sizes.fold(4 * of_columns.max(1), |most, it| most.max(it.operand.layout.dtype().size()));
        let most_columns = capabilities.span_bytes() / column_bytes;
        let stripes = width.div_ceil(teams.stripe());
        let schedule = if of_rows.is_empty() || teams.fits && formula.width <= most_columns {
            Schedule::Resident
        } else if of_columns == 0
            && formula.width <= most_columns
            && stripes <= most_iterations.min(rows.max(FEW_STRIPES))
        {
            Schedule::Streamed
        } else {
            Schedule::Staged
        };
        let staged_reductions = if schedule == Schedule::Staged { of_rows } else { Vec::new() };
        Ok(Self {
            formula,
            sweeps,
            teams,
            schedule,
            shifts,
            staged_reductions,
            most_columns,
            most_iterations,
        })
    }

    /// The sweeps of each shader.
    pub fn stages(&self) -> impl Iterator<Item = Range<usize>> {
        let each = if self.schedule == Schedule::Staged { 1 } else { self.sweeps.len() };
        let has_work = |sweep: &Sweep| sweep.has_loop() || !sweep.row_stores.is_empty();
        crate::tiles::runs(0..self.sweeps.len(), each)
            .filter(move |run| self.sweeps[run.clone()].iter().any(has_work))
    }

    /// How the reduction `id` combines, and what.
    pub fn reduction(&self, id: Id) -> (Reduction, Id) {
        let Operation::Reduce(reduction, term) = self.formula.nodes[id].operation else {
            unreachable!("a sweep lists only reductions")
        };
        (reduction, term)
    }
}

fn live_sweeps(formula: &Formula) -> Vec<Sweep> {
    let mut is_live = vec![false; formula.nodes.len()];
    formula.stores.iter().for_each(|store| is_live[store.value] = true);
    for (id, node) in formula.nodes.iter().enumerate().rev() {
        node.operation.operands().for_each(|operand| is_live[operand] |= is_live[id]);
    }
    let mut sweeps = formula.sweeps();
    for sweep in &mut sweeps {
        for ids in [&mut sweep.per_row, &mut sweep.per_element, &mut sweep.reductions] {
            ids.retain(|&id| is_live[id]);
        }
    }
    sweeps
}

pub(super) fn is_label(formula: &Formula, tensor: usize) -> bool {
    DType::INDICES.contains(&formula.tensors[tensor].operand.layout.dtype())
}

/// Whether the tensor is an input with one value, which may be an element of a short vector.
pub(super) fn is_single(formula: &Formula, tensor: usize) -> bool {
    let extent = formula.tensors[tensor].extent;
    let has_one = extent == Extent::One || extent == Extent::PerElement && formula.shape(extent) == [1, 1];
    has_one
        && !is_label(formula, tensor)
        && formula.nodes.iter().any(|it| it.operation == Operation::Load(tensor))
}

pub(super) fn access(formula: &Formula, tensor: usize) -> Access {
    let has_columns = formula.tensors[tensor].extent.has_columns();
    if has_columns && !is_label(formula, tensor) && !is_single(formula, tensor) {
        return Access::Stripes;
    }
    Access::Elements
}

/// The tensor whose binding this one uses, and its column there. The elements of a short vector share a binding.
pub(super) fn binding_of(formula: &Formula, tensor: usize) -> (usize, usize) {
    let own = formula.tensors[tensor];
    if own.home == lowering::Home::Scratch || !is_single(formula, tensor) {
        return (tensor, 0);
    }
    let relatives = formula.tensors.iter().enumerate().filter(|(_, other)| other.home == own.home);
    let (first, lowest) = relatives.min_by_key(|(_, other)| other.offset).unwrap_or((tensor, &own));
    (first, (own.offset - lowest.offset) / own.operand.layout.dtype().size())
}

/// All of a tensor, and of any that share its binding. Labels are a column, whatever their extent.
pub(super) fn matrix(formula: &Formula, tensor: usize) -> Matrix {
    let lowering::Tensor { home, offset, operand, extent, .. } = formula.tensors[tensor];
    let home = if let lowering::Home::Slot(slot) = home { Home::Slot(slot) } else { Home::Scratch };
    let [rows, width] = formula.shape(extent);
    let new = |shape, stride| Matrix {
        offset,
        ..Matrix::new(home, operand.alignment, operand.layout.dtype(), shape, stride)
    };
    if is_label(formula, tensor) {
        return new([rows * width, 1], 1).in_words();
    }
    if is_single(formula, tensor) {
        let sharers = (0..formula.tensors.len()).map(|other| binding_of(formula, other));
        let last = sharers.filter(|&(binding, _)| binding == tensor).map(|(_, column)| column).max();
        return new([1, last.unwrap_or(0) + 1], 0);
    }
    new([rows, width], operand.layout.strides()[0])
}
