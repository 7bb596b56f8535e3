//! The norm of a list of tensors: a bounded number of partial sums for each, added in order.

use kernary_core::Result;
use kernary_core::ops::grad_norm::{GRADS, NORM, OP};

use super::{CpuKernel, Needs};
use crate::blocks::{Reader, pieces, sum_blocks};
use crate::operands::Operands;
use crate::parallel::{self, GRAIN, part_len};
use crate::simd::{Isa, sum_of_squares};

pub(super) static KERNEL: CpuKernel = CpuKernel {
    name: "grad_norm/parts",
    op: &OP,
    last_slot: NORM,
    accept: |p| {
        p.require_contiguous(&[GRADS])?;
        let lens = p.operands(GRADS).iter().map(|grad| grad.layout.len());
        Ok(Needs::scratch::<f64>(lens.map(|len| len.div_ceil(part_len(len, GRAIN))).sum()))
    },
    run,
};

fn run(isa: Isa, operands: &Operands<'_>) -> Result<()> {
    let sums = operands.scratch::<f64>();
    let elements = operands.flat(GRADS).map(|grad| grad.len()).fold(0, usize::saturating_add);
    let parts = operands
        .flat(GRADS)
        .flat_map(|grad| pieces(0..grad.len(), part_len(grad.len(), GRAIN)).map(move |part| (grad, part)));
    parallel::for_each(elements, parts.zip(&mut *sums), |((grad, part), sum)| {
        let mut grad = Reader::new(isa, grad);
        [*sum] = sum_blocks(part, |cols| sum_of_squares(isa, grad.get(0, cols)));
    });
    operands.slice_mut(NORM)[0] = sums.iter().fold(0.0, |total, sum| total + sum).sqrt() as f32;
    Ok(())
}
