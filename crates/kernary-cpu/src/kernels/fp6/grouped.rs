//! The grouped product with FP6 weights. Each group that has rows is an ordinary FP6 product.

use kernary_core::backend::Problem;
use kernary_core::ops::fp6_grouped_gemm::*;
use kernary_core::{Refusal, Result};

use super::Format;
use super::gemm::{FEW, Layer, few_rows, many_rows};
use super::packing::{self, Panels};
use crate::kernels::grouped::for_each_group;
use crate::kernels::{CpuKernel, Needs, dense};
use crate::operands::Operands;
use crate::simd::{Isa, LANES};

pub(crate) static KERNEL: CpuKernel =
    CpuKernel { name: "fp6_grouped_gemm/panels", op: &OP, last_slot: BIAS, accept, run };

fn accept(p: &Problem) -> Result<Needs, Refusal> {
    packing::require(p, WEIGHT)?;
    require_whole_tiles(p, LANES)?;
    dense(p, &[A, C, BIAS], &[ENDS, SCALES, A_ROWS])
}

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let (format, weight) =
        (Format::of(operands.problem.layout(WEIGHT).dtype()), Panels::of(operands, WEIGHT));
    for_each_group(isa, operands, |group, x, c| {
        let channels = group * c.cols().len()..(group + 1) * c.cols().len();
        let bias = operands.optional(BIAS).map(|bias| bias.part(group..group + 1, c.cols()));
        let scales = operands.optional(SCALES).map(|scales| scales.part(0..1, channels.clone()));
        let layer = Layer { isa, x, format, weight: weight.below(channels.start), scales, bias };
        if x.height() <= FEW { few_rows(&layer, c) } else { many_rows(&layer, c) }
    })
}
