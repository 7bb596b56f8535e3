//! RMSNorm and LayerNorm, forward and backward, with and without a residual.

mod held;
mod operands;

use kernary_core::backend::KernelDef;

use self::operands::Operands;
use crate::Gpu;

/// Lists an op's kernels, which implement the same slots.
macro_rules! of_op {
    ($gpu:expr, $op:ident, $centered:expr, $slots:expr) => {{
        use kernary_core::ops::$op::*;
        [
            $gpu.kernel(concat!(stringify!($op), "/staged"), &OP, &$slots, |arch, p| {
                held::staged(arch, Operands::of(p, $centered)?)
            }),
            $gpu.kernel(concat!(stringify!($op), "/row"), &OP, &$slots, |arch, p| {
                held::row(arch, Operands::of(p, $centered)?)
            }),
        ]
    }};
}

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let kernels = [
        of_op!(gpu, rms_norm, false, [X, Y, WEIGHT, EPS, OFFSET, CASTING]),
        of_op!(gpu, rms_norm_backward, false, [X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING]),
        of_op!(gpu, layer_norm, true, [X, Y, WEIGHT, BIAS, EPS]),
        of_op!(gpu, layer_norm_backward, true, [X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS]),
        of_op!(gpu, add_rms_norm, false, [X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING]),
        of_op!(
            gpu,
            add_rms_norm_backward,
            false,
            [SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING]
        ),
        of_op!(gpu, add_layer_norm, true, [X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, BIAS, EPS]),
        of_op!(
            gpu,
            add_layer_norm_backward,
            true,
            [SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS]
        ),
    ];
    kernels.into_iter().flatten().collect()
}
