//! RMSNorm and LayerNorm, which differ only in whether a row is centred.
//!
//! A task takes whole rows. The pass that finds a row's statistics brings it into the cache for the one that
//! writes it, so memory is read once.

use kernary_core::DType;
use kernary_core::backend::Slot;
use kernary_core::ops::{Casting, layer_norm, rms_norm};

use super::{CpuKernel, dense};
use crate::blocks::{ONES, Reader, Writer, ZEROS, blocks, sum_blocks};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel;
use crate::simd::{self, Isa, Vector, vectorized};

pub(super) static RMS_NORM: CpuKernel = {
    use rms_norm::{CASTING, EPS, OFFSET, OP, WEIGHT, X, Y};
    CpuKernel {
        name: "rms_norm/rows",
        op: &OP,
        slots: &[X, Y, WEIGHT, EPS, OFFSET, CASTING],
        accept: |p| dense(p, &[X, Y], &[WEIGHT]),
        run: |isa, operands| {
            Norm::rms(isa, operands, [X, WEIGHT, EPS, OFFSET, CASTING]).forward(None, operands.rows_mut(Y));
            Ok(())
        },
    }
};

pub(super) static LAYER_NORM: CpuKernel = {
    use layer_norm::{BIAS, EPS, OP, WEIGHT, X, Y};
    CpuKernel {
        name: "layer_norm/rows",
        op: &OP,
        slots: &[X, Y, WEIGHT, BIAS, EPS],
        accept: |p| dense(p, &[X, Y], &[WEIGHT, BIAS]),
        run: |isa, operands| {
            Norm::layer(isa, operands, [X, WEIGHT, EPS])
                .forward(operands.optional(BIAS), operands.rows_mut(Y));
            Ok(())
        },
    }
};

/// What a norm's forward and backward passes share.
pub(super) struct Norm<'a> {
    pub(super) isa: Isa,
    pub(super) x: Matrix<'a>,
    pub(super) weight: Option<Matrix<'a>>,
    pub(super) centred: bool,
    eps: f64,
    pub(super) offset: f32,
    /// What `x̂` is rounded to before it meets the weight.
    pub(super) rounding: DType,
}

/// What turns a row into `x̂`.
#[derive(Clone, Copy)]
pub(super) struct Statistics {
    mean: f32,
    /// What rounding left out of `mean`. It matters when the mean dwarfs the spread.
    mean_residue: f32,
    pub(super) inverse_deviation: f32,
}

impl Statistics {
    #[inline(always)]
    pub(super) fn normalize<V: Vector>(self, x: V) -> V {
        (x - V::splat(self.mean) - V::splat(self.mean_residue)) * V::splat(self.inverse_deviation)
    }
}

impl<'a> Norm<'a> {
    pub(super) fn layer(isa: Isa, operands: &Operands<'a>, [x, weight, eps]: [Slot; 3]) -> Self {
        let (x, weight, eps) = (operands.rows(x), operands.optional(weight), operands.scalar(eps));
        Self { isa, x, weight, centred: true, eps, offset: 0.0, rounding: DType::F32 }
    }

    pub(super) fn rms(
        isa: Isa,
        operands: &Operands<'a>,
        [x, weight, eps, offset, casting]: [Slot; 5],
    ) -> Self {
        let norm = Self::layer(isa, operands, [x, weight, eps]);
        let rounds = Casting::of(operands.problem, casting) == Casting::Llama;
        let rounding = if rounds { norm.x.dtype() } else { DType::F32 };
        Self { centred: false, offset: operands.scalar(offset) as f32, rounding, ..norm }
    }

    pub(super) fn statistics(&self, x: &mut Reader<'_>, row: usize) -> Statistics {
        let (isa, width) = (self.isa, self.x.width());
        let share = 1.0 / width as f64;
        let (mean, residue, variance) = if self.centred {
            let [sum] = sum_blocks(0..width, |cols| simd::sum(isa, x.get(row, cols)));
            let mean = (sum * share) as f32;
            let [first, second] = sum_blocks(0..width, |cols| moments_about(isa, mean, x.get(row, cols)));
            let residue = first * share;
            (mean, residue, (second * share - residue * residue).clamp(0.0, f64::INFINITY))
        } else {
            (0.0, 0.0, share * sum_blocks(0..width, |cols| simd::sum_of_squares(isa, x.get(row, cols)))[0])
        };
        let inverse_deviation = ((variance + self.eps) as f32).sqrt().recip();
        Statistics { mean, mean_residue: residue as f32, inverse_deviation }
    }

    fn forward(&self, bias: Option<Matrix<'_>>, y: Tile<'_>) {
        let (isa, width) = (self.isa, self.x.width());
        parallel::for_each(y.len(), y.bands(parallel::rows_per_task(width)), |y| {
            let (rows, mut x, mut y) = (y.rows(), Reader::new(isa, self.x), Writer::new(isa, y));
            let (mut weight, mut bias) = (Reader::or(isa, self.weight, &ONES), Reader::or(isa, bias, &ZEROS));
            for row in rows {
                let statistics = self.statistics(&mut x, row);
                for cols in blocks(0..width) {
                    let given =
                        [x.get(row, cols.clone()), weight.get(0, cols.clone()), bias.get(0, cols.clone())];
                    y.put(row, cols, |y| scale_and_shift(isa, self, statistics, given, y));
                }
            }
        });
    }
}

vectorized! {
    fn moments_about(centre: f32, x: &[f32]) -> [f32; 2] {
        V::each([x], [], |[x], []| {
            let distance = x - V::splat(centre);
            [distance, distance * distance]
        })
    }

    fn scale_and_shift(norm: &Norm<'_>, statistics: Statistics, given: [&[f32]; 3], y: &mut [f32]) {
        let (offset, rounding) = (V::splat(norm.offset), norm.rounding);
        V::each(given, [y], |[x, weight, bias], [y]| {
            *y = statistics.normalize(x).round_to(rounding).mul_add(weight + offset, bias);
        });
    }
}
