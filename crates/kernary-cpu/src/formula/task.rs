//! Running a pass: its tasks, and then the reductions that span them.

use std::ops::Range;

use bytemuck::Zeroable;
use kernary_core::formula::lowering::{Extent, Operation};

use super::machine::{self, Place, STRIP, Strip};
use super::reduce;
use super::schedule::{Reducer, Schedule, Step};
use crate::blocks::{BLOCK, load_rows, store, store_rows};
use crate::column_sums::round;
use crate::operands::{Indices, Matrix, PassOperands, Tile};
use crate::parallel;
use crate::prefetch::Ahead;
use crate::simd::Isa;

pub(super) fn run_pass(isa: Isa, schedule: &Schedule, operands: PassOperands<'_>) {
    let Schedule { formula, tiling, reducers, .. } = schedule;
    let PassOperands { mut inputs, mut outputs, uniforms, mut partials } = operands;
    let mut matrices = 0;
    for (index, _) in formula.tensors.iter().enumerate().filter(|(_, it)| it.extent == Extent::PerElement) {
        matrices += 1;
        if tiling.is_flat {
            inputs[index] = inputs[index].map(|input| input.reshaped(tiling.whole));
            outputs[index] = outputs[index].take().map(|output| output.reshaped(tiling.whole));
        }
    }
    let mut results = Vec::from_iter(reducers.iter().filter_map(|&reducer| {
        let partials = partials.split_off_mut(..schedule.partials_of(reducer));
        Some((reducer, partials.expect("the scratch that was asked for"), outputs[reducer.output?].take()?))
    }));

    let mut outputs = Vec::from_iter(outputs.into_iter().map(|output| Some(output?.split(tiling.task))));
    let mut shares = Vec::from_iter(
        results
            .iter_mut()
            .map(|(reducer, partials, _)| partials.chunks_mut(tiling.totals_len(reducer.extent))),
    );
    let tasks = tiling.tasks().map(|bounds| {
        let outputs = Vec::from_iter(outputs.iter_mut().map(|tiles| tiles.as_mut()?.next()));
        (bounds, outputs, Vec::from_iter(shares.iter_mut().flat_map(Iterator::next)))
    });
    let elements = (tiling.whole[0] * tiling.whole[1]).saturating_mul(matrices);
    parallel::for_each(elements, tasks, |(bounds, outputs, shares)| {
        let mut of_rows = vec![0.0; (reducers.len() - shares.len()) * tiling.tile[0]];
        let (mut of_rows, mut shares) = (of_rows.chunks_mut(tiling.tile[0]), shares.into_iter());
        let totals = reducers.iter().filter_map(|reducer| {
            let totals = if reducer.output.is_some() { shares.next() } else { of_rows.next() }?;
            totals.fill(reduce::identity(reducer.reduction));
            Some(totals)
        });
        let (totals, arena) = (totals.collect(), vec![Strip::zeroed(); schedule.arena_strips]);
        let (inputs, uniforms) = (&inputs[..], &uniforms[..]);
        Task { isa, schedule, inputs, uniforms, bounds, outputs, totals, arena, ahead: vec![] }.run();
    });

    for (reducer, partials, output) in results {
        let stride = if reducer.extent == Extent::One { 1 } else { tiling.grid()[1] * tiling.task[1] };
        merge(isa, reducer, partials, stride, output);
    }
}

/// Reduces the columns of `partials`, whose rows are `stride` apart, in order.
fn merge(isa: Isa, Reducer { reduction, .. }: Reducer, partials: &[f64], stride: usize, output: Tile<'_>) {
    parallel::for_each(2 * partials.len(), output.split([1, BLOCK]), |mut output| {
        let cols = output.cols();
        let (mut totals, mut values) = (vec![reduce::identity(reduction); cols.len()], vec![0.0; cols.len()]);
        for row in partials.chunks_exact(stride) {
            for (total, &partial) in totals.iter_mut().zip(&row[cols.clone()]) {
                *total = reduce::combine(reduction, *total, partial);
            }
        }
        round(&totals, &mut values);
        store(isa, &mut output, 0, cols, &values);
    });
}

struct Task<'a> {
    isa: Isa,
    schedule: &'a Schedule,
    /// Like `outputs`, by the tensor's position in the pass.
    inputs: &'a [Option<Matrix<'a>>],
    uniforms: &'a [f32],
    /// Its rows and columns.
    bounds: [Range<usize>; 2],
    outputs: Vec<Option<Tile<'a>>>,
    /// The running results of each reduction.
    totals: Vec<&'a mut [f64]>,
    arena: Vec<Strip>,
    /// What the next program asks for while it runs.
    ahead: Vec<Ahead>,
}

impl Task<'_> {
    fn run(&mut self) {
        let Schedule { tiling, per_task, loops, .. } = self.schedule;
        let sweeps = loops.iter().filter(|it| !it.per_tile.is_empty()).count();
        for step in per_task {
            // A single value fills a strip, and so serves any tile.
            let is_single = matches!(step, Step::Run(_));
            let (rows, cols) =
                if is_single { (0..1, 0..STRIP) } else { (0..tiling.tile[0], self.bounds[1].clone()) };
            self.take(step, rows, cols);
        }
        for rows in tiling.tiles(&self.bounds, 0) {
            for (sweep, it) in loops.iter().enumerate() {
                it.per_row.iter().for_each(|step| self.take(step, rows.clone(), 0..1));
                for cols in tiling.tiles(&self.bounds, 1).filter(|_| !it.per_tile.is_empty()) {
                    self.look_ahead([sweep, sweeps], &rows, &cols);
                    it.per_tile.iter().for_each(|step| self.take(step, rows.clone(), cols.clone()));
                }
            }
        }
    }

    /// Finds the next tile of each matrix. Several sweeps share out the next rows, so that memory is never idle.
    fn look_ahead(&mut self, [sweep, sweeps]: [usize; 2], rows: &Range<usize>, cols: &Range<usize>) {
        let (row, col) = match (sweeps, cols.end < self.bounds[1].end || rows.end == self.bounds[0].end) {
            (1, true) if rows.len() == 1 => (rows.start, cols.end),
            (1, _) => (rows.end, self.bounds[1].start),
            _ => (rows.end, cols.start),
        };
        let tensors = self.schedule.formula.tensors.iter().zip(self.inputs).zip(&self.outputs);
        let places = tensors.filter(|((tensor, _), _)| tensor.extent == Extent::PerElement).filter_map(
            |((_, input), output)| {
                input.map(|input| input.ahead(row, col)).or(output.as_ref().map(|tile| tile.ahead(row, col)))
            },
        );
        self.ahead.extend(places.skip(sweep).step_by(sweeps));
    }

    fn take(&mut self, step: &Step, rows: Range<usize>, cols: Range<usize>) {
        let (isa, len) = (self.isa, rows.len() * cols.len());
        let start = |place: Place| place.start as usize * STRIP;
        let floats: &mut [f32] = bytemuck::cast_slice_mut(&mut self.arena);
        match *step {
            Step::Load(Operation::Column, place) => {
                let values = floats[start(place)..][..len].iter_mut();
                values.zip(cols.cycle()).for_each(|(value, col)| *value = col as f32);
            }
            Step::Load(operation, place) => {
                let values = &mut floats[start(place)..];
                let Some(tensor) = operation.tensor() else {
                    return values[..STRIP].fill(number(operation, self.uniforms));
                };
                let matrix = self.inputs[tensor].expect("no store writes what a pass reads");
                load(
                    isa,
                    operation,
                    matrix,
                    self.schedule.formula.tensors[tensor].extent,
                    [rows, cols],
                    values,
                );
            }
            Step::Broadcast { from, to } => {
                let [height, width] = self.schedule.tiling.tile;
                let width = if height == 1 { STRIP } else { width };
                let ranges = [(from, rows.len()), (to, (rows.len() * width).next_multiple_of(STRIP))];
                let ranges = ranges.map(|(place, len)| start(place)..start(place) + len);
                let [values, rows] = floats.get_disjoint_mut(ranges).expect("places are disjoint");
                reduce::broadcast(isa, values, width, rows);
            }
            Step::Run(ref program) => {
                machine::run(isa, program, len, &mut self.ahead, &mut self.arena);
                self.ahead.clear();
            }
            Step::Reduce(index, place) => {
                let Reducer { reduction, extent, .. } = self.schedule.reducers[index];
                let (terms, totals) = (&floats[start(place)..], &mut *self.totals[index]);
                match extent {
                    Extent::One => reduce::along_rows(isa, reduction, terms, len, totals),
                    Extent::PerRow => {
                        reduce::along_rows(isa, reduction, terms, cols.len(), &mut totals[..len / cols.len()])
                    }
                    Extent::PerColumn | Extent::PerElement => {
                        let totals = &mut totals[cols.start - self.bounds[1].start..];
                        reduce::pairwise(isa, reduction, &terms[..len], totals);
                    }
                }
            }
            Step::Finish(index, place) => {
                round(self.totals[index], &mut floats[start(place)..]);
                self.totals[index].fill(reduce::identity(self.schedule.reducers[index].reduction));
            }
            Step::Store(tensor, place) => {
                let output = self.outputs[tensor].as_mut().expect("a task has a part of each output");
                store_rows(isa, output.columns(cols).band(rows), &floats[start(place)..][..len]);
            }
        }
    }
}

fn number(operation: Operation, uniforms: &[f32]) -> f32 {
    match operation {
        Operation::Constant(bits) => f32::from_bits(bits),
        Operation::Uniform(uniform) => uniforms[uniform],
        _ => unreachable!("{operation:?} is not a number from the host"),
    }
}

/// Sets the start of `values` to a tile of what `operation` reads from a tensor with this `extent`.
fn load(
    isa: Isa,
    operation: Operation,
    tensor: Matrix<'_>,
    extent: Extent,
    [rows, cols]: [Range<usize>; 2],
    values: &mut [f32],
) {
    let (height, width) = (rows.len(), cols.len());
    let part = tensor.part(
        if extent.has_rows() { rows } else { 0..1 },
        if extent.has_columns() { cols.clone() } else { 0..1 },
    );
    match operation {
        Operation::LabelIs(_, wanted) => {
            for (value, label) in values.iter_mut().zip(Indices::of(part).iter()) {
                *value = f32::from(label == wanted);
            }
        }
        Operation::LabelIsColumn(_) => {
            values[..height * width].fill(0.0);
            for (row, label) in Indices::of(part).iter().enumerate() {
                if let Some(col) = usize::try_from(label).ok().filter(|col| cols.contains(col)) {
                    values[row * width + col - cols.start] = 1.0;
                }
            }
        }
        _ => load_rows(isa, part, &mut values[..part.len()]),
    }
    match extent {
        Extent::One => {
            let value = values[0];
            values[..STRIP].fill(value);
        }
        Extent::PerColumn => (1..height).for_each(|row| values.copy_within(..width, row * width)),
        Extent::PerRow | Extent::PerElement => {}
    }
}
