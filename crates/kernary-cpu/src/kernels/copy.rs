//! Copies and casts between any two layouts.
//!
//! Both tensors are walked as planes whose columns run along the destination's finest stride and whose rows
//! run along the source's, in tiles, so that even a transposition uses every cache line that it touches.

use bytemuck::Pod;
use kernary_core::ops::copy::{DST, OP, SRC};
use kernary_core::{Layout, Result};

use super::{CpuKernel, Needs};
use crate::blocks::{Reader, blocks, store};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, GRAIN};
use crate::simd::Isa;

pub(super) static KERNEL: CpuKernel =
    CpuKernel { name: "copy/tiles", op: &OP, slots: &[SRC, DST], accept: |_| Ok(Needs::default()), run };

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let [src, dst] = [SRC, DST].map(|slot| operands.problem.layout(slot));
    if dst.is_empty() {
        return Ok(());
    }
    let dims = plane_dims(&src, &dst);
    let planes: &mut (dyn Iterator<Item = (Matrix<'_>, Tile<'_>)> + Send) =
        if src.is_contiguous() && dst.is_contiguous() {
            &mut operands.flat(SRC).zip(operands.flat_mut(DST))
        } else if src.rows().is_some() && dst.rows().is_some() {
            &mut std::iter::once((operands.rows(SRC), operands.rows_mut(DST)))
        } else {
            &mut operands.planes(SRC, dims).zip(operands.planes_mut(DST, dims))
        };
    let tasks = planes.flat_map(|(src, dst)| {
        let width = if src.has_dense_rows() { GRAIN } else { 32 };
        dst.split([parallel::rows_per_task(width.min(src.width())), width]).map(move |dst| (src, dst))
    });
    parallel::for_each(dst.len(), tasks, |(src, mut dst)| {
        if src.dtype() == dst.dtype() {
            return dst.rows().for_each(|row| copy_row(src, row, &mut dst, row));
        }
        let mut src = Reader::new(isa, src);
        for row in dst.rows() {
            for cols in blocks(dst.cols()) {
                store(isa, &mut dst, row, cols.clone(), src.get(row, cols));
            }
        }
    });
    Ok(())
}

/// The dimensions for the rows and columns of a plane. Where there are too few, they lie beyond the rank.
fn plane_dims(src: &Layout, dst: &Layout) -> [usize; 2] {
    let rank = dst.shape().len();
    let long = (0..rank).filter(|&dim| dst.shape()[dim] > 1);
    let cols = long.clone().min_by_key(|&dim| dst.strides()[dim]).unwrap_or(rank);
    [long.filter(|&dim| dim != cols).min_by_key(|&dim| src.strides()[dim]).unwrap_or(rank + 1), cols]
}

/// Copies the bits of a row of `src` to a row of `dst`, over the columns of `dst`.
pub(super) fn copy_row(src: Matrix<'_>, from: usize, dst: &mut Tile<'_>, to: usize) {
    fn copy<T: Pod>(src: Matrix<'_>, from: usize, dst: &mut Tile<'_>, to: usize) {
        if src.has_dense_rows() && dst.has_dense_rows() {
            let values = src.row::<T>(from, dst.cols());
            dst.row_mut(to, dst.cols()).copy_from_slice(values);
        } else {
            dst.set(to, dst.cols(), src.elements::<T>(from, dst.cols()));
        }
    }
    match src.dtype().size() {
        1 => copy::<u8>(src, from, dst, to),
        2 => copy::<u16>(src, from, dst, to),
        4 => copy::<u32>(src, from, dst, to),
        _ => copy::<u64>(src, from, dst, to),
    }
}
