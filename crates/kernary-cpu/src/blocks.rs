//! Float tensors as blocks of f32. Kernels meet dtypes only here, so their loops are compiled once.
//!
//! A block is part of a row, short enough that several stay in the first-level cache. Dense f32 is used in
//! place; anything else goes through a buffer.

use std::ops::Range;

use half::{bf16, f16};
use kernary_core::DType;

use crate::float::Float;
use crate::operands::{Matrix, Tile};
use crate::prefetch::Ahead;
use crate::simd::{Isa, LANES, Vector, vectorized};
use crate::streaming::Streaming;

/// The most elements in a block.
pub(crate) const BLOCK: usize = 1024;

pub(crate) static ONES: Block = Block([1.0; BLOCK]);
/// Negative, because adding −0 changes nothing, not even the sign of a zero.
pub(crate) static ZEROS: Block = Block([-0.0; BLOCK]);

#[repr(align(64))]
pub(crate) struct Block([f32; BLOCK]);

impl Default for Block {
    fn default() -> Self {
        Self([0.0; BLOCK])
    }
}

/// A block that costs nothing until it is used. Held in place, it would be copied whenever its owner moved.
#[derive(Default)]
pub(crate) struct Buffer(Option<Box<Block>>);

impl Buffer {
    #[inline]
    pub(crate) fn first(&mut self, len: usize) -> &mut [f32] {
        &mut self.0.get_or_insert_default().0[..len]
    }
}

/// Cuts `range` into pieces of up to `size`.
#[inline]
pub(crate) fn pieces(range: Range<usize>, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let Range { start, end } = range;
    (0..range.len().div_ceil(size))
        .map(move |index| start + index * size..end.min(start + (index + 1) * size))
}

#[inline]
pub(crate) fn blocks(cols: Range<usize>) -> impl Iterator<Item = Range<usize>> + Clone {
    pieces(cols, BLOCK)
}

/// How many rows ahead to ask for memory: a block's worth hides its latency.
pub(crate) fn lead(width: usize) -> usize {
    BLOCK.div_ceil(width.max(1))
}

/// Adds up sums over each block in f64, so that a long reduction is as accurate as a short one.
#[inline]
pub(crate) fn sum_blocks<const N: usize>(
    cols: Range<usize>,
    mut sums: impl FnMut(Range<usize>) -> [f32; N],
) -> [f64; N] {
    let mut totals = [0.0; N];
    for block in blocks(cols) {
        totals.iter_mut().zip(sums(block)).for_each(|(total, sum)| *total += f64::from(sum));
    }
    totals
}

vectorized! {
    fn widen(dtype: Float, words: &[u16], values: &mut [f32]) {
        let convert = |words: [u16; LANES]| {
            let words = V::words(words);
            if dtype == Float::F16 { V::from_f16(words) } else { V::from_bf16(words) }
        };
        let ((words, last_words), (values, last_values)) = (words.as_chunks(), values.as_chunks_mut());
        for (words, values) in words.iter().zip(values) {
            *values = convert(*words).to_array();
        }
        if !last_words.is_empty() {
            let mut padded = [0; LANES];
            padded[..last_words.len()].copy_from_slice(last_words);
            convert(padded).store(last_values);
        }
    }

    fn narrow(dtype: Float, values: &[f32], words: &mut [u16]) {
        #[inline(always)]
        fn convert(dtype: Float, values: V) -> [u16; LANES] {
            *if dtype == Float::F16 { values.to_f16() } else { values.to_bf16() }
        }
        let ((values, last_values), (words, last_words)) = (values.as_chunks(), words.as_chunks_mut());
        for (values, words) in values.iter().zip(words) {
            *words = convert(dtype, V::from_array(*values));
        }
        if !last_values.is_empty() {
            last_words.copy_from_slice(&convert(dtype, V::load(last_values))[..last_values.len()]);
        }
    }
}

/// Converts part of a row, of any length and stride, to f32.
pub(crate) fn load(isa: Isa, matrix: Matrix<'_>, row: usize, cols: Range<usize>, values: &mut [f32]) {
    fn fill(values: &mut [f32], source: impl Iterator<Item = f32>) {
        values.iter_mut().zip(source).for_each(|(value, found)| *value = found);
    }
    match (Float::of(matrix.dtype()), matrix.has_dense_rows()) {
        (Float::F32, true) => values.copy_from_slice(matrix.row(row, cols)),
        (dtype @ (Float::F16 | Float::Bf16), true) => widen(isa, dtype, matrix.row(row, cols), values),
        (Float::F32, false) => fill(values, matrix.elements(row, cols)),
        (Float::F16, false) => fill(values, matrix.elements(row, cols).map(f16::to_f32)),
        (Float::Bf16, false) => fill(values, matrix.elements(row, cols).map(bf16::to_f32)),
    }
}

/// Rounds `values` into part of a row, of any length and stride.
pub(crate) fn store(isa: Isa, tile: &mut Tile<'_>, row: usize, cols: Range<usize>, values: &[f32]) {
    match (Float::of(tile.dtype()), tile.has_dense_rows()) {
        (Float::F32, true) => tile.row_mut(row, cols).copy_from_slice(values),
        (dtype @ (Float::F16 | Float::Bf16), true) => narrow(isa, dtype, values, tile.row_mut(row, cols)),
        (Float::F32, false) => tile.set(row, cols, values.iter().copied()),
        (Float::F16, false) => tile.set(row, cols, values.iter().copied().map(f16::from_f32)),
        (Float::Bf16, false) => tile.set(row, cols, values.iter().copied().map(bf16::from_f32)),
    }
}

/// Converts up to a block of dense rows to f32, one after the other. Bytes are whole numbers.
pub(crate) fn load_rows(isa: Isa, rows: Matrix<'_>, values: &mut [f32]) {
    if rows.dtype().size() == 1 {
        let bytes = &mut [0u8; BLOCK][..values.len()];
        rows.gather(bytes);
        return values.iter_mut().zip(bytes).for_each(|(value, byte)| *value = f32::from(*byte));
    }
    let dtype = Float::of(rows.dtype());
    if dtype == Float::F32 {
        rows.gather(values);
    } else if rows.is_contiguous() {
        widen(isa, dtype, rows.as_slice(), values);
    } else {
        let words = &mut [0; BLOCK][..values.len()];
        rows.gather(words);
        widen(isa, dtype, words, values);
    }
}

/// Rounds up to a block of `values` into dense rows.
pub(crate) fn store_rows(isa: Isa, rows: Tile<'_>, values: &[f32]) {
    if rows.dtype().size() == 1 {
        let bytes = &mut [0; BLOCK][..values.len()];
        bytes.iter_mut().zip(values).for_each(|(byte, &value)| *byte = value as u8);
        return rows.scatter(bytes);
    }
    let dtype = Float::of(rows.dtype());
    if dtype == Float::F32 {
        rows.scatter(values);
    } else if rows.as_matrix().is_contiguous() {
        narrow(isa, dtype, values, rows.into_slice());
    } else {
        let words = &mut [0; BLOCK][..values.len()];
        narrow(isa, dtype, values, words);
        rows.scatter(words);
    }
}

/// Reads blocks of an input. Each task has its own.
pub(crate) struct Reader<'a> {
    isa: Isa,
    source: Source<'a>,
    buffer: Buffer,
    /// What the buffer holds, so that several passes over a short row convert it once.
    held: (usize, Range<usize>),
}

enum Source<'a> {
    Matrix(Matrix<'a>),
    Constant(&'static Block),
}

impl<'a> Reader<'a> {
    #[inline]
    pub(crate) fn new(isa: Isa, matrix: Matrix<'a>) -> Self {
        Self::or(isa, Some(matrix), &ZEROS)
    }

    /// Reads an optional input, or `absent` in its place.
    #[inline]
    pub(crate) fn or(isa: Isa, matrix: Option<Matrix<'a>>, absent: &'static Block) -> Self {
        let source = matrix.map_or(Source::Constant(absent), Source::Matrix);
        Self { isa, source, buffer: Buffer::default(), held: (0, 0..0) }
    }

    #[inline]
    pub(crate) fn get(&mut self, row: usize, cols: Range<usize>) -> &[f32] {
        match &self.source {
            Source::Constant(block) => &block.0[..cols.len()],
            Source::Matrix(matrix) if matrix.dtype() == DType::F32 && matrix.has_dense_rows() => {
                matrix.row(row, cols)
            }
            Source::Matrix(matrix) => {
                let values = self.buffer.first(cols.len());
                if self.held != (row, cols.clone()) {
                    load(self.isa, *matrix, row, cols.clone(), values);
                    self.held = (row, cols);
                }
                values
            }
        }
    }

    /// As [`Matrix::ahead`].
    #[inline]
    pub(crate) fn ahead(&self, row: usize, col: usize) -> Ahead {
        match &self.source {
            Source::Matrix(matrix) => matrix.ahead(row, col),
            Source::Constant(block) => Ahead::new(block.0.as_ptr().cast(), 0),
        }
    }

    /// One element.
    pub(crate) fn at(&mut self, row: usize, col: usize) -> f32 {
        self.get(row, col..col + 1)[0]
    }
}

/// Writes blocks of an output. Each task has its own.
pub(crate) struct Writer<'a> {
    isa: Isa,
    tile: Tile<'a>,
    buffer: Buffer,
}

impl<'a> Writer<'a> {
    #[inline]
    pub(crate) fn new(isa: Isa, tile: Tile<'a>) -> Self {
        Self { isa, tile, buffer: Buffer::default() }
    }

    /// As [`Matrix::ahead`].
    #[inline]
    pub(crate) fn ahead(&self, row: usize, col: usize) -> Ahead {
        self.tile.ahead(row, col)
    }

    /// Whether the output is dense f32, which keeps exactly what is put there.
    pub(crate) fn is_direct(&self) -> bool {
        self.tile.dtype() == DType::F32 && self.tile.has_dense_rows()
    }

    /// Permission to stream blocks that nothing reads back, if the whole output is large and written in place.
    pub(crate) fn streaming(&self) -> Option<Streaming> {
        // In shorter rows, split cache lines make a cliff: streamed, 257 columns had 39% of the speed of 256, and
        // 1025 had 60% of 1024's.
        let suits = self.is_direct() && self.tile.cols().len() >= 2 * BLOCK;
        Streaming::of(self.isa, if suits { self.tile.whole_len() * size_of::<f32>() } else { 0 })
    }

    /// What the output holds now. To keep a change to it, [`put`](Self::put) the same block next.
    #[inline]
    pub(crate) fn get(&mut self, row: usize, cols: Range<usize>) -> &mut [f32] {
        if self.is_direct() {
            return self.tile.row_mut(row, cols);
        }
        let values = self.buffer.first(cols.len());
        load(self.isa, self.tile.segment(row, cols), 0, 0..values.len(), values);
        values
    }

    /// Has `fill` set every value of a block, and rounds them to the output's dtype.
    #[inline]
    pub(crate) fn put<R>(&mut self, row: usize, cols: Range<usize>, fill: impl FnOnce(&mut [f32]) -> R) -> R {
        if self.is_direct() {
            return fill(self.tile.row_mut(row, cols));
        }
        let values = self.buffer.first(cols.len());
        let result = fill(values);
        store(self.isa, &mut self.tile, row, cols, values);
        result
    }

    /// The block that was last got from a 16-bit output, and its place there, for a caller that rounds it itself.
    #[inline]
    pub(crate) fn unrounded(&mut self, row: usize, cols: Range<usize>) -> (&[f32], &mut [u16]) {
        (self.buffer.first(cols.len()), self.tile.row_mut(row, cols))
    }

    /// As [`put`](Self::put), with the block holding the output's values to begin with.
    #[inline]
    pub(crate) fn update(&mut self, row: usize, cols: Range<usize>, change: impl FnOnce(&mut [f32])) {
        self.get(row, cols.clone());
        self.put(row, cols, change);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn conversions_agree_with_the_half_crate() {
        let every_word: Vec<_> = (0..=u16::MAX).chain(0..5).collect();
        // The low halves are ties of both formats, and their neighbours.
        let around = |word: &u16| {
            [0, 0xfff, 0x1000, 0x3000, 0x7fff, 0x8000, 0x8001].map(|low| u32::from(*word) << 16 | low)
        };
        let floats: Vec<_> = every_word.iter().flat_map(around).map(f32::from_bits).collect();
        let same = |a: f32, b: f32| a.to_bits() == b.to_bits() || (a.is_nan() && b.is_nan());
        for (isa, dtype) in Isa::all().flat_map(|isa| [(isa, Float::F16), (isa, Float::Bf16)]) {
            let is_f16 = dtype == Float::F16;
            let decode = |word| {
                if is_f16 { f16::from_bits(word).to_f32_const() } else { bf16::from_bits(word).to_f32() }
            };
            let round = |x| if is_f16 { f16::from_f32_const(x).to_f32() } else { bf16::from_f32(x).to_f32() };

            let (mut wide, mut words) = (vec![0.0; every_word.len()], vec![0; floats.len()]);
            widen(isa, dtype, &every_word, &mut wide);
            narrow(isa, dtype, &floats, &mut words);
            assert!(every_word.iter().zip(wide).all(|(&word, found)| same(found, decode(word))));
            assert!(floats.iter().zip(words).all(|(&x, found)| same(decode(found), round(x))));
        }
    }
}
