//! Sums down the columns of a matrix whose rows are shared among tasks.
//!
//! Each band of rows adds a few at a time in f32 and carries those sums into f64, so accuracy does not fall
//! with the number of rows. Bands too short to carry have no f64s, which would triple their traffic.
//! There are at most [`MAX_PARTS`](parallel::MAX_PARTS) bands.

use std::ops::Range;

use crate::blocks::{BLOCK, Writer};
use crate::operands::Tile;
use crate::parallel;
use crate::simd::{Isa, vectorized};

pub(crate) struct ColumnSums<'a> {
    isa: Isa,
    output: Tile<'a>,
    carries: bool,
    scratch: &'a mut [f64],
}

/// One band's share of the sums.
pub(crate) struct Band<'a> {
    isa: Isa,
    carried: &'a mut [f64],
    recent: &'a mut [f32],
    recent_rows: usize,
}

/// The f64s that a band takes: a row of f32s, a row of f64s if it carries, and a cache line to keep threads apart.
fn band_len(width: usize, carries: bool) -> usize {
    (width.div_ceil(2) + if carries { width } else { 0 }).next_multiple_of(8) + 8
}

impl<'a> ColumnSums<'a> {
    /// Rows added in f32 before a carry.
    pub(crate) const RUN: usize = 32;

    /// `carries` is needed for bands of more than [`RUN`](Self::RUN) rows, and for [`Band::add`].
    pub(crate) fn scratch_len(bands: usize, carries: bool, width: usize) -> usize {
        bands.saturating_mul(band_len(width, carries))
    }

    /// Sums over `bands` into the one row of `output`, taking what it needs from the front of `scratch`.
    pub(crate) fn new(
        isa: Isa,
        bands: usize,
        carries: bool,
        output: Tile<'a>,
        scratch: &mut &'a mut [f64],
    ) -> Self {
        let len = Self::scratch_len(bands, carries, output.cols().len());
        Self {
            isa,
            output,
            carries,
            scratch: scratch.split_off_mut(..len).expect("the scratch that was asked for"),
        }
    }

    /// A share for each band, which its task must [`clear`](Band::clear) first.
    pub(crate) fn bands(&mut self) -> impl Iterator<Item = Band<'_>> + Send {
        let (isa, width) = (self.isa, self.output.cols().len());
        let carried_len = if self.carries { width } else { 0 };
        self.scratch.chunks_exact_mut(band_len(width, self.carries)).map(move |scratch| {
            let (recent, carried) = scratch.split_at_mut(width.div_ceil(2));
            let recent = &mut bytemuck::cast_slice_mut(recent)[..width];
            Band { isa, carried: &mut carried[..carried_len], recent, recent_rows: 0 }
        })
    }

    /// Adds up the bands, which must all have been taken, and rounds once.
    pub(crate) fn finish(self) {
        let Self { isa, output, carries, scratch } = self;
        let (width, scratch) = (output.cols().len(), &*scratch);
        parallel::for_each(2 * scratch.len(), output.split([1, BLOCK]), |output| {
            let cols = output.cols();
            let totals = &mut [0.0; BLOCK][..cols.len()];
            for band in scratch.chunks_exact(band_len(width, carries)) {
                let (recent, carried) = band.split_at(width.div_ceil(2));
                accumulate(isa, &bytemuck::cast_slice(recent)[cols.clone()], totals);
                if carries {
                    totals.iter_mut().zip(&carried[cols.clone()]).for_each(|(total, sum)| *total += sum);
                }
            }
            Writer::new(isa, output).put(0, cols, |values| round(totals, values));
        });
    }
}

impl Band<'_> {
    /// Left to the task, since the queue is locked while a band is handed out.
    pub(crate) fn clear(&mut self) {
        self.recent.fill(0.0);
        self.carried.fill(0.0);
    }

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
        if self.recent_rows == ColumnSums::RUN && !self.carried.is_empty() {
            accumulate(self.isa, self.recent, self.carried);
            self.recent.fill(0.0);
            self.recent_rows = 0;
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
