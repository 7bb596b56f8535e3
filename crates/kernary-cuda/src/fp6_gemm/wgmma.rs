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

pub(super) const NAME: &str = "fp6_gemm/wgmma";

pub(super) fn kernel(gpu: &Gpu, capability: u32, context: Option<Arc<Context>>) -> KernelDef {
    gpu.kernel(NAME, &OP, SLOTS, move |arch, p| {
        if capability != HOPPER {
            return Err(Refusal::new(format!("needs sm_{HOPPER}")));
        }
        let product = super::product(arch, p)?;
        let sizes = sizes_for_tma(product)?;
        recipe(arch, product, Tiling::best(arch, capability, Instruction::Wgmma, sizes), context.clone())
    })
}

fn recipe(
    arch: &Arch,
    product: Product,
    tiling: Tiling,
    context: Option<Arc<Context>>,
) -> Result<Recipe, Refusal> {
    let x = TensorMap::of_tiles(rows_of_x(product)?, tiling.tokens)?;
    let weight = map_of_weight(product, tiling.block_tiles())?;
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

pub(super) fn sizes_for_tma(product: Product) -> Result<[usize; 3], Refusal> {
    let sizes = product.size();
    match sizes.iter().all(|len| (1..=MAX_LEN).contains(len)) {
        true => Ok(sizes),
        false => Err(Refusal::new(format!("takes M, N and K from 1 to {MAX_LEN}, got {sizes:?}"))),
    }
}

pub(super) fn rows_of_x(product: Product) -> Result<Strided<2>, Refusal> {
    let stride = (product.aligned_x_stride().filter(|&stride| stride >= product.k()))
        .ok_or_else(|| Refusal::new("needs rows of `x` that are aligned to 16 bytes and do not overlap"))?;
    let (element_bytes, shape) = (product.dtype().size(), [product.tokens(), product.k()]);
    Ok(Strided { slot: X, element_bytes, shape, strides: [stride, 1] })
}

/// Its boxes are one step along K of so many tiles of rows.
pub(super) fn map_of_weight(product: Product, tiles: usize) -> Result<TensorMap<2>, Refusal> {
    // Only in the widest elements does a tile fit a box's row.
    let element_bytes = size_of::<u64>();
    let tile = product.tile_bytes() / element_bytes;
    let row = product.k().div_ceil(TILE_COLUMNS) * tile;
    let weight =
        Strided { slot: WEIGHT, element_bytes, shape: [product.row_tiles(), row], strides: [row, 1] };
    TensorMap::of_boxes(weight, [tiles, tile])
}
