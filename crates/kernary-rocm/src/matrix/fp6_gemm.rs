//! The FP6 products.

use kernary_core::Refusal;
use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::OP;
use kernary_simt::fp6_gemm::{Product, SLOTS};
use kernary_simt::{Arch, Gpu, Launch, Recipe, fp6_scaled};

use super::{KERNELS, MatrixCores, Tiles, for_cores, require_16_bits};

/// The rows of one operand of a matrix instruction.
const BATCH_TOKENS: usize = 16;
const MOST_BATCHES: usize = 2;

/// For CDNA 4.
pub(super) fn scaled(gpu: &Gpu) -> KernelDef {
    gpu.kernel("fp6_gemm/scaled_mfma", &OP, SLOTS, |arch, p| {
        fp6_scaled::recipe(arch, p, KERNELS.source("fp6_gemm_scaled.cu"), BATCH_TOKENS)
    })
}

pub(super) fn narrow(gpu: &Gpu, cores: MatrixCores) -> KernelDef {
    gpu.kernel("fp6_gemm/matrix_narrow", &OP, SLOTS, move |arch, p| {
        let product = Product::of(arch, p)?;
        require_16_bits(product.dtype())?;
        // Beyond that it reads the weight again, which is worth it only to keep the chip busy.
        let (tokens, most) = (product.tokens(), MOST_BATCHES * BATCH_TOKENS);
        if tokens > most && Tiles::over(arch, tokens, product.channels()).count >= arch.multiprocessors {
            return Err(Refusal::new(format!("takes up to {most} rows of `x` at this size, got {tokens}")));
        }
        Ok(narrow_recipe(arch, cores, product))
    })
}

fn narrow_recipe(arch: &Arch, cores: MatrixCores, product: Product) -> Recipe {
    // In a wave of 32, block scales take the registers of the second batch.
    let most_batches = if product.has_block_scales() && arch.wave == 32 { 1 } else { MOST_BATCHES };
    let batches = product.tokens().div_ceil(BATCH_TOKENS).clamp(1, most_batches);
    let blocks_of = |pairs: usize| {
        product.row_tiles().div_ceil(2 * pairs) * product.tokens().div_ceil(batches * BATCH_TOKENS)
    };
    let is_crowded = |pairs| blocks_of(pairs) >= 2 * arch.multiprocessors;
    // A second pair halves the reads of x. In a wave of 32 each lane holds twice as much, and has no room for it;
    // nor is there any beside block scales and a second batch.
    let has_room = arch.wave == 64 && !(product.has_block_scales() && batches > 1);
    let pairs = if has_room && is_crowded(2) { 2 } else { 1 };
    // With few blocks it takes more waves in each to keep enough loads in flight.
    let threads = arch.wave * if is_crowded(pairs) { 4 } else { 8 };
    let source = product
        .define(for_cores("fp6_gemm_narrow.cu", cores))
        .number("THREADS", threads)
        .number("PAIRS", pairs)
        .number("BATCHES", batches);
    product.recipe(source, Launch::new("fp6_gemm", blocks_of(pairs), threads))
}

pub(super) fn tiled(gpu: &Gpu, cores: MatrixCores) -> KernelDef {
    gpu.kernel("fp6_gemm/matrix", &OP, SLOTS, move |arch, p| {
        let product = Product::of(arch, p)?;
        require_16_bits(product.dtype())?;
        let tiles = match product.has_block_scales() {
            // Beside a large tile's sums, the scales would spill.
            true => Tiles::small(product.tokens(), product.channels()),
            false => Tiles::over(arch, product.tokens(), product.channels()),
        };
        let source = tiles.define(product.define(for_cores("fp6_gemm_matrix.cu", cores)));
        Ok(product.recipe(source, tiles.launch("fp6_gemm", 1)))
    })
}
