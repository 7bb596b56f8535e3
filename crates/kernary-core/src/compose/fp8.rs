//! The ops that make FP8 tensors, from formulas and copies.

use super::program::or_refusal;
use super::{Program, Variable};
use crate::ops::fp8::SAMPLE_STEP;
use crate::ops::{CopyInto, Fill, Fp8Quantize, GatedActivation, GatedActivationBackward};
use crate::ops::{fp8_quantize, gated_activation, gated_activation_backward};
use crate::{DType, Result};

mod magnitude {
    #[crate::op("fp8_magnitude", formula)]
    pub(crate) struct Magnitude {
        #[slot(rows)]
        x: Input,
        #[slot(single)]
        greatest: Output,
    }

    fn formula(op: Terms<'_>) {
        op.greatest.set(op.x.abs().greatest());
    }
}

mod scale {
    use crate::formula::Minifloat;
    use crate::ops::fp8::{LEAST_SCALE_EXPONENT, headroom};
    use crate::{DType, op};

    #[op("fp8_scale", formula)]
    pub(crate) struct Scale {
        /// The greatest magnitude in each matrix, and among its sampled rows.
        #[slot(rows)]
        whole: Input,
        #[slot(like(whole))]
        sampled: Input,
        #[slot(single)]
        scale: Output,
        #[slot(single)]
        inverse: Output,
        is_e5m2: bool,
    }

    /// A binary search for the exponent, since no backend's logarithm or division is exact.
    fn formula(op: Terms<'_>) {
        let format = if op.is_e5m2 { DType::E5m2 } else { DType::E4m3 };
        let (largest, room) =
            (Minifloat::of(format).expect("it is FP8").largest, f64::from(1 << headroom(format)));
        let (whole, sampled, least) =
            (op.whole.greatest(), op.sampled.greatest(), f64::from(LEAST_SCALE_EXPONENT));
        let (mut scale, mut inverse) = (whole.constant(least.exp2()), whole.constant((-least).exp2()));
        for step in [64.0, 64.0, 32.0, 16.0, 8.0, 4.0, 2.0, 1.0].map(f64::exp2) {
            let reach = largest * step / 2.0;
            let grows = whole.greater(scale * reach) | sampled.greater(scale * (reach / room));
            (scale, inverse) =
                (grows.select(scale * step, scale), grows.select(inverse * step.recip(), inverse));
        }
        let is_spoiled = whole.greater(f64::from(f32::MAX));
        op.scale.set(is_spoiled.select(f64::NAN, scale));
        op.inverse.set(is_spoiled.select(f64::NAN, inverse));
    }
}

mod encode {
    #[crate::op("fp8_encode", formula)]
    pub(crate) struct Encode {
        #[slot(rows)]
        x: Input,
        #[slot(dtypes(E4m3, E5m2), shape(All(x)))]
        codes: Output,
        /// Absent means 0.
        #[slot(single)]
        factor: Option<Input>,
    }

    fn formula(op: Terms<'_>) {
        op.codes.set(op.factor.map_or(op.x.constant(0.0), |factor| op.x * factor));
    }
}

pub(crate) fn quantize(p: &mut Program<'_>) -> Result<()> {
    use fp8_quantize::*;
    let (matrices, codes, transposed, [scale]) =
        (p.list(X)?, p.list(CODES)?, p.list(TRANSPOSED)?, p.tensors([SCALE])?);
    let format = codes.first().unwrap_or_else(|| &transposed[0]).dtype();
    let mut record = || {
        let inverse = find_scale(p, &matrices, format, scale)?;
        for (index, &x) in matrices.iter().enumerate() {
            let own = codes
                .get(index)
                .map_or_else(|| p.temporary("codes", format, x.shape()), |&given| Ok(given))?;
            p.step(encode::Encode::new(x, own).factor(inverse));
            transposed.get(index).map_or(Ok(()), |&padded| transpose(p, own, padded))?;
        }
        Ok(())
    };
    or_refusal(record())
}

/// Writes `scale`, and gives its inverse.
fn find_scale(
    p: &mut Program<'_>,
    matrices: &[Variable],
    format: DType,
    scale: Variable,
) -> Result<Variable> {
    let whole = p.temporary("whole", DType::F32, &[matrices.len()])?;
    let sampled = p.temporary("sampled", DType::F32, &[matrices.len()])?;
    for (index, &x) in matrices.iter().enumerate() {
        p.step(magnitude::Magnitude::new(x, whole.narrow(0, index, 1)?));
        let runs = x.shape()[0] / SAMPLE_STEP;
        let rows = x.narrow(0, 0, runs * SAMPLE_STEP)?.reshape(&[runs, SAMPLE_STEP, x.shape()[1]])?;
        p.step(magnitude::Magnitude::new(rows.narrow(1, SAMPLE_STEP - 1, 1)?, sampled.narrow(0, index, 1)?));
    }
    let inverse = p.temporary("inverse", DType::F32, &[])?;
    p.step(scale::Scale::new(whole, sampled, scale, inverse).is_e5m2(format == DType::E5m2));
    Ok(inverse)
}

fn transpose(p: &mut Program<'_>, codes: Variable, padded: Variable) -> Result<()> {
    let rows = codes.shape()[0];
    p.step(CopyInto::new(codes.transpose(0, 1)?, padded.narrow(1, 0, rows)?));
    let padding = padded.narrow(1, rows, padded.shape()[1] - rows)?;
    if !padding.layout().is_empty() {
        let zeros = p.temporary("zeros", DType::F32, padding.shape())?;
        p.step(Fill::new(zeros, 0.0));
        p.step(encode::Encode::new(zeros, padding));
    }
    Ok(())
}

pub(crate) fn gate(p: &mut Program<'_>) -> Result<()> {
    use crate::ops::gated_activation_fp8::*;
    let [gate, codes, scale] = p.tensors([GATE, Y, Y_SCALE])?;
    let y = p.temporary("y", gate.dtype(), gate.shape())?;
    p.step(GatedActivation::new(gate, y))
        .pass(gated_activation::UP, UP)
        .pass(gated_activation::ACTIVATION, ACTIVATION);
    p.step(Fp8Quantize::new([y], scale).codes([codes]));
    Ok(())
}

pub(crate) fn gate_backward(p: &mut Program<'_>) -> Result<()> {
    use gated_activation_backward as plain;

    use crate::ops::gated_activation_fp8_backward::*;
    let [gate, dy, scale] = p.tensors([GATE, DY, GRADIENT_SCALE])?;
    let mut like_gate = |slot| p.temporary_if(p.problem().has(slot), "unscaled", gate.dtype(), gate.shape());
    let (dgate, dup, y) = (like_gate(DGATE)?.expect("it is required"), like_gate(DUP)?, like_gate(Y_SCALE)?);
    let step = p.step(GatedActivationBackward::new(gate, dy, dgate)).set(plain::DUP, dup).set(plain::Y, y);
    step.pass(plain::UP, UP).pass(plain::ACTIVATION, ACTIVATION);

    let those_set =
        |slots: [_; 2]| slots.into_iter().filter_map(|slot| p.optional(slot).transpose()).collect();
    let (codes, transposed): (Result<Vec<_>>, Result<Vec<_>>) =
        (those_set([DGATE, DUP]), those_set([DGATE_TRANSPOSED, DUP_TRANSPOSED]));
    let gradients = Fp8Quantize::new([dgate].into_iter().chain(dup), scale).codes(codes?);
    p.step(if p.problem().has(DGATE_TRANSPOSED) { gradients.transposed(transposed?) } else { gradients });
    if let Some(y) = y {
        let [transposed, scale] = p.tensors([Y_TRANSPOSED, Y_SCALE])?;
        p.step(Fp8Quantize::new([y], scale).transposed([transposed]));
    }
    Ok(())
}
