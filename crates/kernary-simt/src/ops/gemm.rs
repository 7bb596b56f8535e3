//! The plain matrix product.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::gemm::{A, ALPHA, B, BETA, C, DEVICE_ALPHA, OP, SCRATCH_LIMIT};

use crate::{Gpu, Launch, Recipe, Source, source_file};

const TILE: usize = 64;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("gemm/tiled", &OP, &[A, B, C, ALPHA, BETA, DEVICE_ALPHA, SCRATCH_LIMIT], |_, p| {
        Ok(choose(p))
    })]
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    /// The address, row stride and column stride of A, of B transposed, and of C.
    matrices: [[u64; 3]; 3],
    device_alpha: u64,
    m: u64,
    n: u64,
    k: u64,
    alpha: f32,
    beta: f32,
}

fn choose(p: &Problem) -> Recipe {
    let (a, c) = (p.layout(A), p.layout(C));
    let (m, n, k) = (c.shape()[0], c.shape()[1], a.shape()[1]);
    let stride = |slot, dim: usize| p.layout(slot).strides()[dim] as u64;
    let matrices =
        [(A, 0), (B, 1), (C, 0)].map(|(slot, dim)| (slot, stride(slot, dim), stride(slot, 1 - dim)));
    let source = Source::new(&[source_file!("gemm.cu")]).dtype("T", a.dtype()).dtype("C_T", c.dtype());
    Recipe::of(source, &[Launch::new("gemm", m.div_ceil(TILE) * n.div_ceil(TILE), 256)], move |args| Params {
        matrices: matrices
            .map(|(slot, row_stride, column_stride)| [args.address(slot), row_stride, column_stride]),
        device_alpha: args.address(DEVICE_ALPHA),
        m: m as u64,
        n: n as u64,
        k: k as u64,
        alpha: args.scalar(ALPHA),
        beta: args.scalar(BETA),
    })
}
