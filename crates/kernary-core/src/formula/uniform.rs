//! The part of a formula that depends only on scalars and sizes, and so is computed on the host.

use half::{bf16, f16};

use super::lowering::{Binary, Operation, Unary};
use crate::DType;
use crate::backend::{Frame, Slot};

/// A number that is the same for all of a launch. Kernels take it as a parameter, so a new value compiles nothing.
#[derive(Clone, Debug)]
pub struct Uniform(pub(super) Vec<Step>);

/// Operands are positions among the steps, and a mask is 0 or 1.
#[derive(Clone, Copy, Debug)]
pub(super) enum Step {
    Number(f64),
    Scalar(Slot),
    Compute(Operation),
}

impl Uniform {
    /// Its value in this launch.
    pub fn value(&self, frame: &Frame<'_>) -> f32 {
        let mut values = Vec::with_capacity(self.0.len());
        for &step in &self.0 {
            values.push(match step {
                Step::Number(number) => number,
                Step::Scalar(slot) => frame.scalar(slot),
                Step::Compute(operation) => compute(operation, |operand| values[operand]),
            });
        }
        values[values.len() - 1] as f32
    }
}

pub(super) fn compute(operation: Operation, value: impl Fn(usize) -> f64) -> f64 {
    match operation {
        Operation::Unary(function, a) => unary(function, value(a)),
        Operation::Binary(function, a, b) => binary(function, value(a), value(b)),
        Operation::Select(mask, yes, no) => value(if value(mask) == 0.0 { no } else { yes }),
        _ => unreachable!("{operation:?} is not computed on the host"),
    }
}

fn unary(function: Unary, a: f64) -> f64 {
    match function {
        Unary::Neg => -a,
        Unary::Abs => a.abs(),
        Unary::Sqrt => a.sqrt(),
        Unary::Rsqrt => a.sqrt().recip(),
        Unary::Recip => a.recip(),
        Unary::Exp => a.exp(),
        Unary::Log => a.ln(),
        Unary::Tanh => a.tanh(),
        Unary::Round(dtype) if dtype == DType::F16 => f16::from_f64(a).into(),
        Unary::Round(dtype) if dtype == DType::Bf16 => bf16::from_f64(a).into(),
        Unary::Round(_) => (a as f32).into(),
        Unary::IsNan => a.is_nan().into(),
        Unary::Not => 1.0 - a,
    }
}

fn binary(function: Binary, a: f64, b: f64) -> f64 {
    match function {
        Binary::Add => a + b,
        Binary::Sub => a - b,
        Binary::Mul | Binary::And => a * b,
        Binary::Div => a / b,
        Binary::Less => (a < b).into(),
        Binary::Equal => (a == b).into(),
        Binary::Or => a.max(b),
    }
}
