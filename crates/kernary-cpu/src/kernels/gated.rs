//! GELU, the gated activations and their gradients, in one pass each.

use kernary_core::backend::{OpDef, Problem, Slot};
use kernary_core::ops::families::Gated;
use kernary_core::ops::{
    self, Approximate, gated_activation, gated_activation_backward, geglu, geglu_backward, gelu,
    gelu_backward, swiglu, swiglu_backward,
};
use kernary_core::{Refusal, Result};

use super::{CpuKernel, Run, elementwise};
use crate::float::Float;
use crate::operands::Operands;
use crate::simd::math::{normal, sigmoid};
use crate::simd::{Isa, Vector, specialized, vectorized};

pub(super) static SWIGLU: CpuKernel =
    kernel("swiglu/blocks", &swiglu::OP, swiglu::Y, |isa, it| Activation::Silu.forward(isa, it));

pub(super) static SWIGLU_BACKWARD: CpuKernel =
    kernel("swiglu_backward/blocks", &swiglu_backward::OP, swiglu_backward::DUP, |isa, it| {
        Activation::Silu.backward(isa, it)
    });

pub(super) static GEGLU: CpuKernel = kernel("geglu/blocks", &geglu::OP, geglu::APPROXIMATE, |isa, it| {
    Activation::of_geglu(it).forward(isa, it)
});

pub(super) static GEGLU_BACKWARD: CpuKernel =
    kernel("geglu_backward/blocks", &geglu_backward::OP, geglu_backward::APPROXIMATE, |isa, it| {
        Activation::of_geglu(it).backward(isa, it)
    });

pub(super) static GELU: CpuKernel = {
    use gelu::{APPROXIMATE, OP, X, Y};
    CpuKernel {
        name: "gelu/blocks",
        op: &OP,
        last_slot: APPROXIMATE,
        accept: |p| elementwise::accept(p, &[X, Y]),
        run: |isa, it| {
            let activation = Activation::gelu(it, APPROXIMATE);
            elementwise::map(isa, it, [X], [Y], &|x, y| values(isa, activation, x, y));
            Ok(())
        },
    }
};

pub(super) static GELU_BACKWARD: CpuKernel = {
    use gelu_backward::{APPROXIMATE, DX, DY, OP, X};
    CpuKernel {
        name: "gelu_backward/blocks",
        op: &OP,
        last_slot: APPROXIMATE,
        accept: |p| elementwise::accept(p, &[X, DY, DX]),
        run: |isa, it| {
            let activation = Activation::gelu(it, APPROXIMATE);
            elementwise::map(isa, it, [X, DY], [DX], &|given, dx| times_slopes(isa, activation, given, dx));
            Ok(())
        },
    }
};

/// Like the next, it leaves clamps and the rarer activations to the op's formula.
pub(super) static ANY_GATE: CpuKernel = {
    use gated_activation::{ACTIVATION, GATE, OP, UP, Y};
    CpuKernel {
        name: "gated_activation/blocks",
        op: &OP,
        last_slot: ACTIVATION,
        accept: |p| {
            Activation::chosen(p, ACTIVATION)?;
            if !p.has(UP) {
                return Err(Refusal::new(format!("needs {UP}")));
            }
            elementwise::accept(p, &[GATE, UP, Y])
        },
        run: |isa, it| {
            let activation = Activation::chosen(it.problem, ACTIVATION).expect("it was accepted");
            elementwise::map(isa, it, [GATE, UP], [Y], &|given, y| {
                activate(isa, activation, Float::F32, given, y)
            });
            Ok(())
        },
    }
};

pub(super) static ANY_GATE_BACKWARD: CpuKernel = {
    use gated_activation_backward::{ACTIVATION, DGATE, DUP, DY, GATE, OP, SCALE, UP, Y};
    CpuKernel {
        name: "gated_activation_backward/blocks",
        op: &OP,
        last_slot: ACTIVATION,
        accept: |p| {
            Activation::chosen(p, ACTIVATION)?;
            if !p.has(DUP) || p.has(SCALE) {
                return Err(Refusal::new(format!("needs {DUP}, and no {SCALE}")));
            }
            elementwise::accept(p, &[GATE, UP, DY, DGATE, DUP, Y])
        },
        run: |isa, it| {
            let activation = Activation::chosen(it.problem, ACTIVATION).expect("it was accepted");
            if it.problem.has(Y) {
                elementwise::map(isa, it, [GATE, UP, DY], [DGATE, DUP, Y], &|given, [dgate, dup, y]| {
                    differentiate(isa, activation, given, [dgate, dup]);
                    activate(isa, activation, Float::F32, [given[0], given[1]], [y]);
                });
            } else {
                elementwise::map(isa, it, [GATE, UP, DY], [DGATE, DUP], &|given, results| {
                    differentiate(isa, activation, given, results)
                });
            }
            Ok(())
        },
    }
};

const fn kernel(name: &'static str, op: &'static OpDef, last_slot: Slot, run: Run) -> CpuKernel {
    let accept = |p: &Problem| {
        let &Gated { gate, up, y, dy, dgate, dup, .. } = Gated::of(p.op());
        elementwise::accept(p, &[gate, up, y, dy, dgate, dup])
    };
    CpuKernel { name, op, last_slot, accept, run }
}

#[derive(Clone, Copy, PartialEq)]
enum Activation {
    Silu,
    Gelu,
    TanhGelu,
}

impl Activation {
    fn chosen(p: &Problem, slot: Slot) -> Result<Self, Refusal> {
        match ops::Activation::of(p, slot) {
            ops::Activation::Silu => Ok(Self::Silu),
            ops::Activation::Gelu => Ok(Self::Gelu),
            ops::Activation::GeluTanh => Ok(Self::TanhGelu),
            other => Err(Refusal::new(format!("needs SiLU or a GELU, got {other:?}"))),
        }
    }

    fn of_geglu(operands: &Operands<'_>) -> Self {
        Self::gelu(operands, Gated::of(operands.problem.op()).approximate)
    }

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

    fn forward(self, isa: Isa, operands: &Operands<'_>) -> Result<()> {
        let &Gated { gate, up, y, .. } = Gated::of(operands.problem.op());
        let dtype = Float::of(operands.problem.layout(y).dtype());
        elementwise::map(isa, operands, [gate, up], [y], &|given, y| activate(isa, self, dtype, given, y));
        Ok(())
    }

    fn backward(self, isa: Isa, operands: &Operands<'_>) -> Result<()> {
        let &Gated { gate, up, dy, dgate, dup, .. } = Gated::of(operands.problem.op());
        elementwise::map(isa, operands, [gate, up, dy], [dgate, dup], &|given, results| {
            differentiate(isa, self, given, results)
        });
        Ok(())
    }
}

vectorized! {
    fn values(activation: Activation, x: [&[f32]; 1], y: [&mut [f32]; 1]) {
        V::each(x, y, |[x], [y]| *y = activation.at(x).0);
    }

    fn times_slopes(activation: Activation, given: [&[f32]; 2], dx: [&mut [f32]; 1]) {
        V::each(given, dx, |[x, dy], [dx]| *dx = dy * activation.at(x).1);
    }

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
