//! Rows too short to fill a vector well, turned so that each lane has a row.
//!
//! A *panel* is as many whole rows as fit a block, in *groups* of [`LANES`]. A group is a vector for each column.
//! Turning costs about a cycle an element at any width, where visiting each row would cost hundreds a row.

use std::ops::Range;

use crate::blocks::{BLOCK, Buffer, load_rows, pieces, store_rows};
use crate::operands::{Matrix, Tile};
use crate::simd::{Isa, LANES};

/// Rows with fewer elements than this go in panels.
pub(crate) const NARROW: usize = 4 * LANES;

/// One column of a group.
pub(crate) type Column = [f32; LANES];

/// Turns panels of one width. Each task has its own.
pub(crate) struct Panels {
    isa: Isa,
    width: usize,
    /// Where each element goes, in the order of the rows.
    places: [u16; BLOCK],
    unturned: Buffer,
}

impl Panels {
    /// For panels of `rows`, which are narrow but not empty.
    pub(crate) fn new(isa: Isa, rows: usize, width: usize) -> Self {
        let mut places = [0; BLOCK];
        for (row, places) in places.chunks_exact_mut(width).take(rows).enumerate() {
            let first = row / LANES * LANES * width + row % LANES;
            places.iter_mut().zip((first..).step_by(LANES)).for_each(|(place, at)| *place = at as u16);
        }
        Self { isa, width, places, unturned: Buffer::default() }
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
        let (values, turned) = (self.unturned.first(rows.len() * self.width), buffer.first(BLOCK));
        load_rows(self.isa, matrix.part(rows.clone(), 0..self.width), values);
        for (&value, &place) in values.iter().zip(&self.places) {
            turned[usize::from(place) % BLOCK] = value;
        }
        &mut turned.as_chunks_mut().0[..rows.len().div_ceil(LANES) * self.width]
    }

    /// Stores the groups that [`read`](Self::read) last put in `buffer`, as they are now.
    pub(crate) fn write(&mut self, tile: &mut Tile<'_>, rows: Range<usize>, buffer: &mut Buffer) {
        let (values, turned) = (self.unturned.first(rows.len() * self.width), buffer.first(BLOCK));
        for (value, &place) in values.iter_mut().zip(&self.places) {
            *value = turned[usize::from(place) % BLOCK];
        }
        store_rows(self.isa, tile.band(rows), values);
    }
}
