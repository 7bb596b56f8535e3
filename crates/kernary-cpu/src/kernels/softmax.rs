//! Softmax and log-softmax, and their gradients. A task takes whole rows, and only its first pass over each
//! reads memory.

use kernary_core::Result;
use kernary_core::ops::{softmax, softmax_backward};

use super::{CpuKernel, wide};
use crate::blocks::{Buffer, Reader, Writer, blocks, lead, sum_blocks};
use crate::operands::Operands;
use crate::parallel;
use crate::prefetch::Ahead;
use crate::simd::math::exp;
use crate::simd::{self, Isa, Vector, vectorized};

pub(super) static FORWARD: CpuKernel = {
    use softmax::{LOG, OP, X, Y};
    CpuKernel {
        name: "softmax/rows",
        op: &OP,
        last_slot: LOG,
        accept: |p| wide(p, &[X, Y], &[]),
        run: forward,
    }
};

pub(super) static BACKWARD: CpuKernel = {
    use softmax_backward::{DX, DY, LOG, OP, Y};
    CpuKernel {
        name: "softmax_backward/rows",
        op: &OP,
        last_slot: LOG,
        accept: |p| wide(p, &[Y, DY, DX], &[]),
        run: backward,
    }
};

fn forward(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use softmax::{LOG, X, Y};
    let (x, y, log) = (operands.rows(X), operands.rows_mut(Y), operands.flag(LOG));
    let width = x.width();
    parallel::for_each(2 * x.len(), y.bands(parallel::rows_per_task(width)), |y| {
        let (rows, mut reader, mut y) = (y.rows(), Reader::new(isa, x), Writer::new(isa, y));
        // An f32 output holds the exponentials until their sum is known.
        let keeps = !log && y.is_direct();
        let mut unkept = Buffer::default();
        for row in rows {
            let peak = blocks(0..width)
                .map(|cols| simd::max(isa, reader.get(row, cols)))
                .fold(f32::NEG_INFINITY, f32::max);
            let [below, peaks] = sum_blocks(0..width, |cols| {
                let ahead = [x.ahead(row + lead(width), cols.start), y.ahead(row, cols.end)];
                let kept = if keeps { y.get(row, cols.clone()) } else { unkept.first(cols.len()) };
                exponentials(isa, peak, ahead, reader.get(row, cols), kept)
            });
            let total = if log { (peaks - 1.0 + below).ln_1p() } else { (peaks + below).recip() } as f32;
            for cols in blocks(0..width) {
                if keeps {
                    scale(isa, total, y.get(row, cols));
                    continue;
                }
                let x = reader.get(row, cols.clone());
                let finish = if log { log_probabilities } else { probabilities };
                y.put(row, cols, |y| finish(isa, peak, total, x, y));
            }
        }
    });
    Ok(())
}

fn backward(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    use softmax_backward::{DX, DY, LOG, Y};
    let (y, dy, dx, log) = (operands.rows(Y), operands.rows(DY), operands.rows_mut(DX), operands.flag(LOG));
    let width = y.width();
    parallel::for_each(2 * y.len(), dx.bands(parallel::rows_per_task(width)), |dx| {
        let (rows, mut dx) = (dx.rows(), Writer::new(isa, dx));
        let (mut y, mut dy) = (Reader::new(isa, y), Reader::new(isa, dy));
        for row in rows {
            let [sum] = sum_blocks(0..width, |cols| {
                let dy = dy.get(row, cols.clone());
                if log { simd::sum(isa, dy) } else { dot(isa, [y.get(row, cols), dy]) }
            });
            for cols in blocks(0..width) {
                let given = [y.get(row, cols.clone()), dy.get(row, cols.clone())];
                dx.put(row, cols, |dx| differentiate(isa, log, sum as f32, given, dx));
            }
        }
    });
    Ok(())
}

vectorized! {
    /// The sums of `exp(x − peak)` below the peak and at it. Apart, they give the logarithm of a sum near 1 accurately.
    fn exponentials(peak: f32, ahead: [Ahead; 2], x: &[f32], results: &mut [f32]) -> [f32; 2] {
        let (peak, zero) = (V::splat(peak), V::zero());
        V::each_fetching(ahead, [x], [results], |[x], [exponential]| {
            *exponential = exp(x - peak);
            [x.if_below(peak, *exponential, zero), x.if_below(peak, zero, *exponential)]
        })
    }

    fn scale(factor: f32, values: &mut [f32]) {
        V::each([], [values], |[], [value]| *value = *value * V::splat(factor));
    }

    fn probabilities(peak: f32, inverse_sum: f32, x: &[f32], y: &mut [f32]) {
        V::each([x], [y], |[x], [y]| *y = exp(x - V::splat(peak)) * V::splat(inverse_sum));
    }

    fn log_probabilities(peak: f32, log_sum: f32, x: &[f32], y: &mut [f32]) {
        V::each([x], [y], |[x], [y]| *y = x - V::splat(peak) - V::splat(log_sum));
    }

    fn dot(given: [&[f32]; 2]) -> [f32; 1] {
        V::each(given, [], |[a, b], []| [a * b])
    }

    fn differentiate(log: bool, sum: f32, given: [&[f32]; 2], dx: &mut [f32]) {
        if log {
            V::each(given, [dx], |[y, dy], [dx]| *dx = exp(y).mul_add(V::splat(-sum), dy));
        } else {
            V::each(given, [dx], |[y, dy], [dx]| *dx = y * (dy - V::splat(sum)));
        }
    }
}
