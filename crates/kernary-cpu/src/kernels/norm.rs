//! The norms. RMSNorm and LayerNorm differ only in whether a row is centred, and GroupNorm is LayerNorm with a
//! row for each group.
//!
//! A task takes whole rows. The pass that finds a row's statistics, or adds the residual, brings it into the
//! cache for the later ones, so memory is read once.

use kernary_core::DType;
use kernary_core::backend::Slot;
use kernary_core::ops::{Casting, add_layer_norm, add_rms_norm, group_norm, layer_norm, rms_norm};

use super::grouping::{Affine, Grouping};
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
            let norm = Norm::rms(isa, operands, [X, WEIGHT, EPS, OFFSET, CASTING]);
            norm.forward(operands.rows(X), None, operands.rows_mut(Y));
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
            let norm = Norm::layer(isa, operands, [WEIGHT, EPS]);
            norm.forward(operands.rows(X), operands.optional(BIAS), operands.rows_mut(Y));
            Ok(())
        },
    }
};

pub(super) static ADD_RMS_NORM: CpuKernel = {
    use add_rms_norm::{BRANCH_SCALE, CASTING, EPS, OFFSET, OP, RESIDUAL, SUM, WEIGHT, X, Y};
    CpuKernel {
        name: "add_rms_norm/rows",
        op: &OP,
        slots: &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING],
        accept: |p| dense(p, &[X, RESIDUAL, SUM, Y], &[WEIGHT]),
        run: |isa, operands| {
            let norm = Norm::rms(isa, operands, [X, WEIGHT, EPS, OFFSET, CASTING]);
            norm.add_then_forward(operands, [X, RESIDUAL, BRANCH_SCALE, SUM, Y], None);
            Ok(())
        },
    }
};

pub(super) static ADD_LAYER_NORM: CpuKernel = {
    use add_layer_norm::{BIAS, BRANCH_SCALE, EPS, OP, RESIDUAL, SUM, WEIGHT, X, Y};
    CpuKernel {
        name: "add_layer_norm/rows",
        op: &OP,
        slots: &[X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, BIAS, EPS],
        accept: |p| dense(p, &[X, RESIDUAL, SUM, Y], &[WEIGHT, BIAS]),
        run: |isa, operands| {
            let norm = Norm::layer(isa, operands, [WEIGHT, EPS]);
            norm.add_then_forward(operands, [X, RESIDUAL, BRANCH_SCALE, SUM, Y], operands.optional(BIAS));
            Ok(())
        },
    }
};

pub(super) static GROUP_NORM: CpuKernel = {
    use group_norm::{BIAS, EPS, GROUPS, OP, WEIGHT, X, Y};
    CpuKernel {
        name: "group_norm/rows",
        op: &OP,
        slots: &[X, Y, WEIGHT, BIAS, GROUPS, EPS],
        accept: |p| dense(p, &[], &[X, Y, WEIGHT, BIAS]),
        run: |isa, operands| {
            let grouping = Grouping::new(operands.problem, [X, GROUPS]);
            let (x, y) =
                (operands.rows(X).reshaped(grouping.shape), operands.rows_mut(Y).reshaped(grouping.shape));
            Norm::group(isa, operands, [WEIGHT, EPS], grouping).forward(x, operands.optional(BIAS), y);
            Ok(())
        },
    }
};

/// What a norm's forward and backward passes share.
pub(super) struct Norm<'a> {
    pub(super) isa: Isa,
    weight: Option<Matrix<'a>>,
    pub(super) grouping: Option<Grouping>,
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
    pub(super) fn layer(isa: Isa, operands: &Operands<'a>, [weight, eps]: [Slot; 2]) -> Self {
        let (weight, eps) = (operands.optional(weight), operands.scalar(eps));
        Self { isa, weight, grouping: None, centred: true, eps, offset: 0.0, rounding: DType::F32 }
    }

    pub(super) fn group(isa: Isa, operands: &Operands<'a>, slots: [Slot; 2], grouping: Grouping) -> Self {
        Self { grouping: Some(grouping), ..Self::layer(isa, operands, slots) }
    }

    pub(super) fn rms(
        isa: Isa,
        operands: &Operands<'a>,
        [x, weight, eps, offset, casting]: [Slot; 5],
    ) -> Self {
        let norm = Self::layer(isa, operands, [weight, eps]);
        let rounds = Casting::of(operands.problem, casting) == Casting::Llama;
        let rounding = if rounds { operands.problem.layout(x).dtype() } else { DType::F32 };
        Self { centred: false, offset: operands.scalar(offset) as f32, rounding, ..norm }
    }

    pub(super) fn weights(&self) -> Affine<'a> {
        Affine::new(self.isa, self.weight, &ONES, self.grouping)
    }

    pub(super) fn statistics(&self, x: &mut Reader<'_>, row: usize, width: usize) -> Statistics {
        let (isa, share) = (self.isa, 1.0 / width as f64);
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

    fn forward(&self, x: Matrix<'_>, bias: Option<Matrix<'_>>, y: Tile<'_>) {
        parallel::for_each(y.len(), y.bands(parallel::rows_per_task(x.width())), |y| {
            self.normalize_band(x.part(y.rows(), y.cols()), bias, y);
        });
    }

    fn add_then_forward(
        &self,
        operands: &Operands<'_>,
        [x, residual, branch_scale, sum, y]: [Slot; 5],
        bias: Option<Matrix<'_>>,
    ) {
        let (isa, branch_scale) = (self.isa, operands.scalar(branch_scale) as f32);
        let (x, residual) = (operands.rows(x), operands.rows(residual));
        let [sums, ys] =
            [sum, y].map(|slot| operands.rows_mut(slot).bands(parallel::rows_per_task(x.width())));
        parallel::for_each(2 * x.len(), sums.zip(ys), |(mut sum, y)| {
            let (mut x, mut residual) = (Reader::new(isa, x), Reader::new(isa, residual));
            let mut writer = Writer::new(isa, sum.reborrow());
            for row in y.rows() {
                for cols in blocks(y.cols()) {
                    let given = [x.get(row, cols.clone()), residual.get(row, cols.clone())];
                    writer.put(row, cols, |sum| scale_and_add(isa, branch_scale, given, sum));
                }
            }
            self.normalize_band(sum.as_matrix(), bias, y);
        });
    }

    /// `x` holds just the rows of `y`.
    fn normalize_band(&self, x: Matrix<'_>, bias: Option<Matrix<'_>>, y: Tile<'_>) {
        let (isa, width) = (self.isa, x.width());
        let (rows, mut x, mut y) = (y.rows(), Reader::new(isa, x), Writer::new(isa, y));
        let (mut weight, mut bias) = (self.weights(), Affine::new(isa, bias, &ZEROS, self.grouping));
        for (position, row) in rows.enumerate() {
            let statistics = self.statistics(&mut x, position, width);
            for cols in blocks(0..width) {
                let given = [
                    x.get(position, cols.clone()),
                    weight.get(row, cols.clone()),
                    bias.get(row, cols.clone()),
                ];
                y.put(row, cols, |y| scale_and_shift(isa, self, statistics, given, y));
            }
        }
    }
}

vectorized! {
    fn scale_and_add(scale: f32, given: [&[f32]; 2], sum: &mut [f32]) {
        V::each(given, [sum], |[x, residual], [sum]| *sum = x.mul_add(V::splat(scale), residual));
    }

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
