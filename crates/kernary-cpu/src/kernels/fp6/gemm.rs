//! The product with FP6 weights.
//!
//! With few rows, speed is set by how fast weights arrive, so they are decoded in registers and multiplied at
//! once. With many, blocks of them are decoded to f32 for the dense product.

use kernary_core::backend::Problem;
use kernary_core::ops::fp6_gemm::{BIAS, OP, ROUND_ACTIVATIONS, SCALES, WEIGHT, X, Y};
use kernary_core::ops::fp6_pack::BLOCK;
use kernary_core::{Refusal, Result};

use super::Format;
use super::packing::{self, CELL_DEPTH, Cell, Panels, Scales};
use crate::blocks::{ONES, Reader, Writer, ZEROS, blocks, pieces};
use crate::kernels::{CpuKernel, Needs, dense, gemm};
use crate::operands::{Matrix, Operands, Tile};
use crate::simd::{Isa, LANES, Vector, vectorized};
use crate::{parallel, prefetch};

/// The most rows for which decoding in registers wins.
pub(super) const FEW: usize = 32;
/// The rows that share each decoded weight: their sums fill half of AVX2's registers.
const GROUP: usize = 4;
/// The output channels in a task.
const CHANNELS: usize = 8 * LANES;
const CELLS_PER_BLOCK: usize = BLOCK / CELL_DEPTH;

/// Codes are below this, so with a block scale under [`LARGE_SCALE`] they stay finite in f32.
const HEADROOM: f32 = 32.0;
const LARGE_SCALE: u8 = 251;

pub(crate) static FEW_ROWS: CpuKernel = CpuKernel {
    name: "fp6_gemm/few_rows",
    op: &OP,
    last_slot: ROUND_ACTIVATIONS,
    accept: |p| match p.rows(X)?.count {
        ..=FEW => accept(p),
        rows => Err(Refusal::new(format!("needs at most {FEW} rows, got {rows}"))),
    },
    run: |isa, operands| few_rows(&Layer::new(isa, operands), operands.rows_mut(Y)),
};

pub(crate) static BLOCKED: CpuKernel =
    CpuKernel { name: "fp6_gemm/blocked", op: &OP, last_slot: ROUND_ACTIVATIONS, accept, run: blocked };

pub(super) fn accept(p: &Problem) -> Result<Needs, Refusal> {
    packing::require(p, WEIGHT)?;
    dense(p, &[X, Y], &[SCALES, BIAS])
}

pub(super) struct Layer<'a> {
    pub isa: Isa,
    pub x: Matrix<'a>,
    pub format: Format,
    pub weight: Panels<'a>,
    pub scales: Option<Matrix<'a>>,
    pub bias: Option<Matrix<'a>>,
}

impl<'a> Layer<'a> {
    pub fn new(isa: Isa, operands: &Operands<'a>) -> Self {
        let (x, format) = (operands.rows(X), Format::of(operands.problem.layout(WEIGHT).dtype()));
        let weight = Panels::of(operands, WEIGHT);
        Self { isa, x, format, weight, scales: operands.optional(SCALES), bias: operands.optional(BIAS) }
    }

    /// Scales the sums for each row of `y`, adds the bias and rounds.
    pub fn finish<'s>(&self, sums: impl Iterator<Item = &'s [f32]>, y: Tile<'_>) {
        let (rows, cols) = (y.rows(), y.cols());
        let mut scales = Reader::or(self.isa, self.scales, &ONES);
        let (mut bias, mut y) = (Reader::or(self.isa, self.bias, &ZEROS), Writer::new(self.isa, y));
        for (row, sums) in rows.zip(sums) {
            let given = [&sums[..cols.len()], scales.get(0, cols.clone()), bias.get(0, cols.clone())];
            y.put(row, cols.clone(), |y| scale_and_shift(self.isa, given, y));
        }
    }
}

/// As many elements of a simple op take as long as so many results of few rows.
pub(super) fn work(results: usize, depth: usize) -> usize {
    results.saturating_mul(depth)
}

pub(super) fn few_rows(layer: &Layer<'_>, y: Tile<'_>) -> Result<()> {
    let &Layer { isa, x, format, weight, .. } = layer;
    parallel::for_each(work(y.len(), x.width()), y.split([FEW, CHANNELS]), |y| {
        let mut readers = [(); GROUP].map(|()| Reader::new(isa, x));
        for y in y.bands(GROUP) {
            let (rows, mut sums) = (y.rows(), [[0.0; CHANNELS]; GROUP]);
            for depth in blocks(0..x.width()) {
                let mut given = [&[][..]; GROUP];
                for (given, (reader, row)) in given.iter_mut().zip(readers.iter_mut().zip(rows.clone())) {
                    *given = reader.get(row, depth.clone());
                }
                let first = given[0];
                given[rows.len()..].fill(first);
                for (panel, channels) in pieces(y.cols(), LANES).enumerate() {
                    let cells = weight.cells(channels.start, depth.clone());
                    let scales = weight.scales(channels.start, depth.clone());
                    let next = match channels.end < y.cols().end {
                        true => weight.cells(channels.end, depth.clone()).as_ptr(),
                        false => weight.cells(y.cols().start, depth.clone()).as_ptr_range().end,
                    };
                    let run = Run { cells, scales, ahead: next.addr().wrapping_sub(cells.as_ptr().addr()) };
                    let sums = sums.each_mut().map(|sums| &mut sums.as_chunks_mut().0[panel]);
                    match rows.len() {
                        1 => add_one_row(isa, format, run, first, sums[0]),
                        _ => add_group(isa, format, run, given, sums),
                    }
                }
            }
            layer.finish(sums.iter().map(|sums| &sums[..]), y);
        }
    });
    Ok(())
}

pub(super) fn blocked(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    many_rows(&Layer::new(isa, operands), operands.rows_mut(Y))
}

pub(super) fn many_rows(layer: &Layer<'_>, y: Tile<'_>) -> Result<()> {
    let &Layer { isa, x, format, weight, .. } = layer;
    gemm::for_each_tile(y, x.width(), &|y| {
        let (width, padded) = (y.cols().len(), y.cols().len().next_multiple_of(LANES));
        // Channels whose weights could overflow are decoded smaller, and their sums are enlarged again.
        let mut headroom = vec![[1.0; LANES]; padded / LANES];
        for (headroom, channels) in headroom.iter_mut().zip(pieces(y.cols(), LANES)) {
            for scales in weight.scales(channels.start, 0..x.width()).unwrap_or_default() {
                let large = headroom.iter_mut().zip(scales).filter(|(_, scale)| **scale >= LARGE_SCALE);
                large.for_each(|(headroom, _)| *headroom = HEADROOM);
            }
        }
        let mut sums = gemm::product(isa, x.part(y.rows(), 0..x.width()), width, &|depth, buffer| {
            for (panel, channels) in pieces(y.cols(), LANES).enumerate() {
                let cells = weight.cells(channels.start, depth.clone());
                let scales = weight.scales(channels.start, depth.clone());
                decode_panel(
                    isa,
                    format,
                    cells,
                    scales,
                    &headroom[panel],
                    &mut buffer[panel * LANES..],
                    padded,
                );
            }
            Matrix::of(buffer, [depth.len(), padded]).part(0..depth.len(), 0..width)
        })?;
        if layer.scales.is_none() {
            for sums in sums.chunks_exact_mut(width) {
                sums.iter_mut().zip(headroom.as_flattened()).for_each(|(sum, headroom)| *sum *= headroom);
            }
        }
        layer.finish(sums.chunks_exact(width), y);
        Ok(())
    })
}

/// A block's worth of a panel.
#[derive(Clone, Copy)]
struct Run<'a> {
    cells: &'a [Cell],
    scales: Option<&'a [Scales]>,
    /// The bytes from these cells to those that are multiplied next.
    ahead: usize,
}

/// Adds the products of `ROWS` rows with a panel.
#[inline(always)]
fn add_products<V: Vector, const ROWS: usize, const CHAINS: usize>(
    format: Format,
    Run { cells, scales, ahead }: Run<'_>,
    x: [&[f32]; ROWS],
    totals: [&mut [f32; LANES]; ROWS],
) {
    let step = if scales.is_some() { BLOCK } else { x[0].len() };
    for (block, cols) in pieces(0..x[0].len(), step).enumerate() {
        let scale = match scales {
            Some(scales) => packing::decode_scales(&scales[block]),
            None => V::splat(1.0),
        };
        let sums = products::<V, ROWS, CHAINS>(
            format,
            &cells[cols.start / CELL_DEPTH..],
            ahead,
            x.map(|x| &x[cols.clone()]),
        );
        for row in 0..ROWS {
            let mut sum = sums[row][0];
            for &chain in &sums[row][1..] {
                sum = sum + chain;
            }
            *totals[row] =
                (sum * packing::unit(format)).mul_add(scale, V::from_array(*totals[row])).to_array();
        }
    }
}

/// Sums of products with what [`packing::decode`] gives. Each has `CHAINS` independent parts, to hide latency.
#[inline(always)]
fn products<V: Vector, const ROWS: usize, const CHAINS: usize>(
    format: Format,
    cells: &[Cell],
    ahead: usize,
    x: [&[f32]; ROWS],
) -> [[V; CHAINS]; ROWS] {
    let mut sums = [[V::zero(); CHAINS]; ROWS];
    let whole = x[0].len() / CELL_DEPTH;
    let chunks = x.map(|x| &x.as_chunks::<CELL_DEPTH>().0[..whole]);
    for (at, cell) in cells[..whole].iter().enumerate() {
        // The processor's own guesses start too late in runs as short as a block's.
        let later = std::ptr::from_ref(cell).cast::<u8>().wrapping_add(ahead);
        prefetch::line(later);
        prefetch::line(later.wrapping_add(size_of::<Cell>() / 2));
        let columns = packing::columns::<V>(cell);
        // Written out, because the columns stay in registers only if this is unrolled.
        macro_rules! add_columns {
            ($($col:literal)*) => {$(
                let weights = packing::decode::<V>(format, columns[$col]);
                for (sums, x) in sums.iter_mut().zip(&chunks) {
                    sums[$col % CHAINS] = weights.mul_add(V::splat(x[at][$col]), sums[$col % CHAINS]);
                }
            )*};
        }
        add_columns!(0 1 2 3 4 5 6 7);
    }
    for col in whole * CELL_DEPTH..x[0].len() {
        let weights = packing::decode::<V>(format, packing::columns::<V>(&cells[whole])[col % CELL_DEPTH]);
        for (sums, x) in sums.iter_mut().zip(&x) {
            sums[0] = weights.mul_add(V::splat(x[col]), sums[0]);
        }
    }
    sums
}

vectorized! {
    fn add_one_row(format: Format, run: Run<'_>, x: &[f32], sums: &mut [f32; LANES]) {
        add_products::<V, 1, 2>(format, run, [x], [sums]);
    }

    fn add_group(format: Format, run: Run<'_>, x: [&[f32]; GROUP], sums: [&mut [f32; LANES]; GROUP]) {
        add_products::<V, GROUP, 1>(format, run, x, sums);
    }

    /// Writes each column of `cells`, scaled and divided by `headroom`, as a vector, `stride` apart.
    fn decode_panel(
        format: Format,
        cells: &[Cell],
        scales: Option<&[Scales]>,
        headroom: &[f32; LANES],
        values: &mut [f32],
        stride: usize,
    ) {
        let unit = packing::unit::<V>(format) / V::from_array(*headroom);
        for (at, cell) in cells.iter().enumerate() {
            let scale = match scales {
                Some(scales) => packing::decode_scales(&scales[at / CELLS_PER_BLOCK]),
                None => V::splat(1.0),
            };
            for (col, column) in packing::columns::<V>(cell).into_iter().enumerate() {
                let weights = packing::decode::<V>(format, column) * unit * scale;
                weights.store(&mut values[(at * CELL_DEPTH + col) * stride..][..LANES]);
            }
        }
    }

    fn scale_and_shift(given: [&[f32]; 3], y: &mut [f32]) {
        V::each(given, [y], |[sum, scale, bias], [y]| *y = sum.mul_add(scale, bias));
    }
}
