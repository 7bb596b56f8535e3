//! The host side of `elementwise.h`.

use kernary_core::Rows;

use super::matrix::{Matrix, vector_len};
use crate::{Launch, Param, Source, fields};

pub(super) const THREADS: usize = 256;

/// How the elements of the first of some matrices are dealt out to threads.
pub(super) struct Deal {
    rows: usize,
    width: usize,
    vec: usize,
    turns: usize,
    one_row: bool,
    /// The most elements from one row's start to the next, or to its own end, in any of the matrices.
    pitch: usize,
}

impl Deal {
    fn new(matrices: &[Matrix], vec: usize, one_row: bool) -> Self {
        let first = matrices[0];
        let pitch = matrices.iter().map(|matrix| matrix.rows.stride).fold(first.rows.width, usize::max);
        let Rows { count, width, .. } = first.rows;
        let (rows, width) = if one_row { (1, count * width) } else { (count, width) };
        // A thread keeps 16 bytes of each operand in flight.
        Self { rows, width, vec, turns: first.widest_vector() / vec, one_row, pitch }
    }

    /// For matrices of one shape, whose rows may be joined.
    pub fn joining_rows(matrices: &[Matrix]) -> Self {
        if !matrices.iter().all(Matrix::is_contiguous) {
            return Self::by_rows(matrices);
        }
        let first = matrices[0];
        let vec = vector_len(first.widest_vector(), |len| matrices.iter().all(|m| m.starts_aligned(len)));
        Self::new(matrices, vec, true)
    }

    pub fn by_rows(matrices: &[Matrix]) -> Self {
        let first = matrices[0];
        let vec = vector_len(first.widest_vector(), |len| matrices.iter().all(|m| m.is_aligned(len)));
        Self::new(matrices, vec, false)
    }

    /// Gives each thread at least so many vectors.
    pub fn turns(self, turns: usize) -> Self {
        Self { turns: self.turns.max(turns), ..self }
    }

    fn vectors_in_row(&self) -> usize {
        self.width.div_ceil(self.vec)
    }

    /// The header's `NEARBY`, which pays only over several turns.
    fn is_nearby(&self) -> bool {
        let rows_of_block = self.turns * THREADS / self.vectors_in_row().max(1) + 2;
        !self.one_row && self.turns > 1 && self.pitch.saturating_mul(rows_of_block) < 1 << 31
    }

    pub fn grid(&self) -> impl Param + use<> {
        fields! { rows: self.rows, width: self.width }
    }

    pub fn define(&self, source: Source) -> Source {
        (source.number("THREADS", THREADS).number("VEC", self.vec).number("TURNS", self.turns))
            .flag("ONE_ROW", self.one_row)
            .flag("NEARBY", self.is_nearby())
    }

    pub fn launch(&self, entry: &'static str) -> Launch {
        let vectors = self.rows * self.vectors_in_row();
        Launch::new(entry, vectors.div_ceil(self.turns * THREADS), THREADS)
    }
}
