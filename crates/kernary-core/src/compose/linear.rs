//! `linear` as a plain product in f32, and a pass that finishes it.

use super::program::or_refusal;
use super::{Program, Variable};
use crate::ops::linear::*;
use crate::ops::{Fp8Dequantize, Gemm, gemm};
use crate::{DType, Result};

mod epilogue {
    use crate::op;

    #[op("linear_epilogue", formula)]
    pub(crate) struct Epilogue {
        #[slot(rows)]
        product: Input,
        #[slot(floats, shape(All(product)))]
        y: Output,
        #[slot(floats, shape(Last(product)))]
        bias: Option<Input>,
        #[slot(like(y))]
        addend: Option<Input>,
        #[slot(single)]
        x_scale: Option<Input>,
        #[slot(single)]
        weight_scale: Option<Input>,
    }

    fn formula(op: Terms<'_>) {
        let scaled = op.x_scale.into_iter().chain(op.weight_scale).fold(op.product, |all, scale| all * scale);
        op.y.set(op.bias.into_iter().chain(op.addend).fold(scaled, |sum, term| sum + term));
    }
}

pub(crate) fn program(p: &mut Program<'_>) -> Result<()> {
    or_refusal(record(p))
}

fn record(p: &mut Program<'_>) -> Result<()> {
    let [x, weight, y] = p.tensors([X, WEIGHT, Y])?;
    let (x, weight) = (widened(p, x)?, widened(p, weight)?.transpose(0, 1)?);
    let later = [
        (epilogue::BIAS, BIAS),
        (epilogue::ADDEND, ADDEND),
        (epilogue::X_SCALE, X_SCALE),
        (epilogue::WEIGHT_SCALE, WEIGHT_SCALE),
    ];
    if [x.dtype(), DType::F32].contains(&y.dtype()) && !later.iter().any(|&(_, slot)| p.problem().has(slot)) {
        p.step(Gemm::new(x, weight, y)).pass(gemm::ALPHA, ALPHA);
        return Ok(());
    }
    let product = p.temporary("product", DType::F32, y.shape())?;
    p.step(Gemm::new(x, weight, product)).pass(gemm::ALPHA, ALPHA);
    p.step(epilogue::Epilogue::new(product, y)).pass_all(later);
    Ok(())
}

/// bf16 holds every FP8 value.
fn widened(p: &mut Program<'_>, factor: Variable) -> Result<Variable> {
    if !DType::FP8.contains(&factor.dtype()) {
        return Ok(factor);
    }
    let flip = |matrix: Variable| match factor.layout().rows() {
        Some(_) => Ok(matrix),
        None => matrix.transpose(0, 1),
    };
    let codes = flip(factor)?;
    let values = p.temporary("widened", DType::Bf16, codes.shape())?;
    p.step(Fp8Dequantize::new(codes, values));
    flip(values)
}
