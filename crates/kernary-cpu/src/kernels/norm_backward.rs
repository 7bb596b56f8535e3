//! The gradients of the norms.
//!
//! A task takes a band of whole rows and makes its passes over each while it is in the cache. The gradients
//! of the weight and bias are summed per band in scratch, and then over the bands in order.

use kernary_core::backend::{OpDef, Problem, Slot};
use kernary_core::ops::{
    add_layer_norm_backward as add_layer, add_rms_norm_backward as add_rms, families,
    group_norm_backward as group, layer_norm_backward as layer, rms_norm_backward as rms,
};
use kernary_core::{Refusal, Result};

use super::grouping::Grouping;
use super::norm::{Norm, Statistics, input};
use super::{CpuKernel, Needs, Run, dense, narrow_norm};
use crate::blocks::{Buffer, Reader, Writer, blocks, lead, sum_blocks};
use crate::column_sums::{Band, ColumnSums};
use crate::float::Float;
use crate::operands::{Matrix, Operands, Tile};
use crate::panels::Panels;
use crate::parallel::{self, or_none};
use crate::prefetch::Ahead;
use crate::simd::{Vector, specialized, vectorized};
use crate::streaming::Streaming;

pub(super) static RMS_NORM: CpuKernel =
    kernel("rms_norm_backward/rows", &rms::OP, rms::CASTING, |isa, it| run(&Norm::rms(isa, it), it));

pub(super) static LAYER_NORM: CpuKernel =
    kernel("layer_norm_backward/rows", &layer::OP, layer::EPS, |isa, it| run(&Norm::layer(isa, it), it));

pub(super) static ADD_RMS_NORM: CpuKernel =
    kernel("add_rms_norm_backward/rows", &add_rms::OP, add_rms::CASTING, RMS_NORM.run);

pub(super) static ADD_LAYER_NORM: CpuKernel =
    kernel("add_layer_norm_backward/rows", &add_layer::OP, add_layer::EPS, LAYER_NORM.run);

pub(super) static GROUP_NORM: CpuKernel = {
    use group::{DBIAS, DWEIGHT, DX, DY, EPS, OP, WEIGHT, X};
    CpuKernel {
        accept: |p| {
            p.require_contiguous(&[X, DY, DX, WEIGHT])?;
            accept_sums(p, Bands::new(Grouping::new(p).shape, true), &[DWEIGHT, DBIAS])
        },
        ..kernel("group_norm_backward/rows", &OP, EPS, |isa, it| run(&Norm::group(isa, it), it))
    }
};

const fn kernel(name: &'static str, op: &'static OpDef, last_slot: Slot, run: Run) -> CpuKernel {
    CpuKernel { name, op, last_slot, accept, run }
}

fn accept(p: &Problem) -> Result<Needs, Refusal> {
    let &families::Norm { dy, dresidual, dsum, dx, weight, dweight, dbias, .. } = families::Norm::of(p.op());
    dense(p, &[input(p), dy, dresidual, dsum, dx], &[weight])?;
    let x = p.rows(input(p))?;
    accept_sums(p, Bands::new([x.count, x.width], false), &[dweight, dbias])
}

fn accept_sums(p: &Problem, bands: Bands, sums: &[Slot]) -> Result<Needs, Refusal> {
    p.require_contiguous(sums)?;
    let lens = sums.iter().filter_map(|&slot| {
        Some(ColumnSums::scratch_len(bands.count, bands.carries, p.optional(slot)?.len()))
    });
    Ok(Needs::scratch::<f64>(lens.fold(0, usize::saturating_add)))
}

/// How the rows are shared among tasks.
#[derive(Clone, Copy)]
struct Bands {
    height: usize,
    count: usize,
    /// Whether their sums need f64s.
    carries: bool,
}

impl Bands {
    fn new([rows, width]: [usize; 2], grouped: bool) -> Self {
        // A band's sums must be small beside its rows, which those of a group's channels already are.
        let least = if grouped { 1 } else { ColumnSums::RUN };
        let height = parallel::part_len(rows, parallel::rows_per_task(width).max(least));
        let count = if width == 0 { 0 } else { rows.div_ceil(height) };
        Self { height, count, carries: grouped || height > ColumnSums::RUN }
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

fn run(norm: &Norm<'_>, operands: &Operands<'_>) -> Result<()> {
    let slots = norm.slots;
    let (mut x, mut dy) = (operands.rows(input(operands.problem)), operands.rows(slots.dy));
    // After a residual, the op's `dx` is the gradient of the branch.
    let (mut dx, dbranch) = match operands.optional_mut(slots.dresidual) {
        Some(dresidual) => (dresidual, operands.optional_mut(slots.dx)),
        None => (operands.rows_mut(slots.dx), None),
    };
    if let Some(Grouping { shape, .. }) = norm.grouping {
        (x, dy, dx) = (x.reshaped(shape), dy.reshaped(shape), dx.reshaped(shape));
    }
    let (bypass, branch_scale) = (operands.optional(slots.dsum), operands.scalar(slots.branch_scale) as f32);
    let (bands, mut scratch) =
        (Bands::new([x.height(), x.width()], norm.grouping.is_some()), operands.scratch());
    let mut sums = [slots.dweight, slots.dbias].map(|slot| {
        let output = operands.optional_mut(slot)?;
        Some(ColumnSums::new(norm.isa, bands.count, bands.carries, output, &mut scratch))
    });
    let [dweight, dbias] = sums.each_mut().map(|sums| or_none(sums.as_mut().map(ColumnSums::bands)));
    let dbranch = or_none(dbranch.map(|dbranch| dbranch.bands(bands.height)));
    let tasks = dx.bands(bands.height).zip(dbranch).zip(dweight.zip(dbias));
    parallel::for_each(2 * x.len(), tasks, |((dx, dbranch), (dweight, dbias))| {
        let (flow, mut sums) = (Flow { x, dy, dx, bypass, dbranch, branch_scale }, [dweight, dbias]);
        sums.iter_mut().flatten().for_each(Band::clear);
        if norm.is_narrow(x.width()) { flow.narrow_band(norm, sums) } else { flow.band(norm, sums) }
    });
    sums.into_iter().flatten().for_each(ColumnSums::finish);
    Ok(())
}

impl Flow<'_> {
    /// One task: the rows of `dx`, and their terms of `dweight` and `dbias`.
    fn band(self, norm: &Norm<'_>, mut sums: [Option<Band<'_>>; 2]) {
        let (isa, rows, width, lead) = (norm.isa, self.dx.rows(), self.x.width(), lead(self.x.width()));
        let (mut x, mut dy, mut weight) =
            (Reader::new(isa, self.x), Reader::new(isa, self.dy), norm.weights());
        let mut bypass = self.bypass.map(|bypass| Reader::new(isa, bypass));
        let (mut dx, mut dbranch) =
            (Writer::new(isa, self.dx), self.dbranch.map(|tile| Writer::new(isa, tile)));
        // These take the terms of a gradient that is not wanted, or not by column.
        let mut unwanted: [Buffer; 2] = Default::default();
        let streaming = dx.streaming().filter(|_| bypass.is_none() && dbranch.is_none());
        for row in rows {
            let centre = norm.centre(&mut x, row, width);
            let [first, second, plain, along_distance] = sum_blocks(0..width, |cols| {
                let ahead = self.x.ahead(row + lead, cols.start);
                let given = [x.get(row, cols.clone()), dy.get(row, cols.clone()), weight.get(row, cols)];
                project(isa, norm.offset, centre, ahead, given)
            });
            let statistics = norm.statistics(centre, [first, second], width);
            let plain = if norm.centred { plain } else { 0.0 };
            let along_x = (along_distance - f64::from(statistics.mean_residue) * plain)
                * f64::from(statistics.inverse_deviation);
            let means = [plain, along_x].map(|sum| (sum / width as f64) as f32);
            for cols in blocks(0..width) {
                let ahead = self.dy.ahead(row + lead, cols.start);
                let (x, dy) = (x.get(row, cols.clone()), dy.get(row, cols.clone()));
                let given = [x, dy, weight.get(row, cols.clone())];
                dx.put(row, cols.clone(), |dx| {
                    let mut terms = sums.iter_mut().zip(&mut unwanted).map(|(sums, unwanted)| match sums {
                        Some(sums) if norm.grouping.is_none() => sums.terms(cols.clone()),
                        _ => unwanted.first(cols.len()),
                    });
                    let [dweight, dbias] = [(); 2].map(|()| terms.next().expect("there are two"));
                    let gradients = [&mut *dx, dweight, dbias];
                    differentiate(
                        isa,
                        norm,
                        (statistics, means),
                        streaming.as_ref(),
                        ahead,
                        given,
                        gradients,
                    );
                    if let Some(bypass) = &mut bypass {
                        add(isa, bypass.get(row, cols.clone()), dx);
                    }
                    if let Some(dbranch) = &mut dbranch {
                        dbranch.put(row, cols.clone(), |dbranch| scale(isa, self.branch_scale, dx, dbranch));
                    }
                });
                if let Some(grouping) = norm.grouping {
                    for (channel, run) in grouping.channels(row, cols.clone()).zip(grouping.runs(cols)) {
                        let terms = channel_gradients(isa, statistics, [&x[run.clone()], &dy[run]]);
                        add_to_column(&mut sums, channel, terms);
                    }
                }
            }
            if norm.grouping.is_none() {
                sums.iter_mut().flatten().for_each(Band::end_row);
            }
        }
    }

    /// As [`band`](Self::band), for rows that go in panels.
    fn narrow_band(mut self, norm: &Norm<'_>, mut sums: [Option<Band<'_>>; 2]) {
        let (isa, width, mut weight) = (norm.isa, self.x.width(), norm.weights());
        let mut panels = Panels::new(isa, width);
        let [mut input, mut gradient]: [Buffer; 2] = Default::default();
        for rows in Panels::cut(self.dx.rows(), width) {
            let x = panels.read(self.x, rows.clone(), &mut input);
            let dx = panels.read(self.dy, rows.clone(), &mut gradient);
            let [dweight, dbias] =
                narrow_norm::differentiate(isa, norm, weight.get(0, 0..width), rows.len(), x, dx);
            (0..width).for_each(|col| add_to_column(&mut sums, col, [dweight[col], dbias[col]]));
            if let Some(bypass) = self.bypass {
                add(isa, panels.read(bypass, rows.clone(), &mut input).as_flattened(), dx.as_flattened_mut());
            }
            if let Some(dbranch) = &mut self.dbranch {
                let dx = dx.as_flattened();
                scale(isa, self.branch_scale, dx, input.first(dx.len()));
                panels.write(dbranch, rows.clone(), &mut input);
            }
            panels.write(&mut self.dx, rows, &mut gradient);
        }
    }
}

fn add_to_column(sums: &mut [Option<Band<'_>>; 2], col: usize, terms: [f32; 2]) {
    for (sums, term) in sums.iter_mut().zip(terms) {
        sums.iter_mut().for_each(|sums| sums.add(col, term));
    }
}

vectorized! {
    /// The sums of `d`, `d²`, `a` and `a·d`, where `d = x − centre` and `a = dy · (offset + weight)`.
    fn project(offset: f32, centre: f32, ahead: Ahead, given: [&[f32]; 3]) -> [f32; 4] {
        V::each_fetching([ahead], given, [], |[x, dy, weight], []| {
            let (distance, a) = (x - V::splat(centre), dy * (weight + V::splat(offset)));
            [distance, distance * distance, a, a * distance]
        })
    }

    /// Sets `dx`, and adds to `dweight` and `dbias`. `row` has the means that [`Statistics::input_gradient`] takes.
    fn differentiate(
        norm: &Norm<'_>,
        row: (Statistics, [f32; 2]),
        streaming: Option<&Streaming>,
        ahead: Ahead,
        given: [&[f32]; 3],
        gradients: [&mut [f32]; 3],
    ) {
        let (statistics, means) = (row.0.splat(), [V::splat(row.1[0]), V::splat(row.1[1])]);
        let (offset, rounding) = (V::splat(norm.offset), norm.rounding);
        specialized!(
            rounding == Float::F32,
            V::each_streaming(streaming, [ahead], given, gradients, |[x, dy, weight], [dx, dweight, dbias]| {
                let normalized = statistics.normalize(x);
                *dx = statistics.input_gradient(normalized, dy * (weight + offset), means);
                (*dweight, *dbias) = (dy.mul_add(normalized.round_to(rounding), *dweight), *dbias + dy);
            })
        );
    }

    /// The sums of `dy·x̂` and of `dy`.
    fn channel_gradients(statistics: Statistics, given: [&[f32]; 2]) -> [f32; 2] {
        V::each(given, [], |[x, dy], []| [dy * statistics.splat().normalize(x), dy])
    }

    fn scale(factor: f32, values: &[f32], products: &mut [f32]) {
        V::each([values], [products], |[value], [product]| *product = value * V::splat(factor));
    }

    fn add(terms: &[f32], sums: &mut [f32]) {
        V::each([terms], [sums], |[term], [sum]| *sum = *sum + term);
    }
}
