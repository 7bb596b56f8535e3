//! The host side of `fp6_gemm_wgmma.cu`.

use std::sync::Arc;

use kernary_core::Refusal;
use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::{OP, WEIGHT, X};
use kernary_simt::fp6_gemm::{Product, SLOTS, TILE_COLUMNS};
use kernary_simt::{Arch, Gpu, Launch, Params, Recipe, fields};

use super::MAX_LEN;
use super::tiling::{Instruction, Tiling};
use crate::architecture::HOPPER;
use crate::runtime::Context;
use crate::tensor_core::{KERNELS, Strided, TensorMap};

pub(super) fn kernel(gpu: &Gpu, capability: u32, context: Option<Arc<Context>>) -> KernelDef {
    gpu.kernel("fp6_gemm/wgmma", &OP, SLOTS, move |arch, p| {
        if capability != HOPPER {
            return Err(Refusal::new(format!("needs sm_{HOPPER}")));
        }
        let product = super::product(arch, p)?;
        let sizes = product.size();
        if !sizes.iter().all(|len| (1..=MAX_LEN).contains(len)) {
            return Err(Refusal::new(format!("takes M, N and K from 1 to {MAX_LEN}, got {sizes:?}")));
        }
        recipe(arch, product, Tiling::best(arch, capability, Instruction::Wgmma, sizes), context.clone())
    })
}

fn recipe(
    arch: &Arch,
    product: Product,
    tiling: Tiling,
    context: Option<Arc<Context>>,
) -> Result<Recipe, Refusal> {
    let [x, weight] = tensor_maps(product, tiling)?;
    let (stages, shared_bytes) = tiling.pipeline(arch, product.tile_bytes());
    let launch = Launch { shared_bytes, ..tiling.schedule().launch(arch, "fp6_gemm", tiling.threads())? };
    let source = (product.define(KERNELS.source("fp6_gemm_wgmma.cu")))
        .flag("Y_ALIGNED", product.aligned_y_stride().is_some())
        .number("THREADS", tiling.threads())
        .number("BLOCKS", tiling.block.residents)
        .flag("SHIFTS_REGISTERS", tiling.shifts_registers())
        .number("CONSUMERS", tiling.block.warps)
        .number("TILES", tiling.block.tiles)
        .number("TOKENS", tiling.tokens)
        .number("SPLIT", tiling.split_k)
        .number("STAGES", stages)
        .number("SHARED_BYTES", shared_bytes);
    let params = Params::of(move |args| product.params(args)).try_and(move |args| {
        let _entered = context.as_ref().map(|context| context.enter()).transpose()?;
        Ok(fields! { x_map: x.encode(args)?, weight_map: weight.encode(args)? })
    });
    Ok(Recipe::default().then(source, &[launch], params))
}

/// Those of `x` and of the weight.
fn tensor_maps(product: Product, tiling: Tiling) -> Result<[TensorMap<2>; 2], Refusal> {
    let stride = (product.aligned_x_stride().filter(|&stride| stride >= product.k()))
        .ok_or_else(|| Refusal::new("needs rows of `x` that are aligned to 16 bytes and do not overlap"))?;
    let (element_bytes, shape) = (product.dtype().size(), [product.tokens(), product.k()]);
    let x = Strided { slot: X, element_bytes, shape, strides: [stride, 1] };

    // Only in the widest elements does a tile fit a box's row.
    let element_bytes = size_of::<u64>();
    let tile = product.tile_bytes() / element_bytes;
    let row = product.k().div_ceil(TILE_COLUMNS) * tile;
    let weight =
        Strided { slot: WEIGHT, element_bytes, shape: [product.row_tiles(), row], strides: [row, 1] };
    Ok([TensorMap::of_tiles(x, tiling.tokens)?, TensorMap::of_boxes(weight, [tiling.block_tiles(), tile])?])
}
