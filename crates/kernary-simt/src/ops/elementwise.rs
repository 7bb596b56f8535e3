//! The host side of `elementwise.h`.

use bytemuck::{Pod, Zeroable};

use super::matrix::{Matrix, vector_len};
use crate::{Launch, Source, source_file};

pub(super) const HEADER: crate::SourceFile = source_file!("elementwise.h");
pub(super) const THREADS: usize = 256;

/// The header's `Grid`.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub(super) struct Grid {
    rows: u64,
    width: u64,
}

/// How the elements of the first of some matrices are dealt out to threads.
pub(super) struct Deal {
    pub grid: Grid,
    vec: usize,
    /// How many such vectors make 16 bytes.
    narrowness: usize,
    turns: usize,
    one_row: bool,
}

impl Deal {
    fn new(first: Matrix, vec: usize, one_row: bool) -> Self {
        let (rows, width) = (first.rows.count as u64, first.rows.width as u64);
        let grid = if one_row { Grid { rows: 1, width: rows * width } } else { Grid { rows, width } };
        let narrowness = first.widest_vector() / vec;
        Self { grid, vec, narrowness, turns: narrowness, one_row }
    }

    /// For matrices of one shape, whose rows may be joined.
    pub fn joining_rows(matrices: &[Matrix]) -> Self {
        if !matrices.iter().all(Matrix::is_contiguous) {
            return Self::by_rows(matrices);
        }
        let first = matrices[0];
        let vec = vector_len(first.widest_vector(), |len| matrices.iter().all(|m| m.starts_aligned(len)));
        Self::new(first, vec, true)
    }

    pub fn by_rows(matrices: &[Matrix]) -> Self {
        let first = matrices[0];
        let vec = vector_len(first.widest_vector(), |len| matrices.iter().all(|m| m.is_aligned(len)));
        Self::new(first, vec, false)
    }

    /// Gives each thread at least so many vectors.
    pub fn turns(self, turns: usize) -> Self {
        Self { turns: self.turns.max(turns), ..self }
    }

    pub fn define(&self, source: Source) -> Source {
        (source.number("THREADS", THREADS).number("VEC", self.vec).number("TURNS", self.turns))
            .flag("NARROW", self.narrowness > 1)
            .flag("ONE_ROW", self.one_row)
    }

    pub fn launch(&self, entry: &'static str) -> Launch {
        let (rows, vectors) = (self.grid.rows as usize, (self.grid.width as usize).div_ceil(self.vec));
        let threads = match self.narrowness {
            1 => (rows * vectors).div_ceil(self.turns),
            _ => rows * vectors.div_ceil(self.turns),
        };
        Launch::new(entry, threads.div_ceil(THREADS), THREADS)
    }
}
