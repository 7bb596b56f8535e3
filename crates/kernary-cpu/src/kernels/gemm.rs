//! The dense matrix product: a task for each tile of `c`, over the whole of K.
//!
//! f32 goes to `matrixmultiply` as it is. 16-bit operands are converted a block at a time, and the tile is
//! summed in f32.

use std::ops::Range;

use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, DEVICE_ALPHA, OP, SCRATCH_LIMIT};
use kernary_core::{DType, Result};

use super::{CpuKernel, Needs};
use crate::blocks::{Reader, Writer, blocks, lead, load, pieces};
use crate::operands::{Matrix, Operands, Tile};
use crate::prefetch::Ahead;
use crate::simd::{Isa, Vector, vectorized};
use crate::{memory, parallel};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "gemm/tiles",
    op: &OP,
    last_slot: SCRATCH_LIMIT,
    accept: |_| Ok(Needs::default()),
    run,
};

/// The length along K of a converted block, which is also what `matrixmultiply` packs at a time.
const DEPTH: usize = 256;

/// Up to here, packing the other operand would cost more than it saves.
const FEW_ROWS: usize = 8;

/// The multiply-adds that take as long as one element of a simple op.
const PRODUCTS_PER_ELEMENT: usize = 16;

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let [a, b] = [A, B].map(|slot| operands.planes(slot, [0, 1]).next().expect("a matrix is one plane"));
    let c = operands.planes_mut(C, [0, 1]).next().expect("a matrix is one plane");
    let alpha = operands.single(DEVICE_ALPHA).unwrap_or(operands.scalar(ALPHA)) as f32;
    let beta = operands.scalar(BETA) as f32;
    for_each_tile(c, a.width(), &|mut c| {
        let (rows, cols) = (c.rows(), c.cols());
        let (a, b) = (a.part(rows.clone(), 0..a.width()), b.part(0..b.height(), cols.clone()));
        if a.dtype() == DType::F32 && !are_dots(a, b) {
            c.multiply(alpha, a, b, beta);
            return Ok(());
        }
        let sums = dense_product(isa, a, b)?;
        let mut c = Writer::new(isa, c);
        for (row, sums) in rows.zip(sums.chunks_exact(cols.len())) {
            if beta == 0.0 {
                c.put(row, cols.clone(), |c| c.iter_mut().zip(sums).for_each(|(c, sum)| *c = alpha * sum));
            } else {
                c.update(row, cols.clone(), |c| {
                    c.iter_mut().zip(sums).for_each(|(c, sum)| *c = alpha * sum + beta * *c)
                });
            }
        }
        Ok(())
    })
}

fn are_dots(a: Matrix<'_>, b: Matrix<'_>) -> bool {
    a.height() <= FEW_ROWS && a.width() >= DEPTH / 2 && b.transposed().has_dense_rows()
}

/// The f32 product of a few rows with the transpose of `columns`, which it reads once as it lies.
fn dots(isa: Isa, a: Matrix<'_>, columns: Matrix<'_>) -> Result<Vec<f32>> {
    let (depth, width) = (a.width(), columns.height());
    let (mut sums, mut rows) = (memory::workspace(a.height() * width)?, memory::workspace(a.len())?);
    rows.chunks_exact_mut(depth).enumerate().for_each(|(row, values)| load(isa, a, row, 0..depth, values));
    let mut reader = Reader::new(isa, columns);
    for column in 0..width {
        for terms in blocks(0..depth) {
            let (values, ahead) =
                (reader.get(column, terms.clone()), columns.ahead(column + lead(depth), terms.start));
            for (row, sums) in rows.chunks_exact(depth).zip(sums.chunks_exact_mut(width)) {
                sums[column] += dot(isa, [&row[terms.clone()], values], ahead)[0];
            }
        }
    }
    Ok(sums)
}

vectorized! {
    fn dot(pair: [&[f32]; 2], ahead: Ahead) -> [f32; 1] {
        V::each_fetching([ahead], pair, [], |[a, b], []| [a * b])
    }
}

/// Runs `multiply` on tiles of a product of inner dimension `depth`. They are at most a block wide, and
/// start at multiples of 64.
pub(super) fn for_each_tile(
    c: Tile<'_>,
    depth: usize,
    multiply: &(dyn Fn(Tile<'_>) -> Result<()> + Sync),
) -> Result<()> {
    let shape = [c.rows().len(), c.cols().len()];
    // Reading an operand costs as much as multiplying it by a few rows.
    let work = |[m, n]: [usize; 2]| {
        m.max(8).saturating_mul(n.max(8)).saturating_mul(depth.max(8)) / PRODUCTS_PER_ELEMENT
    };
    // Large tiles pack each operand fewer times, so they shrink only to give threads something to share.
    let mut size = [512, 512];
    loop {
        let used = [size[0].min(shape[0]), size[1].min(shape[1])];
        let longer = usize::from(used[1] > used[0]);
        let tiles = shape[0].div_ceil(size[0]) * shape[1].div_ceil(size[1]);
        let enough = if used[longer] > 256 { 16 } else { 4 };
        if tiles >= enough || used[longer] <= 64 || work(used) < parallel::WORTH_THREADS {
            return parallel::try_for_each(work(shape), c.split(size), multiply);
        }
        size[longer] = used[longer].next_power_of_two() / 2;
    }
}

/// Gives rows `depth` of the right-hand matrix in f32, using the buffer if it needs to. The buffer has room
/// for both dimensions to be rounded up to a multiple of 16.
type RightBlock<'a> = dyn for<'b> Fn(Range<usize>, &'b mut [f32]) -> Matrix<'b> + 'a;

/// The dense f32 product of `a`, in any float dtype, and a matrix of `width` columns that comes in blocks.
pub(super) fn product(isa: Isa, a: Matrix<'_>, width: usize, b: &RightBlock<'_>) -> Result<Vec<f32>> {
    let (height, deepest) = (a.height(), a.width().min(DEPTH).next_multiple_of(16));
    let mut sums = memory::workspace(height * width)?;
    let mut buffers = memory::workspace(deepest * (height + width.next_multiple_of(16)))?;
    let (left, right) = buffers.split_at_mut(deepest * height);
    for depth in pieces(0..a.width(), DEPTH) {
        let a = a.part(0..height, depth.clone());
        let a = if a.dtype() == DType::F32 { a } else { to_f32(isa, a, left) };
        Tile::of(&mut sums, [height, width]).multiply(1.0, a, b(depth, right), 1.0);
    }
    Ok(sums)
}

/// The same for a whole `b`. If that is f32, so is `a`.
pub(super) fn dense_product(isa: Isa, a: Matrix<'_>, b: Matrix<'_>) -> Result<Vec<f32>> {
    if are_dots(a, b) {
        return dots(isa, a, b.transposed());
    }
    if b.dtype() != DType::F32 {
        return product(isa, a, b.width(), &|depth, buffer| to_f32(isa, b.part(depth, 0..b.width()), buffer));
    }
    let mut sums = memory::workspace(a.height() * b.width())?;
    Tile::of(&mut sums, [a.height(), b.width()]).multiply(1.0, a, b, 0.0);
    Ok(sums)
}

/// Converts a matrix that is not empty along whichever dimension is dense.
pub(super) fn to_f32<'b>(isa: Isa, matrix: Matrix<'_>, buffer: &'b mut [f32]) -> Matrix<'b> {
    if !matrix.has_dense_rows() && matrix.transposed().has_dense_rows() {
        return to_f32(isa, matrix.transposed(), buffer).transposed();
    }
    for (row, values) in buffer[..matrix.len()].chunks_exact_mut(matrix.width()).enumerate() {
        load(isa, matrix, row, 0..matrix.width(), values);
    }
    Matrix::of(buffer, [matrix.height(), matrix.width()])
}
