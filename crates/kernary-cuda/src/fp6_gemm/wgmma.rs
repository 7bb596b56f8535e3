//! The host side of `fp6_gemm_wgmma.cu`.

use std::sync::Arc;

use kernary_core::Refusal;
use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::{OP, WEIGHT, X};
use kernary_simt::fp6_gemm::{Product, SLOTS, TILE_COLUMNS};
use kernary_simt::{Aligned, Arch, Gpu, Launch, Params, Recipe, fields};

use super::MAX_LEN;
use super::tiling::Tiling;
use crate::architecture::HOPPER;
use crate::runtime::Context;
use crate::tensor_map::{Boxes, Form, STRIDE_LIMIT};

pub(super) fn kernel(gpu: &Gpu, capability: u32, context: Option<Arc<Context>>) -> KernelDef {
    gpu.kernel("fp6_gemm/wgmma", &OP, SLOTS, move |arch, p| {
        if capability != HOPPER {
            return Err(Refusal::new(format!("needs sm_{HOPPER}")));
        }
        let product = super::product(arch, p)?;
        let sizes = [product.tokens(), product.channels(), product.k()];
        if !sizes.iter().all(|len| (1..=MAX_LEN).contains(len)) {
            return Err(Refusal::new(format!("takes M, N and K from 1 to {MAX_LEN}, got {sizes:?}")));
        }
        let is_mappable = |&stride: &usize| stride >= product.k() && (stride as u64) < STRIDE_LIMIT / 2;
        let stride = (product.aligned_x_stride().filter(is_mappable)).ok_or_else(|| {
            Refusal::new("needs rows of `x` that are aligned to 16 bytes and do not overlap")
        })?;
        let tiling = Tiling::best(arch, sizes);
        if tiling.patches() > MAX_LEN {
            return Err(Refusal::new(format!(
                "takes up to {MAX_LEN} patches of `y`, got {}",
                tiling.patches()
            )));
        }
        Ok(recipe(arch, product, tiling, stride, context.clone()))
    })
}

fn recipe(
    arch: &Arch,
    product: Product,
    tiling: Tiling,
    x_stride: usize,
    context: Option<Arc<Context>>,
) -> Recipe {
    let (stages, shared_bytes) = tiling.ring(arch, product.tile_bytes());
    let source = (product.define(super::KERNELS.source("fp6_gemm_wgmma.cu")))
        .flag("Y_ALIGNED", product.is_y_aligned())
        .number("THREADS", tiling.threads())
        .number("BLOCKS", tiling.crew.residents)
        .flag("SHIFTS_REGISTERS", tiling.shifts_registers())
        .number("WORKERS", tiling.crew.workers)
        .number("TILES", tiling.crew.tiles)
        .number("TOKENS", tiling.tokens)
        .number("SPLIT", tiling.split)
        .number("STAGES", stages)
        .number("SHARED_BYTES", shared_bytes);
    let launch = Launch::new("fp6_gemm", tiling.blocks(arch), tiling.threads());

    let row_bytes = product.k().div_ceil(TILE_COLUMNS) * product.tile_bytes();
    let x = Boxes {
        form: Form::Operand,
        size: [product.k(), product.tokens()],
        box_size: [64, tiling.tokens],
        stride_bytes: x_stride * product.dtype().size(),
    };
    let weight = Boxes {
        form: Form::Words,
        size: [row_bytes / size_of::<u64>(), product.row_tiles()],
        box_size: [product.tile_bytes() / size_of::<u64>(), tiling.block_tiles()],
        stride_bytes: row_bytes,
    };
    let params = Params::of(move |args| product.params(args)).try_and(move |args| {
        let _entered = context.as_ref().map(|context| context.enter()).transpose()?;
        let maps = [x.at(args.address(X))?, weight.at(args.address(WEIGHT))?];
        let [x_map, weight_map] = maps.map(|opaque| Aligned::<64, _>(fields! { opaque }));
        Ok(fields! { x_map, weight_map })
    });
    Recipe::default().then(source, &[Launch { shared_bytes, cluster: tiling.split, ..launch }], params)
}
