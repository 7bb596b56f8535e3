//! The host side of `fp6_grouped_mma.cu`.

use kernary_core::backend::KernelDef;
use kernary_core::{DType, Grade, Refusal};
use kernary_simt::fp6_gemm::TILE_ROWS;
use kernary_simt::fp6_grouped::{self, Groups};
use kernary_simt::{Arch, Gpu, Launch, Recipe};

use crate::architecture::{AMPERE, HOPPER};
use crate::fp6_gemm::{BlockShape, Teams};

pub(crate) fn kernel(gpu: &Gpu, capability: u32) -> KernelDef {
    fp6_grouped::kernel(gpu, "fp6_grouped_gemm/mma", move |arch, groups| {
        if capability < AMPERE || groups.first.dtype() == DType::F32 {
            return Err(Refusal::new(format!("needs f16 or bf16, and sm_{AMPERE} or later")));
        }
        let recipe = recipe(arch, groups);
        Ok(if capability == HOPPER { recipe } else { recipe.graded(Grade::Portable, None) })
    })
}

/// The blocks were chosen on an H200 with `fp6_grouped_gemm` at `{tokens}x2048x768x128x8` and `{tokens}x768x1024x128x8`.
fn recipe(arch: &Arch, groups: Groups) -> Recipe {
    // Groups differ in size, and each further piece of one decodes its weights again.
    let tokens = (3 * groups.rows).div_ceil(2 * groups.count.max(1)).next_power_of_two().clamp(8, 64);
    let row_tiles = groups.rows.min(groups.count).saturating_mul(groups.first.row_tiles());
    let [warps, tiles, teams, most_residents] = match tokens {
        // With so few tiles, only splitting K gives every multiprocessor enough loads in flight.
        8 if row_tiles < 16 * arch.multiprocessors => [4, 1, 2, 2],
        ..=16 => [4, 1, 1, 4],
        _ => [4, 2, 1, 3],
    };
    let with = |residents| Teams { block: BlockShape { warps, tiles, teams, residents }, tokens };
    let has_stages = |&residents: &usize| with(residents).pipeline(arch, groups.first.tile_bytes()).0 >= 3;
    let residents = (1..=most_residents).rfind(has_stages).unwrap_or(1);
    let (source, shared_bytes) = with(residents).source(arch, "fp6_grouped_mma.cu", groups.first);
    let launch = groups.launch([tokens, warps * tiles * TILE_ROWS], 32 * warps * teams);
    groups.recipe(source, Launch { shared_bytes, ..launch })
}
