//! Rotary position embedding.
//!
//! A tensor is walked as planes with a row for each position, or for each head if there are more of those, as
//! there are when decoding, or they are nearer in memory. A row is converted to f32, turned and stored, so it
//! may be its own output.

use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::rope::*;
use kernary_core::{Refusal, Result};

use super::copy::copy_bits;
use super::{CpuKernel, Needs};
use crate::blocks::{BLOCK, Buffer, Reader, load, pieces, store};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, or_none};
use crate::simd::{Isa, Vector, vectorized};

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
        let (Self { isa, interleaved, backward, pairs }, by_lane) = (self, tables[0].width() > self.pairs);
        let [mut firsts, mut seconds] = [(); 2].map(|()| tables.map(|table| Reader::new(isa, table)));
        let mut buffer = Buffer::default();
        for row in output.rows() {
            for angles in pieces(0..pairs, BLOCK / 2) {
                let (start, len) = (angles.start, angles.len());
                let whole = 2 * start..2 * (start + len);
                let halves = [start..start + len, pairs + start..pairs + start + len];
                let parts = if interleaved || len == pairs { std::slice::from_ref(&whole) } else { &halves };
                let (values, part_len) = (buffer.first(2 * len), parts[0].len());
                for (cols, values) in parts.iter().zip(values.chunks_mut(part_len)) {
                    match input {
                        Some(input) => load(isa, input, row, cols.clone(), values),
                        None => load(isa, output.segment(row, cols.clone()), 0, 0..part_len, values),
                    }
                }
                let position = position.unwrap_or(row);
                let of_firsts = if by_lane && interleaved { whole.clone() } else { angles };
                let [cos, sin] = firsts.each_mut().map(|table| table.get(position, of_firsts.clone()));
                if interleaved {
                    turn_neighbours(isa, backward, [cos, sin], values);
                } else if by_lane {
                    let [cos_b, sin_b] =
                        seconds.each_mut().map(|table| table.get(position, halves[1].clone()));
                    turn_halves(isa, backward, [cos, cos_b, sin, sin_b], values);
                } else {
                    turn_halves(isa, backward, [cos, cos, sin, sin], values);
                }
                for (cols, values) in parts.iter().zip(values.chunks(part_len)) {
                    store(isa, &mut output, row, cols.clone(), values);
                }
            }
        }
        let rest = 2 * pairs..output.cols().end;
        if let Some(input) = input.filter(|_| !rest.is_empty()) {
            copy_bits(input.part(output.rows(), rest.clone()), output.columns(rest));
        }
    }
}

vectorized! {
    fn turn_halves(backward: bool, angles: [&[f32]; 4], values: &mut [f32]) {
        let (first, second) = values.split_at_mut(angles[0].len());
        let (sign, [cos_a, cos_b, sin_a, sin_b]) = (V::splat(if backward { -1.0 } else { 1.0 }), angles);
        let angles = if backward { [cos_a, cos_b, sin_b, sin_a] } else { angles };
        V::each(angles, [first, second], |[cos_a, cos_b, sin_a, sin_b], [a, b]| {
            (*a, *b) = (*a * cos_a - *b * (sin_a * sign), *b * cos_b + *a * (sin_b * sign));
        });
    }

    fn turn_neighbours(backward: bool, angles: [&[f32]; 2], values: &mut [f32]) {
        #[inline(always)]
        fn turn<const ENTRIES: usize>(backward: bool, angles: [&[f32]; 2], values: &mut [f32]) {
            let ([cos, sin], last) = (angles.map(|table| table.as_chunks::<ENTRIES>().0), ENTRIES - 1);
            for (([a, b], cos), sin) in values.as_chunks_mut().0.iter_mut().zip(cos).zip(sin) {
                let (sin_a, sin_b) = if backward { (-sin[last], -sin[0]) } else { (sin[0], sin[last]) };
                (*a, *b) = (*a * cos[0] - *b * sin_a, *b * cos[last] + *a * sin_b);
            }
        }
        if angles[0].len() == values.len() { turn::<2>(backward, angles, values) } else { turn::<1>(backward, angles, values) }
    }
}
