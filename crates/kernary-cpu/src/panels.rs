//! Rows too short to fill a vector well, turned so that each lane has a row.
//!
//! A *panel* is as many whole rows as fit a block, in *groups* of [`LANES`]. A group is a vector for each column.
//! Turning goes by squares of four, and costs about a cycle an element at most, where visiting each row would cost hundreds a row.

use std::ops::Range;

use crate::blocks::{BLOCK, Buffer, load_rows, pieces, store_rows};
use crate::operands::{Matrix, Tile};
use crate::simd::square::{Of32Bits, transposed};
use crate::simd::{Isa, LANES};

/// The side of the squares that are turned.
const SIDE: usize = 4;

/// Rows with fewer elements than this go in panels.
pub(crate) const NARROW: usize = 4 * LANES;

/// One column of a group.
pub(crate) type Column = [f32; LANES];

/// Turns panels of one width. Each task has its own.
pub(crate) struct Panels {
    isa: Isa,
    width: usize,
    /// A square may reach beyond the last row.
    unturned: [f32; BLOCK + SIDE],
}

impl Panels {
    /// For rows that are narrow but not empty.
    pub(crate) fn new(isa: Isa, width: usize) -> Self {
        Self { isa, width, unturned: [0.0; BLOCK + SIDE] }
    }

    /// The rows of each panel.
    pub(crate) fn cut(rows: Range<usize>, width: usize) -> impl Iterator<Item = Range<usize>> {
        pieces(rows, BLOCK / width / LANES * LANES)
    }

    /// The groups of a panel. Lanes beyond its last row may hold anything.
    pub(crate) fn read<'b>(
        &mut self,
        matrix: Matrix<'_>,
        rows: Range<usize>,
        buffer: &'b mut Buffer,
    ) -> &'b mut [Column] {
        let (width, mut ahead) = (self.width, matrix.ahead(rows.end, 0));
        load_rows(self.isa, matrix.part(rows.clone(), 0..width), &mut self.unturned[..rows.len() * width]);
        let panel = &mut buffer.first(BLOCK).as_chunks_mut().0[..rows.len().div_ceil(LANES) * width];
        for (group, start) in panel.chunks_exact_mut(width).zip((0..).step_by(LANES * width)) {
            (0..width).for_each(|_| ahead.fetch());
            for (columns, start) in group.chunks_mut(SIDE).zip((start..).step_by(SIDE)) {
                for lane in (0..LANES).step_by(SIDE) {
                    let square =
                        transposed::<Of32Bits, SIDE>(|row| &self.unturned[start + (lane + row) * width..]);
                    for (at, line) in square.iter().enumerate() {
                        if let Some(column) = columns.get_mut(at) {
                            column[lane..lane + SIDE].copy_from_slice(&**line);
                        }
                    }
                }
            }
        }
        panel
    }

    /// Stores the groups that [`read`](Self::read) last put in `buffer`, as they are now.
    pub(crate) fn write(&mut self, tile: &mut Tile<'_>, rows: Range<usize>, buffer: &mut Buffer) {
        let (width, mut ahead) = (self.width, tile.ahead(rows.end, 0));
        let panel: &[Column] = &buffer.first(BLOCK).as_chunks().0[..rows.len().div_ceil(LANES) * width];
        for (group, start) in panel.chunks_exact(width).zip((0..).step_by(LANES * width)) {
            (0..width).for_each(|_| ahead.fetch());
            // A row's last square may run into later rows, so it goes before what belongs there.
            for (index, columns) in group.chunks(SIDE).enumerate().rev() {
                let columns: [_; SIDE] = std::array::from_fn(|at| &columns[at.min(columns.len() - 1)]);
                for lane in (0..LANES).step_by(SIDE) {
                    let square = transposed::<Of32Bits, SIDE>(|col| &columns[col][lane..]);
                    for (row, line) in square.iter().enumerate() {
                        let first = start + index * SIDE + (lane + row) * width;
                        self.unturned[first..first + SIDE].copy_from_slice(&**line);
                    }
                }
            }
        }
        store_rows(self.isa, tile.band(rows.clone()), &self.unturned[..rows.len() * width]);
    }
}
