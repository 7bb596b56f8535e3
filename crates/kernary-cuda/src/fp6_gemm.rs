//! The FP6 product on tensor cores.

use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::OP;
use kernary_core::{DType, Refusal};
use kernary_simt::fp6_gemm::{Product, SLOTS};
use kernary_simt::{Arch, Gpu, Launch, Recipe, source_file};

use crate::architecture::AMPERE;

/// Columns are 32-bit numbers in the kernel, with room to step past the end.
const MAX_K: usize = 1 << 30;

pub(crate) fn kernel(gpu: &Gpu, capability: u32) -> KernelDef {
    gpu.kernel("fp6_gemm/mma", &OP, SLOTS, move |arch, p| {
        let product = Product::of(p)?;
        if capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later")));
        }
        if product.dtype() == DType::F32 {
            return Err(Refusal::new("needs f16 or bf16 activations"));
        }
        if product.k() > MAX_K {
            return Err(Refusal::new(format!("takes K up to {MAX_K}, got {}", product.k())));
        }
        Ok(recipe(arch, product))
    })
}

fn recipe(arch: &Arch, product: Product) -> Recipe {
    let octets = product.tokens().div_ceil(8).next_power_of_two().min(4);
    let batches = product.tokens().div_ceil(8 * octets);
    // More tiles a block read x less often, but every multiprocessor needs a block.
    let fills_the_chip =
        |tiles: &usize| product.row_tiles().div_ceil(*tiles) * batches * 10 >= arch.multiprocessors * 9;
    let tiles = [4, 2].into_iter().find(fills_the_chip).unwrap_or(1).min(4);
    let warps = 8;
    let source = (product.source(source_file!("fp6_gemm_mma.cu")))
        .number("THREADS", 32 * warps)
        .number("BLOCKS", 1)
        .number("TILES", tiles)
        .number("OCTETS", octets)
        .number("DEPTH", if octets == 4 { 1 } else { 2 })
        .number("PREFETCH", 2);
    let launch = Launch::new("fp6_gemm", product.row_tiles().div_ceil(tiles) * batches, 32 * warps);
    let shared_bytes = warps * 8 * octets * (16 * tiles + 4) * size_of::<f32>();
    product.recipe(source, Launch { shared_bytes, ..launch })
}
