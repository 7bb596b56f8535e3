//! The host side of `fp6_gemm_mma.cu`.

use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::OP;
use kernary_core::{Grade, Refusal};
use kernary_simt::fp6_gemm::{Product, SLOTS};
use kernary_simt::{Arch, Gpu, Launch, Params, Recipe, fields};

use super::Teams;
use super::tiling::{Instruction, Tiling};
use crate::architecture::{AMPERE, HOPPER};

pub(super) const NAME: &str = "fp6_gemm/mma";
const FEW_ROWS: usize = 256;

pub(super) fn kernel(gpu: &Gpu, capability: u32) -> KernelDef {
    gpu.kernel(NAME, &OP, SLOTS, move |arch, p| {
        if capability < AMPERE {
            return Err(Refusal::new(format!("needs sm_{AMPERE} or later")));
        }
        let product = super::product(arch, p)?;
        if product.tokens() == 0 || product.channels() == 0 {
            return Ok(Recipe::default());
        }
        let size = product.size();
        Ok(recipe(arch, product, Tiling::best(arch, capability, Instruction::Mma, size))
            .graded(Grade::Portable, None))
    })
}

/// The same on Hopper, for the problems in which it beats `fp6_gemm/wgmma`.
pub(super) fn ahead_of_wgmma(gpu: &Gpu) -> KernelDef {
    gpu.kernel("fp6_gemm/few_rows", &OP, SLOTS, |arch, p| {
        let product = super::product(arch, p)?;
        let size = product.size();
        let is_few = !size.contains(&0) && size[0] <= FEW_ROWS;
        let tiling = is_few.then(|| Tiling::best(arch, HOPPER, Instruction::Mma, size));
        match tiling.filter(|tiling| tiling.beats_wgmma(arch)) {
            Some(tiling) => Ok(recipe(arch, product, tiling)),
            None => Err(Refusal::new("is for sizes at which wgmma is slower")),
        }
    })
}

fn recipe(arch: &Arch, product: Product, tiling: Tiling) -> Recipe {
    let Tiling { block, tokens, split_k, .. } = tiling;
    let (source, shared_bytes) = Teams { block, tokens }.source(arch, "fp6_gemm_mma.cu", product);
    let cluster = if split_k <= arch.cluster_blocks { split_k } else { 1 };
    let left_to_add = if cluster < split_k { product.tokens() * product.channels() } else { 0 };
    let launches = [
        Launch {
            shared_bytes,
            cluster,
            ..Launch::new("fp6_gemm", tiling.schedule().shares(), tiling.threads())
        },
        Launch::new("fp6_add_splits", left_to_add.div_ceil(256), 256),
    ];
    let params = Params::of(move |args| product.params(args)).and(move |args| {
        let sums = if left_to_add > 0 { args.scratch(0) } else { 0 };
        fields! { sums, split_k: split_k as u32 }
    });
    Recipe::default()
        .then(product.define(source), &launches, params)
        .scratch(split_k * left_to_add * size_of::<f32>())
}
