//! The packed form of FP6 weights: six bits a code, with a vector lane for each output channel.
//!
//! A *panel* is [`LANES`] rows of the weight, stored as a run of *cells* along K. A cell holds [`CELL_DEPTH`]
//! codes of each row in three vectors of 16-bit words. Each word has two codes in its top twelve bits, and the
//! three low nibbles together hold two more. Rows and columns beyond the weight are zero.
//!
//! Block scales follow all the cells: for each panel, a byte a row for each block along K.

use std::ops::Range;

use fearless_simd::SimdInt;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::fp6_pack::{BLOCK, has_block_scales};
use kernary_core::{Layout, Refusal};

use super::{Format, power_of_two};
use crate::operands::Operands;
use crate::simd::{LANES, Vector, Words};

const NAME: &str = "cpu-panels-v1";
const BLOCK_SCALED_NAME: &str = "cpu-panels-v1+mx";

pub(super) const CELL_DEPTH: usize = 8;

pub(super) type Cell = [[u8; 2 * LANES]; 3];

/// The scale of one block in each row of a panel.
pub(super) type Scales = [u8; LANES];

/// The bytes of cells in a weight of this shape.
pub(super) fn cell_bytes(shape: &[usize]) -> usize {
    (shape[0].div_ceil(LANES) * shape[1].div_ceil(CELL_DEPTH)).saturating_mul(size_of::<Cell>())
}

/// The packed layout for the dtype and shape of `weight`.
pub(super) fn layout(weight: Layout, block_scaled: bool) -> Result<Layout, Refusal> {
    let shape = weight.shape();
    let (name, blocks) = if block_scaled { (BLOCK_SCALED_NAME, shape[1].div_ceil(BLOCK)) } else { (NAME, 0) };
    let scale_bytes = shape[0].next_multiple_of(LANES).saturating_mul(blocks);
    Layout::packed(weight.dtype(), shape, name, cell_bytes(shape).saturating_add(scale_bytes))
        .map_err(|_| Refusal::new(format!("needs a packed size that fits in memory, got {weight}")))
}

/// Refuses unless `slot` is unset or has the layout that this backend packs into.
pub(super) fn require(p: &Problem, slot: Slot) -> Result<(), Refusal> {
    let Some(found) = p.optional(slot) else { return Ok(()) };
    let needed = layout(found, has_block_scales(found))?;
    if found == needed {
        return Ok(());
    }
    let (needed_bytes, found_bytes) = (needed.span_bytes(), found.span_bytes());
    Err(Refusal::new(format!(
        "needs {slot} to be {needed} in {needed_bytes} bytes, got {found} in {found_bytes}; pack it on this device"
    )))
}

/// A packed weight.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    cells: &'a [Cell],
    scales: Option<&'a [Scales]>,
    depth: usize,
}

impl<'a> Panels<'a> {
    pub(super) fn of(operands: &Operands<'a>, slot: Slot) -> Self {
        let layout = operands.problem.layout(slot);
        let (cells, scales) = operands.slice::<u8>(slot).split_at(cell_bytes(layout.shape()));
        let scales = has_block_scales(layout).then_some(scales.as_chunks().0);
        Self { cells: bytemuck::cast_slice(cells), scales, depth: layout.shape()[1] }
    }

    /// The rows from `first` on, which starts a panel.
    pub(super) fn below(self, first: usize) -> Self {
        let skipped = |width| first / LANES * self.depth.div_ceil(width);
        let scales = self.scales.map(|scales| &scales[skipped(BLOCK)..]);
        Self { cells: &self.cells[skipped(CELL_DEPTH)..], scales, ..self }
    }

    /// The cells of the panel with `row` that cover `cols`, which start a cell.
    pub(super) fn cells(self, row: usize, cols: Range<usize>) -> &'a [Cell] {
        self.covering(self.cells, CELL_DEPTH, row, cols)
    }

    /// Likewise its block scales, if it has any. `cols` start a block.
    pub(super) fn scales(self, row: usize, cols: Range<usize>) -> Option<&'a [Scales]> {
        self.scales.map(|scales| self.covering(scales, BLOCK, row, cols))
    }

    fn covering<T>(self, all: &'a [T], width: usize, row: usize, cols: Range<usize>) -> &'a [T] {
        &all[row / LANES * self.depth.div_ceil(width)..][cols.start / width..cols.end.div_ceil(width)]
    }
}

/// Stores the low six bits of one row's codes in a cell.
pub(super) fn put(cell: &mut Cell, lane: usize, codes: [u8; CELL_DEPTH]) {
    let pair = |first: usize| u16::from(codes[first] & 63) << 10 | u16::from(codes[first + 1] & 63) << 4;
    for (which, vector) in cell.iter_mut().enumerate() {
        let word = pair(2 * which) | pair(6) >> (12 - 4 * which) & 15;
        vector[2 * lane..][..2].copy_from_slice(&word.to_ne_bytes());
    }
}

/// The codes of each column of a cell, in the top six bits of words whose other bits mean nothing.
#[inline(always)]
pub(super) fn columns<V: Vector>(cell: &Cell) -> [Words<V>; CELL_DEPTH] {
    let a = V::words(bytemuck::cast(cell[0]));
    let b = V::words(bytemuck::cast(cell[1]));
    let c = V::words(bytemuck::cast(cell[2]));
    let d = (a << 12) | ((b & 15) << 8) | ((c << 4) & (15 << 4));
    [a, a << 6, b, b << 6, c, c << 6, d, d << 6]
}

/// The values of one of a cell's [`columns`], divided by [`unit`].
///
/// With its sign in place and its exponent at the low end of f16's, a code reads as its value times a power of
/// two, subnormals included.
#[inline(always)]
pub(super) fn decode<V: Vector>(format: Format, column: Words<V>) -> V {
    let gap = format.mantissa_bits;
    V::from_f16((column.cast_signed() >> gap).cast_unsigned() & (1 << 15 | 31 << (10 - gap)))
}

/// The power of two that [`decode`] leaves out, so that a sum of products can be multiplied by it once.
#[inline(always)]
pub(super) fn unit<V: Vector>(format: Format) -> V {
    V::splat(power_of_two(15 - format.bias.cast_signed()))
}

/// The powers of two that block scales stand for. The least of them is subnormal.
#[inline(always)]
pub(super) fn decode_scales<V: Vector>(scales: &Scales) -> V {
    let mut words = [0; LANES];
    for lane in 0..LANES {
        words[lane] = (u16::from(scales[lane]) << 7).max(1 << 6);
    }
    V::from_bf16(V::words(words))
}
