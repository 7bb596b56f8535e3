//! The gated activations and their gradients, in one pass each.

use kernary_core::Result;
use kernary_core::backend::Slot;
use kernary_core::ops::{Approximate, geglu, geglu_backward, swiglu, swiglu_backward};

use super::{CpuKernel, dense, elementwise};
use crate::float::Float;
use crate::operands::Operands;
use crate::simd::math::{normal, sigmoid};
use crate::simd::{Isa, Vector, specialized, vectorized};

pub(super) static SWIGLU: CpuKernel = {
    use swiglu::{GATE, OP, UP, Y};
    CpuKernel {
        name: "swiglu/blocks",
        op: &OP,
        slots: &[GATE, UP, Y],
        accept: |p| dense(p, &[GATE, UP, Y], &[]),
        run: |isa, operands| Activation::Silu.forward(isa, operands, [GATE, UP], Y),
    }
};

pub(super) static SWIGLU_BACKWARD: CpuKernel = {
    use swiglu_backward::{DGATE, DUP, DY, GATE, OP, UP};
    CpuKernel {
        name: "swiglu_backward/blocks",
        op: &OP,
        slots: &[GATE, UP, DY, DGATE, DUP],
        accept: |p| dense(p, &[GATE, UP, DY, DGATE, DUP], &[]),
        run: |isa, operands| Activation::Silu.backward(isa, operands, [GATE, UP, DY], [DGATE, DUP]),
    }
};

pub(super) static GEGLU: CpuKernel = {
    use geglu::{APPROXIMATE, GATE, OP, UP, Y};
    CpuKernel {
        name: "geglu/blocks",
        op: &OP,
        slots: &[GATE, UP, Y, APPROXIMATE],
        accept: |p| dense(p, &[GATE, UP, Y], &[]),
        run: |isa, operands| Activation::gelu(operands, APPROXIMATE).forward(isa, operands, [GATE, UP], Y),
    }
};

pub(super) static GEGLU_BACKWARD: CpuKernel = {
    use geglu_backward::{APPROXIMATE, DGATE, DUP, DY, GATE, OP, UP};
    CpuKernel {
        name: "geglu_backward/blocks",
        op: &OP,
        slots: &[GATE, UP, DY, DGATE, DUP, APPROXIMATE],
        accept: |p| dense(p, &[GATE, UP, DY, DGATE, DUP], &[]),
        run: |isa, operands| {
            Activation::gelu(operands, APPROXIMATE).backward(isa, operands, [GATE, UP, DY], [DGATE, DUP])
        },
    }
};

#[derive(Clone, Copy, PartialEq)]
enum Activation {
    Silu,
    Gelu,
    TanhGelu,
}

impl Activation {
    fn gelu(operands: &Operands<'_>, approximate: Slot) -> Self {
        if Approximate::of(operands.problem, approximate) == Approximate::Tanh {
            Self::TanhGelu
        } else {
            Self::Gelu
        }
    }

    /// The value and the slope.
    #[inline(always)]
    fn at<V: Vector>(self, x: V) -> (V, V) {
        match self {
            Self::Silu => {
                let (open, shut) = sigmoid(x);
                (x * open, open * x.mul_add(shut, V::splat(1.0)))
            }
            Self::Gelu => {
                let (below, density) = normal(x);
                (x * below, x.mul_add(density, below))
            }
            Self::TanhGelu => {
                // ½·(1 + tanh(u)) is σ(2u), which does not cancel in the negative tail.
                const LINEAR: f64 = std::f64::consts::FRAC_2_SQRT_PI * std::f64::consts::SQRT_2;
                const CUBIC: f64 = 0.044715 * LINEAR;
                // The gate is saturated well before this, and the square stays finite.
                let square = V::splat(400.0).min(x * x);
                let (open, shut) =
                    sigmoid(x * square.mul_add(V::splat(CUBIC as f32), V::splat(LINEAR as f32)));
                let steepness = square.mul_add(V::splat(3.0 * CUBIC as f32), V::splat(LINEAR as f32));
                (x * open, (x * (open * shut)).mul_add(steepness, open))
            }
        }
    }

    fn forward(self, isa: Isa, operands: &Operands<'_>, inputs: [Slot; 2], y: Slot) -> Result<()> {
        let dtype = Float::of(operands.problem.layout(y).dtype());
        elementwise::map(isa, operands, inputs, [y], &|given, y| activate(isa, self, dtype, given, y));
        Ok(())
    }

    fn backward(
        self,
        isa: Isa,
        operands: &Operands<'_>,
        inputs: [Slot; 3],
        outputs: [Slot; 2],
    ) -> Result<()> {
        elementwise::map(isa, operands, inputs, outputs, &|given, results| {
            differentiate(isa, self, given, results)
        });
        Ok(())
    }
}

vectorized! {
    fn activate(activation: Activation, dtype: Float, given: [&[f32]; 2], y: [&mut [f32]; 1]) {
        specialized!(activation == Activation::Silu, V::each(given, y, |[gate, up], [y]| {
            *y = activation.at(gate).0.round_to(dtype) * up;
        }));
    }

    fn differentiate(activation: Activation, given: [&[f32]; 3], gradients: [&mut [f32]; 2]) {
        specialized!(activation == Activation::Silu, V::each(given, gradients, |[gate, up, dy], [dgate, dup]| {
            let (value, slope) = activation.at(gate);
            (*dgate, *dup) = (dy * (up * slope), dy * value);
        }));
    }
}
