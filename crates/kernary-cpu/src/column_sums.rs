//! Sums down the columns of a matrix whose rows are shared among tasks.
//!
//! Each band of rows adds a few at a time in f32 and carries those sums into f64, so accuracy does not fall
//! with the number of rows. There are at most [`MAX_PARTS`](parallel::MAX_PARTS) bands.

use std::ops::Range;

use crate::blocks::{BLOCK, Writer};
use crate::operands::Tile;
use crate::parallel;
use crate::simd::{Isa, vectorized};

pub(crate) struct ColumnSums<'a> {
    isa: Isa,
    output: Tile<'a>,
    scratch: &'a mut [f64],
}

/// One band's share of the sums.
pub(crate) struct Band<'a> {
    isa: Isa,
    carried: &'a mut [f64],
    recent: &'a mut [f32],
    recent_rows: usize,
}

/// The f64s that a band takes: a row of them, then a row of f32s, and a cache line to keep threads apart.
fn band_len(width: usize) -> usize {
    (width + width.div_ceil(2)).next_multiple_of(8) + 8
}

impl<'a> ColumnSums<'a> {
    /// Rows added in f32 before a carry.
    pub(crate) const RUN: usize = 32;

    pub(crate) fn scratch_len(bands: usize, width: usize) -> usize {
        bands.saturating_mul(band_len(width))
    }

    /// Sums over `bands` into the one row of `output`, taking what it needs from the front of `scratch`.
    pub(crate) fn new(isa: Isa, bands: usize, output: Tile<'a>, scratch: &mut &'a mut [f64]) -> Self {
        let len = Self::scratch_len(bands, output.cols().len());
        Self { isa, output, scratch: scratch.split_off_mut(..len).expect("the scratch that was asked for") }
    }

    /// A share for each band.
    pub(crate) fn bands(&mut self) -> impl Iterator<Item = Band<'_>> + Send {
        let (isa, width) = (self.isa, self.output.cols().len());
        self.scratch.chunks_exact_mut(band_len(width)).map(move |scratch| {
            scratch.fill(0.0);
            let (carried, recent) = scratch.split_at_mut(width);
            Band { isa, carried, recent: &mut bytemuck::cast_slice_mut(recent)[..width], recent_rows: 0 }
        })
    }

    /// Adds up the bands, which must all have been taken, and rounds once.
    pub(crate) fn finish(self) {
        let Self { isa, output, scratch } = self;
        let (width, scratch) = (output.cols().len(), &*scratch);
        parallel::for_each(scratch.len(), output.split([1, BLOCK]), |output| {
            let cols = output.cols();
            let totals = &mut [0.0; BLOCK][..cols.len()];
            for band in scratch.chunks_exact(band_len(width)) {
                totals.iter_mut().zip(&band[cols.clone()]).for_each(|(total, sum)| *total += sum);
            }
            Writer::new(isa, output).put(0, cols, |values| round(totals, values));
        });
    }
}

impl Band<'_> {
    /// The running sums that the current row is to be added to.
    pub(crate) fn terms(&mut self, cols: Range<usize>) -> &mut [f32] {
        &mut self.recent[cols]
    }

    /// Adds to one column, apart from any row.
    pub(crate) fn add(&mut self, col: usize, term: f32) {
        self.carried[col] += f64::from(term);
    }

    pub(crate) fn end_row(&mut self) {
        self.recent_rows += 1;
        if self.recent_rows == ColumnSums::RUN {
            accumulate(self.isa, self.recent, self.carried);
            self.recent.fill(0.0);
            self.recent_rows = 0;
        }
    }
}

impl Drop for Band<'_> {
    fn drop(&mut self) {
        if self.recent_rows > 0 {
            accumulate(self.isa, self.recent, self.carried);
        }
    }
}

vectorized! {
    pub(crate) fn accumulate(terms: &[f32], totals: &mut [f64]) {
        totals.iter_mut().zip(terms).for_each(|(total, &term)| *total += f64::from(term));
    }
}

pub(crate) fn round(totals: &[f64], values: &mut [f32]) {
    values.iter_mut().zip(totals).for_each(|(value, &total)| *value = total as f32);
}
