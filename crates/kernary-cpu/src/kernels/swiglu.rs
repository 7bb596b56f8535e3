//! SwiGLU and its gradients, in one pass each.

use kernary_core::DType;
use kernary_core::ops::{swiglu as forward, swiglu_backward as backward};

use super::{CpuKernel, dense, elementwise};
use crate::simd::math::sigmoid;
use crate::simd::{Vector, vectorized};

pub(super) static FORWARD: CpuKernel = {
    use forward::{GATE, OP, UP, Y};
    CpuKernel {
        name: "swiglu/blocks",
        op: &OP,
        slots: &[GATE, UP, Y],
        accept: |p| dense(p, &[GATE, UP, Y], &[]),
        run: |isa, operands| {
            let dtype = operands.problem.layout(Y).dtype();
            elementwise::map(isa, operands, [GATE, UP], [Y], &|given, y| activate(isa, dtype, given, y));
            Ok(())
        },
    }
};

pub(super) static BACKWARD: CpuKernel = {
    use backward::{DGATE, DUP, DY, GATE, OP, UP};
    CpuKernel {
        name: "swiglu_backward/blocks",
        op: &OP,
        slots: &[GATE, UP, DY, DGATE, DUP],
        accept: |p| dense(p, &[GATE, UP, DY, DGATE, DUP], &[]),
        run: |isa, operands| {
            elementwise::map(isa, operands, [GATE, UP, DY], [DGATE, DUP], &|given, gradients| {
                differentiate(isa, given, gradients);
            });
            Ok(())
        },
    }
};

vectorized! {
    fn activate(dtype: DType, given: [&[f32]; 2], y: [&mut [f32]; 1]) {
        V::each(given, y, |[gate, up], [y]| *y = (gate * sigmoid(gate).0).round_to(dtype) * up);
    }

    fn differentiate(given: [&[f32]; 3], gradients: [&mut [f32]; 2]) {
        V::each(given, gradients, |[gate, up, dy], [dgate, dup]| {
            let (open, shut) = sigmoid(gate);
            *dgate = dy * (up * (open * gate.mul_add(shut, V::splat(1.0))));
            *dup = dy * (gate * open);
        });
    }
}
