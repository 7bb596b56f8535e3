//! The host side of `fp6_gemm_mma.cu`.

use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::OP;
use kernary_core::{Grade, Refusal};
use kernary_simt::fp6_gemm::{Product, SLOTS};
use kernary_simt::{Arch, Gpu, Launch, Recipe};

use crate::architecture::AMPERE;
use crate::tensor_core::KERNELS;

const WARPS: usize = 8;
const MOST_TOKENS: usize = 32;

pub(super) fn kernel(gpu: &Gpu, capability: u32) -> KernelDef {
    gpu.kernel("fp6_gemm/mma", &OP, SLOTS, move |arch, p| {
        if capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later")));
        }
        Ok(recipe(arch, super::product(arch, p)?))
    })
}

fn recipe(arch: &Arch, product: Product) -> Recipe {
    let tokens = product.tokens().clamp(8, MOST_TOKENS).next_power_of_two();
    let batches = product.tokens().div_ceil(tokens);
    // More tiles a block read x less often, but every multiprocessor needs a block.
    let fills_the_chip =
        |tiles: &usize| product.row_tiles().div_ceil(*tiles) * batches * 10 >= arch.multiprocessors * 9;
    let tiles = [4, 2].into_iter().find(fills_the_chip).unwrap_or(1);

    let blocks = product.row_tiles().div_ceil(tiles) * batches;
    // With more blocks than multiprocessors, two shallow blocks on each beat one deep one. On an H200, m16n28672k8192
    // takes 50 µs against 58; m16n8192k28672, which has 128 blocks, 54 against 47.
    let is_crowded = blocks > arch.multiprocessors && tokens < MOST_TOKENS;
    let source = (product.define(KERNELS.source("fp6_gemm_mma.cu")))
        .number("THREADS", 32 * WARPS)
        .number("BLOCKS", if is_crowded { 2 } else { 1 })
        .number("TILES", tiles)
        .number("TOKENS", tokens)
        .number("DEPTH", if tokens == MOST_TOKENS || is_crowded { 1 } else { 2 })
        // Steps of weights fetched into L2 first: m1n8192k8192 takes 14.7 µs with 2, 15.1 with 0 and 15.9 with 4.
        .number("PREFETCH", 2);
    let launch = Launch::new("fp6_gemm", blocks, 32 * WARPS);
    let shared_bytes = WARPS * tokens * (16 * tiles + 4) * size_of::<f32>();
    let recipe = product.recipe(source, Launch { shared_bytes, ..launch });
    match batches {
        0 | 1 => recipe.graded(Grade::Portable, None),
        _ => recipe.graded(
            Grade::LastResort,
            Some("is made for up to 32 rows; with more, a 16-bit `gemm` is faster"),
        ),
    }
}
