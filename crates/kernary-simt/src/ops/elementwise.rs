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
    one_row: bool,
}

impl Deal {
    /// For matrices of one shape, whose rows may be joined.
    pub fn joining_rows(matrices: &[Matrix]) -> Self {
        if !matrices.iter().all(Matrix::is_contiguous) {
            return Self::by_rows(matrices);
        }
        let first = matrices[0];
        let vec = vector_len(first.widest_vector(), |len| matrices.iter().all(|m| m.starts_aligned(len)));
        Self {
            grid: Grid { rows: 1, width: (first.rows.count * first.rows.width) as u64 },
            vec,
            one_row: true,
        }
    }

    pub fn by_rows(matrices: &[Matrix]) -> Self {
        let first = matrices[0];
        let vec = vector_len(first.widest_vector(), |len| matrices.iter().all(|m| m.is_aligned(len)));
        Self {
            grid: Grid { rows: first.rows.count as u64, width: first.rows.width as u64 },
            vec,
            one_row: false,
        }
    }

    pub fn define(&self, source: Source) -> Source {
        source.number("THREADS", THREADS).number("VEC", self.vec).flag("ONE_ROW", self.one_row)
    }

    pub fn launch(&self, entry: &'static str) -> Launch {
        let vectors = self.grid.rows as usize * (self.grid.width as usize).div_ceil(self.vec);
        Launch::new(entry, vectors.div_ceil(THREADS), THREADS)
    }
}
