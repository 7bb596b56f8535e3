//! Rounding to FP6: one pass over a row or a block for its largest magnitude, and one for its codes.

use kernary_core::ops::ScaleRule;
use kernary_core::ops::fp6_pack::BLOCK;
use kernary_core::ops::fp6_quantize::{BLOCK_SCALES, CODES, GIVEN_SCALES, OP, SCALE_RULE, SCALES, WEIGHT};
use kernary_core::{Fault, FaultKind, Result};

use super::{Format, power_of_two};
use crate::blocks::{Reader, blocks, pieces};
use crate::kernels::{CpuKernel, dense};
use crate::operands::Operands;
use crate::parallel::{self, or_none};
use crate::simd::{Isa, vectorized};

pub(crate) static KERNEL: CpuKernel = CpuKernel {
    name: "fp6_quantize/rows",
    op: &OP,
    last_slot: SCALE_RULE,
    accept: |p| dense(p, &[WEIGHT, CODES, BLOCK_SCALES], &[SCALES, GIVEN_SCALES]),
    run: |isa, operands| match operands.problem.has(BLOCK_SCALES) {
        true => by_block(isa, operands),
        false => by_row(isa, operands),
    },
};

fn by_block(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let (weight, codes) = (operands.rows(WEIGHT), operands.rows_mut(CODES));
    let (format, carry) =
        (Format::of(codes.dtype()), ScaleRule::of(operands.problem, SCALE_RULE).carry(codes.dtype()));
    let height = parallel::rows_per_task(weight.width());
    let tasks = codes.bands(height).zip(operands.rows_mut(BLOCK_SCALES).bands(height));
    parallel::try_for_each(weight.len(), tasks, |(mut codes, mut scales)| {
        let (mut weight, mut fault) = (Reader::new(isa, weight), None);
        for row in codes.rows() {
            let mut scales = scales.row_mut::<u8>(row, scales.cols()).iter_mut();
            for cols in blocks(codes.cols()) {
                let values = weight.get(row, cols.clone()).chunks(BLOCK);
                for ((values, codes), scale) in
                    values.zip(codes.row_mut(row, cols).chunks_mut(BLOCK)).zip(&mut scales)
                {
                    let largest = largest_magnitude_bits(isa, values);
                    if !f32::from_bits(largest).is_finite() {
                        fault.get_or_insert(Fault::new(FaultKind::NonFiniteWeight, row as u64, 0, 0));
                    }
                    let exponent = ((largest + carry) >> 23).saturating_sub(format.emax);
                    *scale = exponent as u8;
                    encode(isa, format, f32::from_bits((exponent << 23).max(1 << 22)), values, codes);
                }
            }
        }
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    })
}

fn by_row(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let (weight, codes) = (operands.rows(WEIGHT), operands.rows_mut(CODES));
    let (given, computed) = (operands.slice::<f32>(GIVEN_SCALES), operands.slice_mut::<f32>(SCALES));
    let (format, width) = (Format::of(codes.dtype()), weight.width());
    let height = parallel::rows_per_task(width);
    let outputs = or_none(Some(codes.bands(height))).zip(or_none(Some(computed.chunks_mut(height))));

    let tasks = pieces(0..weight.height(), height).zip(outputs);
    parallel::try_for_each(weight.len(), tasks, |(rows, (mut codes, mut computed))| {
        let (mut weight, mut fault) = (Reader::new(isa, weight), None);
        for (position, row) in rows.enumerate() {
            let largest =
                blocks(0..width).map(|cols| largest_magnitude_bits(isa, weight.get(row, cols))).max();
            let largest = f32::from_bits(largest.unwrap_or(0));
            let scale = match &mut computed {
                Some(scales) => {
                    scales[position] =
                        if largest == 0.0 { 1.0 } else { (largest / format.largest).max(f32::MIN_POSITIVE) };
                    scales[position]
                }
                None => given[row],
            };
            if !(largest.is_finite() && scale.is_finite() && scale > 0.0) {
                let kind = if largest.is_finite() { FaultKind::Scale } else { FaultKind::NonFiniteWeight };
                fault.get_or_insert(Fault::new(kind, row as u64, 0, 0));
            }
            let Some(codes) = &mut codes else { continue };
            for cols in blocks(0..width) {
                encode(isa, format, scale, weight.get(row, cols.clone()), codes.row_mut(row, cols));
            }
        }
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    })
}

vectorized! {
    /// As integers, magnitudes are ordered with infinity and NaN on top.
    fn largest_magnitude_bits(values: &[f32]) -> u32 {
        values.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()))
    }

    fn encode(format: Format, scale: f32, weights: &[f32], codes: &mut [u8]) {
        let least_normal = power_of_two(1 - format.bias.cast_signed()).to_bits() >> 23;
        for (code, weight) in codes.iter_mut().zip(weights) {
            let quotient = weight / scale;
            let magnitude = quotient.abs().to_bits().min(format.largest.to_bits());
            let exponent = (magnitude >> 23).max(least_normal);
            // The last place of this number is the spacing of FP6 values here, so adding it rounds to them.
            let rounder = (exponent + 23 - format.mantissa_bits) << 23;
            let steps = (f32::from_bits(magnitude) + f32::from_bits(rounder)).to_bits() - rounder;
            let sign = quotient.to_bits() >> 31 << 5;
            *code = (sign + ((exponent - least_normal) << format.mantissa_bits) + steps) as u8;
        }
    }
}
