//! Rotary position embedding.
//!
//! A tensor is walked as planes with a row for each position, or for each head if there are more of those, as
//! there are when decoding, or they are nearer in memory. A block of rows is converted to f32, turned and
//! stored, so it may be its own output.

use std::ops::Range;
use std::slice;

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::rope::*;
use kernary_core::{Refusal, Result};

use super::copy::copy_bits;
use super::{CpuKernel, Needs};
use crate::blocks::{BLOCK, Buffer, load_rows, pieces, store_rows};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, or_none};
use crate::prefetch::Ahead;
use crate::simd::{Isa, LANES, Vector, vectorized};

pub(super) static KERNEL: CpuKernel =
    CpuKernel { name: "rope/planes", op: &OP, last_slot: LANE_TABLES, accept, run };

/// A plane with fewer rows costs more to set up than is saved by reading memory in order.
const FEWEST_ROWS: usize = 4;

fn accept(p: &Problem) -> Result<Needs, Refusal> {
    for slot in [Q, Q_OUT, Q_IN_PLACE, K, K_OUT, K_IN_PLACE, COS, SIN] {
        let Some(layout) = p.optional(slot).filter(|layout| !layout.is_empty()) else { continue };
        if layout.shape().last() > Some(&1) && layout.strides().last() != Some(&1) {
            let reason =
                format!("needs the last dimension of {slot} to be dense, got {layout}; copy it first");
            return Err(Refusal::new(reason));
        }
    }
    Ok(Needs::default())
}

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    for [input, output, in_place] in [[Q, Q_OUT, Q_IN_PLACE], [K, K_OUT, K_IN_PLACE]] {
        if operands.problem.has(input) {
            rotate(isa, operands, Some(input), output);
        } else if operands.problem.has(in_place) {
            rotate(isa, operands, None, in_place);
        }
    }
    Ok(())
}

fn rotate(isa: Isa, operands: &Operands<'_>, input: Option<Slot>, output: Slot) {
    let layout = operands.problem.layout(output);
    let &[_, heads, seq, dim] = layout.shape() else { unreachable!("core checks the rank") };
    if layout.is_empty() {
        return;
    }
    let rotation = Rotation {
        isa,
        interleaved: operands.flag(INTERLEAVED),
        backward: operands.flag(BACKWARD),
        pairs: Arguments(operands.problem).pairs(),
    };
    let tables: Vec<_> = operands.planes(COS, [1, 2]).zip(operands.planes(SIN, [1, 2])).collect();
    let by_head = heads > seq || (heads >= FEWEST_ROWS && layout.strides()[1] < layout.strides()[2]);
    let (dims, planes_per_sample) = if by_head { ([1, 3], seq) } else { ([2, 3], heads) };
    let planes =
        operands.planes_mut(output, dims).zip(or_none(input.map(|input| operands.planes(input, dims))));
    let tasks = planes.enumerate().flat_map(|(plane, (output, input))| {
        output.bands(parallel::rows_per_task(dim)).map(move |output| (plane, input, output))
    });
    parallel::for_each(2 * layout.len(), tasks, |(plane, input, output)| {
        let (cos, sin) = tables[plane / planes_per_sample % tables.len()];
        rotation.band([cos, sin], by_head.then_some(plane % seq), input, output);
    });
}

#[derive(Clone, Copy)]
struct Rotation {
    isa: Isa,
    interleaved: bool,
    backward: bool,
    pairs: usize,
}

impl Rotation {
    /// Turns every row by the angles of `position`, or with none, each by those of its own number.
    fn band(
        self,
        tables: [Matrix<'_>; 2],
        position: Option<usize>,
        input: Option<Matrix<'_>>,
        mut output: Tile<'_>,
    ) {
        let (Self { isa, interleaved, pairs, .. }, by_lane) = (self, tables[0].width() > self.pairs);
        let (mut buffer, mut cos, mut sin) = (Buffer::default(), Buffer::default(), Buffer::default());
        for angles in pieces(0..pairs, BLOCK / 2) {
            let (start, len) = (angles.start, angles.len());
            let whole = 2 * start..2 * (start + len);
            let halves = [start..start + len, pairs + start..pairs + start + len];
            let parts = if interleaved || len == pairs { slice::from_ref(&whole) } else { &halves };
            let entries = if by_lane { parts } else { slice::from_ref(&angles) };
            let gather =
                |matrix: Matrix<'_>, rows: &Range<usize>, parts: &[Range<usize>], values: &mut [f32]| {
                    for (cols, values) in parts.iter().zip(values.chunks_mut(rows.len() * parts[0].len())) {
                        load_rows(isa, matrix.part(rows.clone(), cols.clone()), values);
                    }
                };
            // Two halves lie side by side only if they are of one row.
            let (top, height) = (output.rows().start, if parts.len() == 1 { BLOCK / whole.len() } else { 1 });
            for rows in pieces(output.rows(), height) {
                let values = buffer.first(rows.len() * whole.len());
                match input {
                    Some(input) => gather(input, &rows, parts, values),
                    None => gather(output.as_matrix(), &(rows.start - top..rows.end - top), parts, values),
                }
                let positions = position.map_or(rows.clone(), |position| position..position + 1);
                let width = entries.len() * entries[0].len();
                let (cos, sin) = (cos.first(positions.len() * width), sin.first(positions.len() * width));
                if position.is_none() || rows.start == top {
                    gather(tables[0], &positions, entries, cos);
                    gather(tables[1], &positions, entries, sin);
                }
                let next = output.ahead(rows.end, 0);
                let ahead = [input.map_or(next, |input| input.ahead(rows.end, 0)), next];
                turn(isa, self, ahead, [whole.len(), width], [cos, sin], values);
                for (cols, values) in parts.iter().zip(values.chunks(rows.len() * parts[0].len())) {
                    store_rows(isa, output.columns(cols.clone()).band(rows.clone()), values);
                }
            }
        }
        let rest = 2 * pairs..output.cols().end;
        if let Some(input) = input.filter(|_| !rest.is_empty()) {
            copy_bits(input.part(output.rows(), rest.clone()), output.columns(rest));
        }
    }
}

#[inline(always)]
fn turn_neighbours<const ENTRIES: usize>(backward: bool, angles: [&[f32]; 2], values: &mut [f32]) {
    let ([cos, sin], last) = (angles.map(|table| table.as_chunks::<ENTRIES>().0), ENTRIES - 1);
    for (([a, b], cos), sin) in values.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
        let (sin_a, sin_b) = if backward { (-sin[last], -sin[0]) } else { (sin[0], sin[last]) };
        (*a, *b) = (*a * cos[0] - *b * sin_a, *b * cos[last] + *a * sin_b);
    }
}

vectorized! {
    /// `widths` are those of a row of `values` and of the tables, which have one row or as many.
    fn turn(rotation: Rotation, ahead: [Ahead; 2], widths: [usize; 2], tables: [&[f32]; 2], values: &mut [f32]) {
        let (Rotation { interleaved, backward, .. }, [width, entries], mut ahead) = (rotation, widths, ahead);
        let (pairs, sign) = (width / 2, V::splat(if backward { -1.0 } else { 1.0 }));
        let angles = tables[0].chunks_exact(entries).zip(tables[1].chunks_exact(entries)).cycle();
        for (row, (cos, sin)) in values.chunks_exact_mut(width).zip(angles) {
            (0..width / LANES).for_each(|_| ahead.iter_mut().for_each(Ahead::fetch));
            match (interleaved, entries == width) {
                (true, true) => turn_neighbours::<2>(backward, [cos, sin], row),
                (true, false) => turn_neighbours::<1>(backward, [cos, sin], row),
                (false, _) => {
                    let (first, second) = row.split_at_mut(pairs);
                    let (sin_a, sin_b) = (&sin[..pairs], &sin[entries - pairs..]);
                    let (sin_a, sin_b) = if backward { (sin_b, sin_a) } else { (sin_a, sin_b) };
                    let angles = [&cos[..pairs], &cos[entries - pairs..], sin_a, sin_b];
                    V::each(angles, [first, second], |[cos_a, cos_b, sin_a, sin_b], [a, b]| {
                        (*a, *b) = (*a * cos_a - *b * (sin_a * sign), *b * cos_b + *a * (sin_b * sign));
                    });
                }
            }
        }
    }
}
