//! The host side of `fp6_grouped_mma.cu`.

use kernary_core::backend::KernelDef;
use kernary_core::{DType, Grade, Refusal};
use kernary_simt::fp6_gemm::{TILE_COLUMNS, TILE_ROWS};
use kernary_simt::fp6_grouped::{self, Groups};
use kernary_simt::{Arch, Gpu, Launch, Recipe};

use crate::architecture::{AMPERE, HOPPER};
use crate::tensor_core::{KERNELS, shared_room};

pub(crate) fn kernel(gpu: &Gpu, capability: u32) -> KernelDef {
    fp6_grouped::kernel(gpu, "fp6_grouped_gemm/mma", move |arch, groups| {
        if capability < AMPERE || groups.first.dtype() == DType::F32 {
            return Err(Refusal::new(format!("needs f16 or bf16, and sm_{AMPERE} or later")));
        }
        let recipe = Block::of(arch, groups).recipe(arch, groups);
        Ok(if capability == HOPPER { recipe } else { recipe.graded(Grade::Portable, None) })
    })
}

/// The shape of a block of `fp6_teams.h`.
#[derive(Clone, Copy)]
struct Block {
    tokens: usize,
    warps: usize,
    tiles: usize,
    teams: usize,
    /// The most that a multiprocessor is to hold.
    residents: usize,
}

impl Block {
    /// Chosen on an H200 with `fp6_grouped_gemm` at `{tokens}x2048x768x128x8` and `{tokens}x768x1024x128x8`.
    fn of(arch: &Arch, groups: Groups) -> Self {
        // Groups differ in size, and each further piece of one decodes its weights again.
        let tokens = (3 * groups.rows).div_ceil(2 * groups.count.max(1)).next_power_of_two().clamp(8, 64);
        let row_tiles = groups.rows.min(groups.count).saturating_mul(groups.first.row_tiles());
        let [warps, tiles, teams, residents] = match tokens {
            // With so few tiles, only splitting K gives every multiprocessor enough loads in flight.
            8 if row_tiles < 16 * arch.multiprocessors => [4, 1, 2, 2],
            ..=16 => [4, 1, 1, 4],
            _ => [4, 2, 1, 3],
        };
        Self { tokens, warps, tiles, teams, residents }
    }

    fn recipe(self, arch: &Arch, groups: Groups) -> Recipe {
        let Self { tokens, warps, tiles, teams, residents } = self;
        let (product, rows) = (groups.first, warps * tiles * TILE_ROWS);
        let stage = teams * (tokens * TILE_COLUMNS * size_of::<u16>() + warps * tiles * product.tile_bytes());
        let stages_of = |residents| (shared_room(arch, residents) / stage).min(6);
        let residents = (1..=residents).rfind(|&residents| stages_of(residents) >= 3).unwrap_or(1);
        let (stages, partial_sums) = (stages_of(residents), teams * tokens * (rows + 4) * size_of::<f32>());
        let shared_bytes = (stages * stage).max(partial_sums).next_multiple_of(1024);
        let numbers = [
            ("BLOCKS", residents),
            ("TEAMS", teams),
            ("TEAM_WARPS", warps),
            ("TILES", tiles),
            ("TOKENS", tokens),
            ("STAGES", stages),
            ("SHARED_BYTES", shared_bytes),
        ];
        let source =
            KERNELS.source("fp6_grouped_mma.cu").flag("Y_ALIGNED", product.aligned_y_stride().is_some());
        let source = numbers.into_iter().fold(source, |source, (name, value)| source.number(name, value));
        groups.recipe(source, Launch { shared_bytes, ..groups.launch([tokens, rows], 32 * warps * teams) })
    }
}
