//! The packed form of FP6 weights: six bits a code, with a vector lane for each output channel.
//!
//! A *panel* is [`LANES`] rows of the weight, stored as a run of *cells* along K. A cell holds [`CELL_DEPTH`]
//! codes of each row in three vectors of 16-bit words. Each word has two codes in its top twelve bits, and the
//! three low nibbles together hold two more. Rows and columns beyond the weight are zero.

use kernary_core::backend::{Problem, Slot};
use kernary_core::{Layout, Refusal};

use super::{Format, power_of_two};
use crate::simd::{LANES, Vector, Words};

const NAME: &str = "cpu-panels-v1";

pub(super) const CELL_DEPTH: usize = 8;

pub(super) type Cell = [[u8; 2 * LANES]; 3];

/// The packed layout for the dtype and shape of `weight`.
pub(super) fn layout(weight: Layout) -> Result<Layout, Refusal> {
    let cells = weight.shape()[0].div_ceil(LANES) * weight.shape()[1].div_ceil(CELL_DEPTH);
    Layout::packed(weight.dtype(), weight.shape(), NAME, cells.saturating_mul(size_of::<Cell>()))
        .map_err(|_| Refusal::new(format!("needs a packed size that fits in memory, got {weight}")))
}

/// Refuses unless `slot` is unset or has the layout that this backend packs into.
pub(super) fn require(p: &Problem, slot: Slot) -> Result<(), Refusal> {
    let Some(found) = p.optional(slot) else { return Ok(()) };
    let needed = layout(found)?;
    if found == needed {
        return Ok(());
    }
    let (needed_bytes, found_bytes) = (needed.span_bytes(), found.span_bytes());
    Err(Refusal::new(format!(
        "needs {slot} to be {needed} in {needed_bytes} bytes, got {found} in {found_bytes}; pack it on this device"
    )))
}

/// The cells of a weight with `depth` columns.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    cells: &'a [Cell],
    per_panel: usize,
}

impl<'a> Panels<'a> {
    pub(super) fn new(bytes: &'a [u8], depth: usize) -> Self {
        Self { cells: bytemuck::cast_slice(bytes), per_panel: depth.div_ceil(CELL_DEPTH) }
    }

    /// The cells of the panel with `row` that cover `cols`, which start a cell.
    pub(super) fn cells(self, row: usize, cols: std::ops::Range<usize>) -> &'a [Cell] {
        &self.cells[row / LANES * self.per_panel..][cols.start / CELL_DEPTH..cols.end.div_ceil(CELL_DEPTH)]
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
pub(super) fn columns<W: Words>(cell: &Cell) -> [W; CELL_DEPTH] {
    let a = W::from_array(bytemuck::cast(cell[0]));
    let b = W::from_array(bytemuck::cast(cell[1]));
    let c = W::from_array(bytemuck::cast(cell[2]));
    let d = a.shift_left(12) | (b & W::splat(15)).shift_left(8) | c.shift_left(4) & W::splat(15 << 4);
    [a, a.shift_left(6), b, b.shift_left(6), c, c.shift_left(6), d, d.shift_left(6)]
}

/// The values of one of a cell's [`columns`], divided by [`unit`].
///
/// With its sign in place and its exponent at the low end of f16's, a code reads as its value times a power of
/// two, subnormals included.
#[inline(always)]
pub(super) fn decode<V: Vector>(format: Format, column: V::Words) -> V {
    let gap = format.mantissa_bits;
    let bits = column.shift_right_signed(gap) & Words::splat(1 << 15 | 31 << (10 - gap));
    V::from_f16(bits)
}

/// The power of two that [`decode`] leaves out, so that a sum of products can be multiplied by it once.
#[inline(always)]
pub(super) fn unit<V: Vector>(format: Format) -> V {
    V::splat(power_of_two(15 - format.bias.cast_signed()))
}
