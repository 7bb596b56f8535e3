//! Copies and casts between any two layouts.
//!
//! Both tensors are walked as planes whose columns run along the destination's finest stride and whose rows
//! run along the source's, in tiles, so that even a transposition uses every cache line that it touches.

use bytemuck::{Pod, Zeroable};
use kernary_core::ops::copy::{DST, OP, SRC};
use kernary_core::{Layout, Result};

use super::{CpuKernel, Needs};
use crate::blocks::{Reader, blocks, pieces, store};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, GRAIN};
use crate::simd::Isa;
use crate::simd::square::{Line, Of8Bits, Of16Bits, Of32Bits, Of64Bits, transposed};

pub(super) static KERNEL: CpuKernel =
    CpuKernel { name: "copy/tiles", op: &OP, last_slot: DST, accept: |_| Ok(Needs::default()), run };

/// The side of the squares in which a source with strided rows is read.
const SQUARE: usize = 32;

type Planes<'i, 'a> = &'i mut (dyn Iterator<Item = (Matrix<'a>, Tile<'a>)> + Send);

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let [src, dst] = [SRC, DST].map(|slot| operands.problem.layout(slot));
    if dst.is_empty() {
        return Ok(());
    }
    let dims = plane_dims(&src, &dst);
    let planes: Planes<'_, '_> = if src.is_contiguous() && dst.is_contiguous() {
        &mut operands.flat(SRC).zip(operands.flat_mut(DST))
    } else if src.rows().is_some() && dst.rows().is_some() {
        &mut std::iter::once((operands.rows(SRC), operands.rows_mut(DST)))
    } else {
        &mut operands.planes(SRC, dims).zip(operands.planes_mut(DST, dims))
    };
    copy_planes(isa, dst.len(), planes);
    Ok(())
}

/// Copies or casts each matrix to the tile of its shape. They have `len` elements in all.
pub(super) fn copy_planes(isa: Isa, len: usize, planes: Planes<'_, '_>) {
    let tasks = planes.flat_map(|(src, dst)| {
        let width = if src.has_dense_rows() { GRAIN } else { SQUARE };
        dst.split([parallel::rows_per_task(width.min(src.width())), width]).map(move |dst| (src, dst))
    });
    parallel::for_each(len, tasks, |(src, mut dst)| {
        if src.dtype() == dst.dtype() {
            return copy_bits(src.part(dst.rows(), dst.cols()), dst);
        }
        let mut src = Reader::new(isa, src);
        for row in dst.rows() {
            for cols in blocks(dst.cols()) {
                store(isa, &mut dst, row, cols.clone(), src.get(row, cols));
            }
        }
    });
}

/// The dimensions for the rows and columns of a plane. Where there are too few, they lie beyond the rank.
pub(super) fn plane_dims(src: &Layout, dst: &Layout) -> [usize; 2] {
    let rank = dst.shape().len();
    let long = (0..rank).filter(|&dim| dst.shape()[dim] > 1);
    let cols = long.clone().min_by_key(|&dim| dst.strides()[dim]).unwrap_or(rank);
    [long.filter(|&dim| dim != cols).min_by_key(|&dim| src.strides()[dim]).unwrap_or(rank + 1), cols]
}

/// Copies `src` to a tile of the same shape and dtype, no wider than [`SQUARE`] unless its rows are dense.
pub(super) fn copy_bits(src: Matrix<'_>, dst: Tile<'_>) {
    match src.dtype().size() {
        1 => copy_as::<Of8Bits, 16>(src, dst),
        2 => copy_as::<Of16Bits, 8>(src, dst),
        4 => copy_as::<Of32Bits, 4>(src, dst),
        _ => copy_as::<Of64Bits, 2>(src, dst),
    }
}

fn copy_as<L: Line<Element: Pod>, const N: usize>(src: Matrix<'_>, mut dst: Tile<'_>) {
    let (top, cols) = (dst.rows().start, dst.cols());
    let mut put = |row: usize, values: &[L::Element]| match dst.has_dense_rows() {
        true => dst.row_mut(top + row, cols.clone()).copy_from_slice(values),
        false => dst.set(top + row, cols.clone(), values.iter().copied()),
    };
    if src.has_dense_rows() {
        return (0..src.height()).for_each(|row| put(row, src.row(row, 0..src.width())));
    }
    // Through buffers, because lines a power of two apart evict each other before they are used up.
    let (columns, [mut given, mut turned]) =
        (src.transposed(), [[[L::Element::zeroed(); SQUARE]; SQUARE]; 2]);
    for rows in pieces(0..src.height(), SQUARE) {
        for (col, line) in given[..src.width()].iter_mut().enumerate() {
            match columns.has_dense_rows() {
                true => line[..rows.len()].copy_from_slice(columns.row(col, rows.clone())),
                false => {
                    line.iter_mut().zip(columns.elements(col, rows.clone())).for_each(|(to, from)| *to = from)
                }
            }
        }
        for (row, lines) in (0..rows.len()).step_by(N).zip(turned.chunks_exact_mut(N)) {
            for (col, given) in (0..src.width()).step_by(N).zip(given.chunks_exact(N)) {
                for (line, part) in lines.iter_mut().zip(transposed::<L, N>(|at| &given[at][row..])) {
                    line[col..col + N].copy_from_slice(part.as_slice());
                }
            }
        }
        rows.zip(&turned).for_each(|(row, line)| put(row, &line[..src.width()]));
    }
}
