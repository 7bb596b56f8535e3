//! The norms. RMSNorm and LayerNorm differ only in whether a row is centred, and GroupNorm is LayerNorm with a
//! row for each group.
//!
//! A task takes whole rows. The pass that finds a row's statistics, or adds the residual, brings it into the
//! cache for the later ones, so memory is read once. Meanwhile they ask for a later row.

use kernary_core::Result;
use kernary_core::backend::{OpDef, Problem, Slot};
use kernary_core::ops::{Casting, add_layer_norm, add_rms_norm, families, group_norm, layer_norm, rms_norm};

use super::grouping::{Affine, Grouping};
use super::{CpuKernel, Run, dense, narrow_norm};
use crate::blocks::{Buffer, ONES, Reader, Writer, ZEROS, blocks, lead, load_rows, store_rows, sum_blocks};
use crate::float::Float;
use crate::operands::{Matrix, Operands, Tile};
use crate::panels::{NARROW, Panels};
use crate::parallel;
use crate::prefetch::Ahead;
use crate::simd::{self, Isa, Vector, specialized, vectorized};
use crate::streaming::Streaming;

pub(super) static RMS_NORM: CpuKernel =
    kernel("rms_norm/rows", &rms_norm::OP, rms_norm::CASTING, |isa, it| Norm::rms(isa, it).forward(it));

pub(super) static LAYER_NORM: CpuKernel =
    kernel("layer_norm/rows", &layer_norm::OP, layer_norm::EPS, |isa, it| Norm::layer(isa, it).forward(it));

pub(super) static ADD_RMS_NORM: CpuKernel =
    kernel("add_rms_norm/rows", &add_rms_norm::OP, add_rms_norm::CASTING, RMS_NORM.run);

pub(super) static ADD_LAYER_NORM: CpuKernel =
    kernel("add_layer_norm/rows", &add_layer_norm::OP, add_layer_norm::EPS, LAYER_NORM.run);

pub(super) static GROUP_NORM: CpuKernel = {
    use group_norm::{BIAS, EPS, OP, WEIGHT, X, Y};
    CpuKernel {
        accept: |p| dense(p, &[], &[X, Y, WEIGHT, BIAS]),
        ..kernel("group_norm/rows", &OP, EPS, |isa, it| Norm::group(isa, it).forward(it))
    }
};

const fn kernel(name: &'static str, op: &'static OpDef, last_slot: Slot, run: Run) -> CpuKernel {
    let accept = |p: &Problem| {
        let &families::Norm { x, residual, sum, y, weight, bias, .. } = families::Norm::of(p.op());
        dense(p, &[x, residual, sum, y], &[weight, bias])
    };
    CpuKernel { name, op, last_slot, accept, run }
}

/// The slot of the rows that are normalized, which after a residual are its sum.
pub(super) fn input(p: &Problem) -> Slot {
    let slots = families::Norm::of(p.op());
    if slots.sum.exists() { slots.sum } else { slots.x }
}

/// What a norm's forward and backward passes share.
pub(super) struct Norm<'a> {
    pub(super) isa: Isa,
    pub(super) slots: &'static families::Norm,
    weight: Option<Matrix<'a>>,
    pub(super) grouping: Option<Grouping>,
    pub(super) centred: bool,
    pub(super) eps: f64,
    pub(super) offset: f32,
    /// What `x̂` is rounded to before it meets the weight.
    pub(super) rounding: Float,
}

/// What turns a row into `x̂`: one row's numbers, or vectors of them.
#[derive(Clone, Copy)]
pub(super) struct Statistics<T = f32> {
    pub(super) mean: T,
    /// What rounding left out of `mean`. It matters when the mean dwarfs the spread.
    pub(super) mean_residue: T,
    pub(super) inverse_deviation: T,
}

impl Statistics {
    #[inline(always)]
    pub(super) fn splat<V: Vector>(self) -> Statistics<V> {
        Statistics {
            mean: V::splat(self.mean),
            mean_residue: V::splat(self.mean_residue),
            inverse_deviation: V::splat(self.inverse_deviation),
        }
    }
}

impl<V: Vector> Statistics<V> {
    #[inline(always)]
    pub(super) fn normalize(self, x: V) -> V {
        (x - self.mean - self.mean_residue) * self.inverse_deviation
    }

    /// `dx`, from `x̂`, `a = dy · (offset + weight)`, and the row's means of `a` and of `a·x̂`.
    #[inline(always)]
    pub(super) fn input_gradient(self, normalized: V, a: V, [plain, along_x]: [V; 2]) -> V {
        normalized.mul_add(V::zero() - along_x, a - plain) * self.inverse_deviation
    }
}

impl<'a> Norm<'a> {
    pub(super) fn layer(isa: Isa, operands: &Operands<'a>) -> Self {
        let slots = families::Norm::of(operands.problem.op());
        let (weight, eps) = (operands.optional(slots.weight), operands.scalar(slots.eps));
        Self { isa, slots, weight, grouping: None, centred: true, eps, offset: 0.0, rounding: Float::F32 }
    }

    pub(super) fn group(isa: Isa, operands: &Operands<'a>) -> Self {
        Self { grouping: Some(Grouping::new(operands.problem)), ..Self::layer(isa, operands) }
    }

    pub(super) fn rms(isa: Isa, operands: &Operands<'a>) -> Self {
        let (norm, p) = (Self::layer(isa, operands), operands.problem);
        let rounds = Casting::of(p, norm.slots.casting) == Casting::Llama;
        let rounding = if rounds { Float::of(p.layout(input(p)).dtype()) } else { Float::F32 };
        Self { centred: false, offset: operands.scalar(norm.slots.offset) as f32, rounding, ..norm }
    }

    pub(super) fn weights(&self) -> Affine<'a> {
        Affine::new(self.isa, self.weight, &ONES, self.grouping)
    }

    /// Whether rows of this width go in panels.
    pub(super) fn is_narrow(&self, width: usize) -> bool {
        width < NARROW && self.grouping.is_none()
    }

    /// A row's rounded mean, or 0 if it is not to be centred.
    #[inline]
    pub(super) fn centre(&self, x: &mut Reader<'_>, row: usize, width: usize) -> f32 {
        if !self.centred {
            return 0.0;
        }
        let [total] = sum_blocks(0..width, |cols| simd::sum(self.isa, x.get(row, cols)));
        (total / width as f64) as f32
    }

    /// From a row's sums of distances from its centre, and of their squares.
    #[inline]
    pub(super) fn statistics(&self, centre: f32, [first, second]: [f64; 2], width: usize) -> Statistics {
        let share = 1.0 / width as f64;
        let residue = if self.centred { first * share } else { 0.0 };
        let variance = (second * share - residue * residue).clamp(0.0, f64::INFINITY);
        let inverse_deviation = ((variance + self.eps) as f32).sqrt().recip();
        Statistics { mean: centre, mean_residue: residue as f32, inverse_deviation }
    }

    fn forward(&self, operands: &Operands<'_>) -> Result<()> {
        let slots = self.slots;
        let (mut x, mut y, bias) =
            (operands.rows(slots.x), operands.rows_mut(slots.y), operands.optional(slots.bias));
        if let Some(grouping) = self.grouping {
            (x, y) = (x.reshaped(grouping.shape), y.reshaped(grouping.shape));
        }
        let height = parallel::rows_per_task(x.width());
        let Some(residual) = operands.optional(slots.residual) else {
            // Nothing asks ahead for the first row of a band, so bands are long.
            parallel::for_each(y.len(), y.bands(4 * height), |y| {
                self.normalize_band(x.part(y.rows(), y.cols()), bias, y);
            });
            return Ok(());
        };
        let (sums, branch_scale) =
            (operands.rows_mut(slots.sum).bands(height), operands.scalar(slots.branch_scale) as f32);
        parallel::for_each(2 * x.len(), sums.zip(y.bands(height)), |(mut sum, y)| {
            add_band(self.isa, branch_scale, [x, residual], sum.reborrow());
            self.normalize_band(sum.as_matrix(), bias, y);
        });
        Ok(())
    }

    /// `x` holds just the rows of `y`.
    fn normalize_band(&self, x: Matrix<'_>, bias: Option<Matrix<'_>>, y: Tile<'_>) {
        let (isa, width, lead) = (self.isa, x.width(), lead(x.width()));
        if self.is_narrow(width) {
            return narrow_norm::normalize_band(self, x, bias, y);
        }
        let (rows, mut reader, mut y) = (y.rows(), Reader::new(isa, x), Writer::new(isa, y));
        let (mut weight, mut bias) = (self.weights(), Affine::new(isa, bias, &ZEROS, self.grouping));
        let streaming = y.streaming();
        for (position, row) in rows.enumerate() {
            let centre = self.centre(&mut reader, position, width);
            let moments = sum_blocks(0..width, |cols| {
                let ahead = x.ahead(position + lead, cols.start / 2).halved();
                moments_about(isa, centre, ahead, reader.get(position, cols))
            });
            let statistics = self.statistics(centre, moments, width);
            for cols in blocks(0..width) {
                let ahead = x.ahead(position + lead, (width + cols.start) / 2).halved();
                let given = [
                    reader.get(position, cols.clone()),
                    weight.get(row, cols.clone()),
                    bias.get(row, cols.clone()),
                ];
                y.put(row, cols, |y| {
                    scale_and_shift(isa, self, statistics, streaming.as_ref(), ahead, given, y)
                });
            }
        }
    }
}

/// The rows of `sum`, which is `scale` times the first of `terms` plus the second.
fn add_band(isa: Isa, scale: f32, terms: [Matrix<'_>; 2], mut sum: Tile<'_>) {
    let (rows, width) = (sum.rows(), sum.cols().len());
    if width < NARROW {
        let mut buffers: [Buffer; 3] = Default::default();
        for rows in Panels::cut(rows, width) {
            let [x, residual, values] = buffers.each_mut().map(|buffer| buffer.first(rows.len() * width));
            load_rows(isa, terms[0].part(rows.clone(), 0..width), x);
            load_rows(isa, terms[1].part(rows.clone(), 0..width), residual);
            scale_and_add(isa, scale, [x, residual], values);
            store_rows(isa, sum.band(rows), values);
        }
        return;
    }
    let (mut x, mut residual) = (Reader::new(isa, terms[0]), Reader::new(isa, terms[1]));
    let mut sum = Writer::new(isa, sum);
    for row in rows {
        for cols in blocks(0..width) {
            let given = [x.get(row, cols.clone()), residual.get(row, cols.clone())];
            sum.put(row, cols, |sum| scale_and_add(isa, scale, given, sum));
        }
    }
}

vectorized! {
    fn scale_and_add(scale: f32, given: [&[f32]; 2], sum: &mut [f32]) {
        V::each(given, [sum], |[x, residual], [sum]| *sum = x.mul_add(V::splat(scale), residual));
    }

    fn moments_about(centre: f32, ahead: Ahead, x: &[f32]) -> [f32; 2] {
        V::each_fetching([ahead], [x], [], |[x], []| {
            let distance = x - V::splat(centre);
            [distance, distance * distance]
        })
    }

    fn scale_and_shift(
        norm: &Norm<'_>,
        statistics: Statistics,
        streaming: Option<&Streaming>,
        ahead: Ahead,
        given: [&[f32]; 3],
        y: &mut [f32],
    ) {
        let (statistics, offset, rounding) = (statistics.splat(), V::splat(norm.offset), norm.rounding);
        specialized!(
            rounding == Float::F32,
            V::each_streaming(streaming, [ahead], given, [y], |[x, weight, bias], [y]| {
                *y = statistics.normalize(x).round_to(rounding).mul_add(weight + offset, bias);
            })
        );
    }
}
