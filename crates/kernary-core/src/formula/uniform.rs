//! The part of a formula that depends only on scalars and sizes, and so is computed on the host.

use half::{bf16, f16};

use super::lowering::{Binary, Operation, Unary};
use crate::DType;
use crate::backend::{Frame, Slot, SlotKind};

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
        self.given(|slot| frame.scalar(slot))
    }

    /// Its value where no scalar is set.
    pub fn default_value(&self) -> f32 {
        self.given(|slot| if let SlotKind::Scalar(default, _) = slot.kind() { default } else { f64::NAN })
    }

    fn given(&self, scalar: impl Fn(Slot) -> f64) -> f32 {
        // Nearly every one is short, and then a launch allocates nothing.
        let (mut short, mut long) = ([0.0; 16], Vec::new());
        let values = short.get_mut(..self.0.len()).unwrap_or_else(|| {
            long.resize(self.0.len(), 0.0);
            &mut long
        });
        for (at, &step) in self.0.iter().enumerate() {
            values[at] = match step {
                Step::Number(number) => number,
                Step::Scalar(slot) => scalar(slot),
                Step::Compute(operation) => compute(operation, |operand| values[operand]),
            };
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
        Unary::Round(dtype) => round(a, dtype),
        Unary::IsNan => a.is_nan().into(),
        Unary::Not => 1.0 - a,
    }
}

fn round(a: f64, dtype: DType) -> f64 {
    match dtype {
        DType::F32 => (a as f32).into(),
        DType::F16 => f16::from_f64(a).into(),
        DType::Bf16 => bf16::from_f64(a).into(),
        DType::I32 | DType::I64 | DType::U8 | DType::E3m2 | DType::E2m3 | DType::E4m3 | DType::E5m2 => {
            unreachable!("{dtype} is no float")
        }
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
