//! The gradients of RMSNorm and LayerNorm.
//!
//! A task takes a band of whole rows and makes its passes over each while it is in the cache. The gradients
//! of the weight and bias are summed per band in scratch, and then over the bands in order.

use kernary_core::Refusal;
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::{layer_norm_backward, rms_norm_backward};

use super::norm::{Norm, Statistics};
use super::{CpuKernel, Needs, dense};
use crate::blocks::{ONES, Reader, Writer, blocks, sum_blocks};
use crate::column_sums::ColumnSums;
use crate::operands::{Operands, Tile};
use crate::parallel;
use crate::simd::{Vector, vectorized};

pub(super) static RMS_NORM: CpuKernel = {
    use rms_norm_backward::{CASTING, DWEIGHT, DX, DY, EPS, OFFSET, OP, WEIGHT, X};
    CpuKernel {
        name: "rms_norm_backward/rows",
        op: &OP,
        slots: &[X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING],
        accept: |p| accept(p, [X, DY, DX, WEIGHT], &[DWEIGHT]),
        run: |isa, operands| {
            let norm = Norm::rms(isa, operands, [X, WEIGHT, EPS, OFFSET, CASTING]);
            backward(&norm, operands, [DY, DX], [operands.optional_mut(DWEIGHT), None]);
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
        accept: |p| accept(p, [X, DY, DX, WEIGHT], &[DWEIGHT, DBIAS]),
        run: |isa, operands| {
            let norm = Norm::layer(isa, operands, [X, WEIGHT, EPS]);
            backward(&norm, operands, [DY, DX], [DWEIGHT, DBIAS].map(|slot| operands.optional_mut(slot)));
            Ok(())
        },
    }
};

fn accept(p: &Problem, [x, dy, dx, weight]: [Slot; 4], sums: &[Slot]) -> Result<Needs, Refusal> {
    dense(p, &[x, dy, dx], &[weight])?;
    p.require_contiguous(sums)?;
    let (x, wanted) = (p.rows(x)?, sums.iter().filter(|slot| p.has(**slot)).count());
    Ok(Needs::scratch::<f64>(ColumnSums::scratch_len(x.count, x.width).saturating_mul(wanted)))
}

fn backward(norm: &Norm<'_>, operands: &Operands<'_>, [dy, dx]: [Slot; 2], sums: [Option<Tile<'_>>; 2]) {
    let (isa, height, width) = (norm.isa, norm.x.height(), norm.x.width());
    let (dy, dx, mut scratch) = (operands.rows(dy), operands.rows_mut(dx), operands.scratch());
    let mut sums = sums.map(|output| Some(ColumnSums::new(isa, height, output?, &mut scratch)));
    let [dweight, dbias] =
        sums.each_mut().map(|sums| parallel::or_none(sums.as_mut().map(ColumnSums::bands)));
    let tasks = dx.bands(ColumnSums::band_height(height, width)).zip(dweight.zip(dbias));

    parallel::for_each(2 * norm.x.len(), tasks, |(dx, (mut dweight, mut dbias))| {
        let (rows, mut dx) = (dx.rows(), Writer::new(isa, dx));
        let (mut x, mut dy) = (Reader::new(isa, norm.x), Reader::new(isa, dy));
        let mut weight = Reader::or(isa, norm.weight, &ONES);
        for row in rows {
            let statistics = norm.statistics(&mut x, row);
            let [plain, along_x] = sum_blocks(0..width, |cols| {
                let given = [x.get(row, cols.clone()), dy.get(row, cols.clone()), weight.get(0, cols)];
                project(isa, norm.offset, statistics, given)
            });
            let means =
                [if norm.centred { plain } else { 0.0 }, along_x].map(|sum| (sum / width as f64) as f32);
            for cols in blocks(0..width) {
                let (x, dy) = (x.get(row, cols.clone()), dy.get(row, cols.clone()));
                let given = [x, dy, weight.get(0, cols.clone())];
                dx.put(row, cols.clone(), |dx| {
                    input_gradient(isa, norm.offset, statistics, means, given, dx)
                });
                if let Some(dweight) = &mut dweight {
                    add_weight_gradient(isa, norm, statistics, [x, dy], dweight.terms(cols.clone()));
                }
                if let Some(dbias) = &mut dbias {
                    add(isa, dy, dbias.terms(cols));
                }
            }
            [&mut dweight, &mut dbias].into_iter().flatten().for_each(|sums| sums.end_row());
        }
    });
    sums.into_iter().flatten().for_each(ColumnSums::finish);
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

    fn add(terms: &[f32], sums: &mut [f32]) {
        V::each([terms], [sums], |[term], [sum]| *sum = *sum + term);
    }
}
