//! How a pass is cut into tasks, and a task into tiles. Both depend on the problem alone, and so does every sum's order.

use std::ops::Range;

use kernary_core::formula::lowering::{Extent, Formula};

use crate::blocks::{BLOCK, pieces};
use crate::parallel::{self, GRAIN};

/// The least rows in a task that reduces columns, so that its partial results are small beside its data.
const LEAST_BAND: usize = 32;

pub(super) struct Tiling {
    /// The rows and columns that the pass goes over.
    pub(super) whole: [usize; 2],
    /// Whether the pass's rows are taken as one, so that where they end costs nothing.
    pub(super) is_flat: bool,
    /// The most rows and columns in a task. Neither is 0.
    pub(super) task: [usize; 2],
    /// Likewise in a tile. One of several rows has all their columns.
    pub(super) tile: [usize; 2],
}

impl Tiling {
    pub(super) fn new(pass: &Formula) -> Self {
        let is_flat =
            pass.is_elementwise() && pass.tensors.iter().all(|tensor| tensor.operand.layout.is_contiguous());
        let stores_rows = pass.stores.iter().any(|store| pass.tensors[store.tensor].extent == Extent::PerRow);
        let whole = match [pass.rows, pass.width] {
            [rows, width] if is_flat => [1, rows * width],
            // Empty rows may be countless.
            [_, 0] if !stores_rows => [0, 0],
            whole => whole,
        };
        let [rows, width] = whole.map(|len| len.max(1));
        let needs_whole_rows = stores_rows || pass.nodes.iter().any(|node| node.reduces_row());
        let task_width = if needs_whole_rows { width } else { width.min(GRAIN) };
        let tile = [(BLOCK / width).clamp(1, rows), width.min(BLOCK)];
        let mut task_height = (GRAIN / task_width).max(1).next_multiple_of(tile[0]);
        if pass.nodes.iter().any(|node| node.spans_rows() && node.extent == Extent::PerColumn) {
            task_height = parallel::part_len(rows, task_height.max(LEAST_BAND));
        }
        Self { whole, is_flat, task: [task_height, task_width], tile }
    }

    /// The tasks down and across. Rows with no columns are still visited.
    pub(super) fn grid(&self) -> [usize; 2] {
        [self.whole[0].div_ceil(self.task[0]), self.whole[1].div_ceil(self.task[1]).max(1)]
    }

    /// The rows and columns of each task, in row-major order.
    pub(super) fn tasks(&self) -> impl Iterator<Item = [Range<usize>; 2]> + Send {
        let [down, across] = self.grid();
        (0..down * across).map(move |task| {
            [(0, task / across), (1, task % across)]
                .map(|(dim, at)| at * self.task[dim]..self.whole[dim].min((at + 1) * self.task[dim]))
        })
    }

    /// The rows (`dim` 0) or the columns (1) of each of a task's tiles.
    pub(super) fn tiles(
        &self,
        task: &[Range<usize>; 2],
        dim: usize,
    ) -> impl Iterator<Item = Range<usize>> + use<> {
        pieces(task[dim].clone(), self.tile[dim])
    }

    /// Whether a tile has all of its task's columns, so that what one sweep loads serves the next.
    pub(super) fn has_whole_rows(&self) -> bool {
        self.tile[1] == self.task[1]
    }

    /// The running results that a task keeps for a reduction to `extent`. Each row of a tile has its own.
    pub(super) fn totals_len(&self, extent: Extent) -> usize {
        match extent {
            Extent::One => 1,
            Extent::PerRow => self.tile[0],
            Extent::PerColumn | Extent::PerElement => self.tile[0] * self.task[1],
        }
    }
}
