//! A tensor of `[N, C, ..]` as a row for each group of channels, and the weights that go with such rows.

use std::ops::Range;

use kernary_core::backend::Problem;
use kernary_core::ops::families::Norm;

use crate::blocks::{Block, Buffer, Reader};
use crate::operands::Matrix;
use crate::simd::Isa;

#[derive(Clone, Copy)]
pub(super) struct Grouping {
    /// The number of rows, and their width.
    pub(super) shape: [usize; 2],
    groups: usize,
    channel_len: usize,
}

impl Grouping {
    pub(super) fn new(p: &Problem) -> Self {
        let &Norm { x, groups, .. } = Norm::of(p.op());
        let (x, groups) = (p.layout(x), p.integer(groups) as usize);
        // With no channels, nothing bounds the number of groups.
        let rows = if x.is_empty() { 0 } else { x.shape()[0] * groups };
        Self { shape: [rows, x.len() / rows.max(1)], groups, channel_len: x.shape()[2..].iter().product() }
    }

    /// The channels that a block has elements of.
    pub(super) fn channels(self, row: usize, cols: Range<usize>) -> Range<usize> {
        let start = row % self.groups * self.shape[1];
        (start + cols.start) / self.channel_len..(start + cols.end).div_ceil(self.channel_len)
    }

    /// Where in the block each of those channels lies.
    pub(super) fn runs(self, cols: Range<usize>) -> impl Iterator<Item = Range<usize>> {
        let offset = move |col: usize| col.clamp(cols.start, cols.end) - cols.start;
        self.channels(0, cols)
            .map(move |channel| offset(channel * self.channel_len)..offset((channel + 1) * self.channel_len))
    }
}

/// Reads a norm's weight or bias as a value for each element of a block.
pub(super) struct Affine<'a> {
    values: Reader<'a>,
    /// Present if there is a value for each channel, not for each column.
    grouping: Option<Grouping>,
    spread: Buffer,
}

impl<'a> Affine<'a> {
    #[inline]
    pub(super) fn new(
        isa: Isa,
        values: Option<Matrix<'a>>,
        absent: &'static Block,
        grouping: Option<Grouping>,
    ) -> Self {
        Self {
            values: Reader::or(isa, values, absent),
            grouping: values.and(grouping),
            spread: Buffer::default(),
        }
    }

    #[inline]
    pub(super) fn get(&mut self, row: usize, cols: Range<usize>) -> &[f32] {
        let Some(grouping) = self.grouping else { return self.values.get(0, cols) };
        let values = self.values.get(0, grouping.channels(row, cols.clone()));
        if values.len() == cols.len() {
            return values;
        }
        let spread = self.spread.first(cols.len());
        grouping.runs(cols).zip(values).for_each(|(run, &value)| spread[run].fill(value));
        spread
    }
}
