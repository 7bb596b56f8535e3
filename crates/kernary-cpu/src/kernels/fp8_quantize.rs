//! Scaling and rounding to FP8: a pass for the greatest magnitude, a pass for the codes, and a transposition of those.
//!
//! The op's program finds each code by dozens of comparisons, where the bits of a float give it in a few steps.

use std::sync::atomic::{AtomicU32, Ordering};

use kernary_core::backend::Problem;
use kernary_core::ops::fp8::{LEAST_SCALE_EXPONENT, SAMPLE_STEP, headroom, transposed_shape};
use kernary_core::ops::fp8_quantize::*;
use kernary_core::{DType, Refusal, Result};

use super::copy::copy_planes;
use super::{CpuKernel, Needs, dense};
use crate::blocks::{Reader, blocks, pieces};
use crate::operands::{Matrix, Operands, Tile};
use crate::parallel::{self, GRAIN};
use crate::simd::{Isa, vectorized};

pub(super) static KERNEL: CpuKernel =
    CpuKernel { name: "fp8_quantize/two_pass", op: &OP, last_slot: TRANSPOSED, accept, run };

const NAN: u8 = 0x7f;

#[derive(Clone, Copy)]
struct Format {
    mantissa_bits: u32,
    bias: u32,
    largest: f64,
}

const E4M3: Format = Format { mantissa_bits: 3, bias: 7, largest: 448.0 };
const E5M2: Format = Format { mantissa_bits: 2, bias: 15, largest: 57344.0 };

fn accept(p: &Problem) -> Result<Needs, Refusal> {
    dense(p, &[], &[X, CODES, TRANSPOSED])?;
    let longest = p.operands(X).iter().map(|x| x.layout.len()).max().unwrap_or(0);
    Ok(Needs::scratch::<u8>(if p.operands(CODES).is_empty() { longest } else { 0 }))
}

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let p = operands.problem;
    let dtype = p.dtype(CODES).or(p.dtype(TRANSPOSED)).expect("core requires one of them");
    let format = if dtype == DType::E5m2 { E5M2 } else { E4M3 };
    let shapes = p.operands(X).iter().map(|x| [x.layout.shape()[0], x.layout.shape()[1]]);
    let matrices = Vec::from_iter(operands.flat(X).zip(shapes));

    let room = f64::from(1 << headroom(dtype));
    let scale = least_scale(matrices.iter().flat_map(|&(x, shape)| reaches(isa, x, shape, room)), format);
    operands.slice_mut(SCALE)[0] = scale;

    let (mut codes, mut transposed) = (operands.flat_mut(CODES), operands.flat_mut(TRANSPOSED));
    let scratch = operands.scratch::<u8>();
    for (x, shape) in matrices {
        let codes = codes.next().map_or_else(|| &mut scratch[..x.len()], Tile::into_slice);
        parallel::for_each(
            x.len(),
            codes.chunks_mut(GRAIN).zip(pieces(0..x.len(), GRAIN)),
            |(codes, part)| {
                if scale.is_nan() {
                    return codes.fill(NAN);
                }
                let mut x = Reader::new(isa, x.part(0..1, part));
                for cols in blocks(0..codes.len()) {
                    encode(isa, format, scale.recip(), x.get(0, cols.clone()), &mut codes[cols]);
                }
            },
        );
        if let Some(padded) = transposed.next().filter(|_| !codes.is_empty()) {
            transpose(isa, Matrix::of_bytes(codes, dtype, shape), padded.reshaped(transposed_shape(shape)));
        }
    }
    Ok(())
}

/// What must fit the format: the greatest magnitude of a flat `x`, and `room` times that of each sampled row.
fn reaches(isa: Isa, x: Matrix<'_>, shape: [usize; 2], room: f64) -> impl Iterator<Item = f64> {
    // Empty rows may be countless.
    let height = if x.len() == 0 { 0 } else { shape[0] };
    let sampled = (SAMPLE_STEP - 1..height).step_by(SAMPLE_STEP);
    let sampled =
        sampled.map(move |row| room * magnitude(isa, x.reshaped(shape).part(row..row + 1, 0..shape[1])));
    sampled.chain([magnitude(isa, x)])
}

/// The greatest of one row, or NaN if it has one.
fn magnitude(isa: Isa, row: Matrix<'_>) -> f64 {
    let greatest = AtomicU32::new(0);
    parallel::for_each(row.len(), pieces(0..row.len(), GRAIN), |part| {
        let mut row = Reader::new(isa, row);
        let found = blocks(part).map(|cols| greatest_bits(isa, row.get(0, cols))).max();
        greatest.fetch_max(found.unwrap_or(0), Ordering::Relaxed);
    });
    f32::from_bits(greatest.into_inner()).into()
}

fn least_scale(reaches: impl Iterator<Item = f64>, format: Format) -> f32 {
    let mut scale = 2f64.powi(LEAST_SCALE_EXPONENT);
    for reach in reaches {
        if !reach.is_finite() {
            return f32::NAN;
        }
        while reach > scale * format.largest {
            scale *= 2.0;
        }
    }
    scale as f32
}

fn transpose(isa: Isa, codes: Matrix<'_>, mut padded: Tile<'_>) {
    let padding = codes.height()..padded.cols().end;
    padded.rows().for_each(|row| padded.row_mut(row, padding.clone()).fill(0u8));
    copy_planes(
        isa,
        codes.len(),
        &mut std::iter::once((codes.transposed(), padded.columns(0..codes.height()))),
    );
}

vectorized! {
    /// Magnitudes are in the order of their bits, with NaN above all.
    fn greatest_bits(values: &[f32]) -> u32 {
        values.iter().fold(0, |greatest, value| greatest.max(value.abs().to_bits()))
    }

    /// The nearest codes, ties to even, of values that fit the format once they are multiplied.
    fn encode(format: Format, factor: f32, values: &[f32], codes: &mut [u8]) {
        let (dropped, rebias) = (23 - format.mantissa_bits, 127 - format.bias);
        let least_normal = f32::from_bits((rebias + 1) << 23);
        // Its last bit is worth the least subnormal code, so adding it rounds to those.
        let rounder = f32::from_bits((rebias + 1 + dropped) << 23);
        let offset = ((1u32 << (dropped - 1)) - 1).wrapping_sub(rebias << 23);
        for (code, value) in codes.iter_mut().zip(values) {
            let (value, size) = (value * factor, (value * factor).abs());
            let normal = size.to_bits().wrapping_add(offset).wrapping_add(size.to_bits() >> dropped & 1) >> dropped;
            let bits = if size < least_normal { (size + rounder).to_bits() } else { normal };
            *code = (bits | u32::from(value < 0.0) << 7) as u8;
        }
    }
}
