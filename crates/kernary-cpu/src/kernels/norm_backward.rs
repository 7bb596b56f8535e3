//! The gradients of the norms.
//!
//! A task takes a band of whole rows and makes its passes over each while it is in the cache. The gradients
//! of the weight and bias are summed per band in scratch, and then over the bands in order.

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::{
    add_layer_norm_backward, add_rms_norm_backward, group_norm_backward, layer_norm_backward,
    rms_norm_backward,
};

use super::grouping::Grouping;
use super::norm::{Norm, Statistics};
use super::{CpuKernel, Needs, dense};
use crate::blocks::{Reader, Writer, blocks, sum_blocks};
use crate::column_sums::{Band, ColumnSums};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, or_none};
use crate::simd::{Vector, vectorized};

pub(super) static RMS_NORM: CpuKernel = {
    use rms_norm_backward::{CASTING, DWEIGHT, DX, DY, EPS, OFFSET, OP, WEIGHT, X};
    CpuKernel {
        name: "rms_norm_backward/rows",
        op: &OP,
        slots: &[X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING],
        accept: |p| accept(p, &[X, DY, DX], WEIGHT, &[DWEIGHT]),
        run: |isa, operands| {
            let norm = Norm::rms(isa, operands, [X, WEIGHT, EPS, OFFSET, CASTING]);
            Flow::new(operands, [X, DY, DX]).through(&norm, operands, DWEIGHT, None);
            Ok(())
        },
    }
};

pub(super) static LAYER_NORM: CpuKernel = {
    use layer_norm_backward::{DBIAS, DWEIGHT, DX, DY, EPS, OP, WEIGHT, X};
    CpuKernel {
        name: "layer_norm_backward/rows",
        op: &OP,
        slots: &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS],
        accept: |p| accept(p, &[X, DY, DX], WEIGHT, &[DWEIGHT, DBIAS]),
        run: |isa, operands| {
            let norm = Norm::layer(isa, operands, [WEIGHT, EPS]);
            Flow::new(operands, [X, DY, DX]).through(&norm, operands, DWEIGHT, Some(DBIAS));
            Ok(())
        },
    }
};

pub(super) static ADD_RMS_NORM: CpuKernel = {
    use add_rms_norm_backward::*;
    CpuKernel {
        name: "add_rms_norm_backward/rows",
        op: &OP,
        slots: &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING],
        accept: |p| accept(p, &[SUM, DY, DRESIDUAL, DSUM, DX], WEIGHT, &[DWEIGHT]),
        run: |isa, operands| {
            let norm = Norm::rms(isa, operands, [SUM, WEIGHT, EPS, OFFSET, CASTING]);
            let flow = Flow::new(operands, [SUM, DY, DRESIDUAL]).residual(operands, [DSUM, DX, BRANCH_SCALE]);
            flow.through(&norm, operands, DWEIGHT, None);
            Ok(())
        },
    }
};

pub(super) static ADD_LAYER_NORM: CpuKernel = {
    use add_layer_norm_backward::*;
    CpuKernel {
        name: "add_layer_norm_backward/rows",
        op: &OP,
        slots: &[SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS],
        accept: |p| accept(p, &[SUM, DY, DRESIDUAL, DSUM, DX], WEIGHT, &[DWEIGHT, DBIAS]),
        run: |isa, operands| {
            let flow = Flow::new(operands, [SUM, DY, DRESIDUAL]).residual(operands, [DSUM, DX, BRANCH_SCALE]);
            flow.through(&Norm::layer(isa, operands, [WEIGHT, EPS]), operands, DWEIGHT, Some(DBIAS));
            Ok(())
        },
    }
};

pub(super) static GROUP_NORM: CpuKernel = {
    use group_norm_backward::{DBIAS, DWEIGHT, DX, DY, EPS, GROUPS, OP, WEIGHT, X};
    CpuKernel {
        name: "group_norm_backward/rows",
        op: &OP,
        slots: &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, GROUPS, EPS],
        accept: |p| {
            p.require_contiguous(&[X, DY, DX, WEIGHT])?;
            accept_sums(p, Bands::new(Grouping::new(p, [X, GROUPS]).shape, true), &[DWEIGHT, DBIAS])
        },
        run: |isa, operands| {
            let grouping = Grouping::new(operands.problem, [X, GROUPS]);
            let norm = Norm::group(isa, operands, [WEIGHT, EPS], grouping);
            let flow = Flow::new(operands, [X, DY, DX]).reshaped(grouping.shape);
            flow.through(&norm, operands, DWEIGHT, Some(DBIAS));
            Ok(())
        },
    }
};

fn accept(p: &Problem, rows: &[Slot], weight: Slot, sums: &[Slot]) -> Result<Needs, Refusal> {
    dense(p, rows, &[weight])?;
    let x = p.rows(rows[0])?;
    accept_sums(p, Bands::new([x.count, x.width], false), sums)
}

fn accept_sums(p: &Problem, bands: Bands, sums: &[Slot]) -> Result<Needs, Refusal> {
    p.require_contiguous(sums)?;
    let lens =
        sums.iter().filter_map(|&slot| Some(ColumnSums::scratch_len(bands.count, p.optional(slot)?.len())));
    Ok(Needs::scratch::<f64>(lens.fold(0, usize::saturating_add)))
}

/// How the rows are shared among tasks.
#[derive(Clone, Copy)]
struct Bands {
    height: usize,
    count: usize,
}

impl Bands {
    fn new([rows, width]: [usize; 2], grouped: bool) -> Self {
        // A band's sums must be small beside its rows, which those of a group's channels already are.
        let least = if grouped { 1 } else { ColumnSums::RUN };
        let height = parallel::part_len(rows, parallel::rows_per_task(width).max(least));
        Self { height, count: if width == 0 { 0 } else { rows.div_ceil(height) } }
    }
}

/// The tensors that are shaped like the norm's input.
struct Flow<'a> {
    x: Matrix<'a>,
    dy: Matrix<'a>,
    dx: Tile<'a>,
    /// A gradient that goes round the norm, to be added to `dx`.
    bypass: Option<Matrix<'a>>,
    /// Receives `dx` times `branch_scale`.
    dbranch: Option<Tile<'a>>,
    branch_scale: f32,
}

impl<'a> Flow<'a> {
    fn new(operands: &Operands<'a>, [x, dy, dx]: [Slot; 3]) -> Self {
        let (x, dy, dx) = (operands.rows(x), operands.rows(dy), operands.rows_mut(dx));
        Self { x, dy, dx, bypass: None, dbranch: None, branch_scale: 1.0 }
    }

    fn residual(self, operands: &Operands<'a>, [bypass, dbranch, branch_scale]: [Slot; 3]) -> Self {
        let (bypass, dbranch) = (operands.optional(bypass), operands.optional_mut(dbranch));
        Self { bypass, dbranch, branch_scale: operands.scalar(branch_scale) as f32, ..self }
    }

    fn reshaped(self, shape: [usize; 2]) -> Self {
        Self { x: self.x.reshaped(shape), dy: self.dy.reshaped(shape), dx: self.dx.reshaped(shape), ..self }
    }

    fn through(self, norm: &Norm<'_>, operands: &Operands<'_>, dweight: Slot, dbias: Option<Slot>) {
        let Self { x, dy, bypass, branch_scale, .. } = self;
        let (bands, mut scratch) =
            (Bands::new([x.height(), x.width()], norm.grouping.is_some()), operands.scratch());
        let mut sums = [Some(dweight), dbias].map(|slot| {
            Some(ColumnSums::new(norm.isa, bands.count, operands.optional_mut(slot?)?, &mut scratch))
        });
        let [dweight, dbias] = sums.each_mut().map(|sums| or_none(sums.as_mut().map(ColumnSums::bands)));
        let dbranch = or_none(self.dbranch.map(|dbranch| dbranch.bands(bands.height)));
        let tasks = self.dx.bands(bands.height).zip(dbranch).zip(dweight.zip(dbias));
        parallel::for_each(2 * x.len(), tasks, |((dx, dbranch), (dweight, dbias))| {
            Flow { x, dy, dx, bypass, dbranch, branch_scale }.band(norm, dweight, dbias);
        });
        sums.into_iter().flatten().for_each(ColumnSums::finish);
    }

    /// One task: the rows of `dx`.
    fn band(self, norm: &Norm<'_>, mut dweight: Option<Band<'_>>, mut dbias: Option<Band<'_>>) {
        let (isa, rows, width) = (norm.isa, self.dx.rows(), self.x.width());
        let (mut x, mut dy, mut weight) =
            (Reader::new(isa, self.x), Reader::new(isa, self.dy), norm.weights());
        let mut bypass = self.bypass.map(|bypass| Reader::new(isa, bypass));
        let (mut dx, mut dbranch) =
            (Writer::new(isa, self.dx), self.dbranch.map(|tile| Writer::new(isa, tile)));
        for row in rows {
            let statistics = norm.statistics(&mut x, row, width);
            let [plain, along_x] = sum_blocks(0..width, |cols| {
                let given = [x.get(row, cols.clone()), dy.get(row, cols.clone()), weight.get(row, cols)];
                project(isa, norm.offset, statistics, given)
            });
            let means =
                [if norm.centred { plain } else { 0.0 }, along_x].map(|sum| (sum / width as f64) as f32);
            for cols in blocks(0..width) {
                let (x, dy) = (x.get(row, cols.clone()), dy.get(row, cols.clone()));
                let given = [x, dy, weight.get(row, cols.clone())];
                dx.put(row, cols.clone(), |dx| {
                    input_gradient(isa, norm.offset, statistics, means, given, dx);
                    if let Some(bypass) = &mut bypass {
                        add(isa, bypass.get(row, cols.clone()), dx);
                    }
                    if let Some(dbranch) = &mut dbranch {
                        dbranch.put(row, cols.clone(), |dbranch| scale(isa, self.branch_scale, dx, dbranch));
                    }
                });
                if let Some(grouping) = norm.grouping {
                    for (channel, run) in grouping.channels(row, cols.clone()).zip(grouping.runs(cols)) {
                        let [along_x, plain] =
                            channel_gradients(isa, statistics, [&x[run.clone()], &dy[run]]);
                        dweight.iter_mut().for_each(|sums| sums.add(channel, along_x));
                        dbias.iter_mut().for_each(|sums| sums.add(channel, plain));
                    }
                    continue;
                }
                if let Some(dweight) = &mut dweight {
                    add_weight_gradient(isa, norm, statistics, [x, dy], dweight.terms(cols.clone()));
                }
                if let Some(dbias) = &mut dbias {
                    add(isa, dy, dbias.terms(cols));
                }
            }
            if norm.grouping.is_none() {
                dweight.iter_mut().for_each(Band::end_row);
                dbias.iter_mut().for_each(Band::end_row);
            }
        }
    }
}

vectorized! {
    /// The sums of `a` and of `a·x̂`, where `a = dy · (offset + weight)`.
    fn project(offset: f32, statistics: Statistics, given: [&[f32]; 3]) -> [f32; 2] {
        V::each(given, [], |[x, dy, weight], []| {
            let a = dy * (weight + V::splat(offset));
            [a, a * statistics.normalize(x)]
        })
    }

    fn input_gradient(offset: f32, statistics: Statistics, means: [f32; 2], given: [&[f32]; 3], dx: &mut [f32]) {
        V::each(given, [dx], |[x, dy, weight], [dx]| {
            let centred = dy * (weight + V::splat(offset)) - V::splat(means[0]);
            let rejection = statistics.normalize(x).mul_add(V::splat(-means[1]), centred);
            *dx = rejection * V::splat(statistics.inverse_deviation);
        });
    }

    fn add_weight_gradient(norm: &Norm<'_>, statistics: Statistics, given: [&[f32]; 2], sums: &mut [f32]) {
        let rounding = norm.rounding;
        V::each(given, [sums], |[x, dy], [sum]| *sum = dy.mul_add(statistics.normalize(x).round_to(rounding), *sum));
    }

    /// The sums of `dy·x̂` and of `dy`.
    fn channel_gradients(statistics: Statistics, given: [&[f32]; 2]) -> [f32; 2] {
        V::each(given, [], |[x, dy], []| [dy * statistics.normalize(x), dy])
    }

    fn scale(factor: f32, values: &[f32], products: &mut [f32]) {
        V::each([values], [products], |[value], [product]| *product = value * V::splat(factor));
    }

    fn add(terms: &[f32], sums: &mut [f32]) {
        V::each([terms], [sums], |[term], [sum]| *sum = *sum + term);
    }
}
