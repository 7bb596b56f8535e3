//! The host side of `fp6_gemm_many_rows.cu`.

use std::sync::Arc;

use kernary_core::Refusal;
use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::{OP, X, Y};
use kernary_simt::fp6_gemm::{Product, SLOTS, TILE_ROWS};
use kernary_simt::fp6_round_rows::{Order, round_rows_alone};
use kernary_simt::{Arch, Gpu, Launch, Params, Recipe, fields};

use super::cost::cycles_divided;
use super::ways::Way;
use super::wgmma::{map_of_weight, rows_of_x, sizes_for_tma};
use crate::runtime::Context;
use crate::tensor_core::{KERNELS, PANEL_BYTES, Schedule, Strided, TensorMap, shared_room};

/// Up to here `fp6_gemm/wgmma` is always faster.
const TOO_FEW_ROWS: usize = 64;
/// The warps that multiply, and the most tokens that their registers then hold.
const BLOCKS: [[usize; 2]; 2] = [[8, 256], [12, 192]];
const TOKENS: [usize; 11] = [64, 80, 96, 112, 128, 144, 160, 176, 192, 224, 256];

/// A product's `[M, N, K]` and one way to divide it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Division {
    pub size: [usize; 3],
    pub in_fp8: bool,
    /// Those that multiply, each with a tile of rows.
    pub warps: usize,
    pub tokens: usize,
    /// The blocks of a cluster, which share their tokens.
    pub multicast: usize,
}

impl Division {
    pub fn best(arch: &Arch, size: [usize; 3], in_fp8: bool) -> Self {
        let most_blocks = arch.cluster_blocks.min(arch.multiprocessors);
        let fitting = Self::all(size, in_fp8).filter(|division| division.multicast <= most_blocks.max(1));
        let costs = fitting.map(|division| (cycles_divided(&division, arch), division));
        costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("blocks on their own always fit").1
    }

    pub fn all(size: [usize; 3], in_fp8: bool) -> impl Iterator<Item = Self> {
        BLOCKS.into_iter().flat_map(move |[warps, most]| {
            TOKENS.into_iter().filter(move |&tokens| tokens <= most).flat_map(move |tokens| {
                [1, 2].map(|multicast| Self { size, in_fp8, warps, tokens, multicast })
            })
        })
    }

    pub fn schedule(&self) -> Schedule {
        let across = self.size[1].div_ceil(self.warps * TILE_ROWS).next_multiple_of(self.multicast);
        Schedule { tiles: self.size[0].div_ceil(self.tokens) * across, split_k: 1, residents: 1 }
    }

    /// The stages of panels and of weights, and the size of the kernel's `Shared` with them.
    fn pipelines(&self, arch: &Arch, tile_bytes: usize) -> ([usize; 2], usize) {
        let (panel, weights) = (self.tokens * PANEL_BYTES, self.warps * tile_bytes);
        let results = self.tokens * self.warps * TILE_ROWS * size_of::<u16>();
        let token_scales = self.warps / 4 * if self.in_fp8 { 1024 } else { 8 };
        // Each pipeline's barriers take one more of its alignment.
        let bytes = |[panels, steps]: [usize; 2]| {
            (results + panels * panel + 1024 + steps * weights + 128 + token_scales).next_multiple_of(1024)
        };
        let in_a_step = if self.in_fp8 { 1 } else { 2 };
        // Weights are released as a step starts, and a panel only after its products.
        let depths = (3..=12).map(|panels: usize| [panels, (panels / in_a_step).clamp(3, 7) - 1]);
        let stages = depths.take_while(|&stages| bytes(stages) <= shared_room(arch, 1)).last();
        let stages = stages.expect("every block leaves room for three panels");
        (stages, bytes(stages))
    }
}

pub(super) fn kernel(gpu: &Gpu, in_fp8: bool, context: Option<Arc<Context>>) -> KernelDef {
    let (name, way) = match in_fp8 {
        true => ("fp6_gemm/wgmma_fp8", Way::ManyRowsFp8),
        false => ("fp6_gemm/wgmma_many_rows", Way::ManyRows),
    };
    gpu.kernel(name, &OP, SLOTS, move |arch, p| {
        let product = if in_fp8 { super::rounded_product(arch, p) } else { super::product(arch, p) }?;
        let size @ [m, _, k] = sizes_for_tma(product)?;
        if m <= TOO_FEW_ROWS {
            return Err(Refusal::no_gain(format!("is for more than {TOO_FEW_ROWS} rows")));
        }
        if in_fp8 && !k.is_multiple_of(16) {
            return Err(Refusal::new(format!("needs K to be a multiple of 16, got {k}")));
        }
        let division = Division::best(arch, size, in_fp8);
        Ok(recipe(arch, product, division, context.clone())?.behind(way.behind(arch, size)))
    })
}

pub(super) fn recipe(
    arch: &Arch,
    product: Product,
    division: Division,
    context: Option<Arc<Context>>,
) -> Result<Recipe, Refusal> {
    let Division { size: [m, n, k], in_fp8, warps, tokens, multicast } = division;
    let y_stride = (product.aligned_y_stride())
        .ok_or_else(|| Refusal::new("needs rows of `y` that are whole, aligned runs of 16 bytes"))?;
    let y = Strided { slot: Y, element_bytes: size_of::<u16>(), shape: [m, n], strides: [y_stride, 1] };
    let x = rows_of_x(product)?;
    let (x, (rounding, scales)) = match in_fp8 {
        true => (
            Strided { slot: X, element_bytes: 1, shape: [m, k], strides: [k, 1] },
            round_rows_alone(arch, product, x.strides[0], Order::OfQuads),
        ),
        false => (x, Default::default()),
    };
    let (x, y) = (TensorMap::of_tiles(x, tokens / multicast)?, TensorMap::of_tiles(y, tokens)?);
    let weight = map_of_weight(product, warps)?;

    let ([panel_stages, weight_stages], shared_bytes) = division.pipelines(arch, product.tile_bytes());
    let launch = division.schedule().launch(arch, "fp6_gemm", 32 * warps + 128)?;
    let launch =
        Launch { shared_bytes, cluster: multicast, blocks: launch.blocks / multicast * multicast, ..launch };
    let source = (product.define(KERNELS.source("fp6_gemm_many_rows.cu")))
        .flag("IN_FP8", in_fp8)
        .number("CONSUMERS", warps)
        .number("TOKENS", tokens)
        .number("MULTICAST", multicast)
        .number("PANEL_STAGES", panel_stages)
        .number("WEIGHT_STAGES", weight_stages)
        .number("SHARED_BYTES", shared_bytes);
    let params = Params::of(move |args| product.params(args)).try_and(move |args| {
        let _entered = context.as_ref().map(|context| context.enter()).transpose()?;
        let [rows, token_scales] =
            if in_fp8 { [args.scratch(0), args.scratch(scales)] } else { [args.address(X), 0] };
        let x_map = x.encode_at(rows)?;
        Ok(fields! { x_map, weight_map: weight.encode(args)?, y_map: y.encode(args)?, token_scales })
    });
    Ok(rounding.then(source, &[launch], params))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::architecture::Architecture;

    #[test]
    fn large_products_multicast_unless_clusters_are_ruled_out() {
        let arch = Architecture::named("sm_90").unwrap().limits;
        let multicast = |arch| Division::best(arch, [4096, 8192, 4096], false).multicast;
        let without = Arch { cluster_blocks: 1, ..arch.clone() };
        assert_eq!([multicast(&arch), multicast(&without)], [2, 1]);
    }
}
