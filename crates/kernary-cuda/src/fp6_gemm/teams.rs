//! The host side of `fp6_teams.h`, which the dense and the grouped product by mma.sync share.

use kernary_simt::fp6_gemm::{Product, TILE_COLUMNS, TILE_ROWS};
use kernary_simt::{Arch, Source};

use super::BlockShape;
use crate::tensor_core::{KERNELS, shared_room};

const MOST_STAGES: usize = 6;

#[derive(Clone, Copy)]
pub(crate) struct Teams {
    pub block: BlockShape,
    /// The rows of `x` in an output tile.
    pub tokens: usize,
}

impl Teams {
    /// The stages that fit, and the size of the kernel's `Shared` with them.
    pub fn pipeline(self, arch: &Arch, tile_bytes: usize) -> (usize, usize) {
        let Self { block: BlockShape { warps, tiles, teams, residents }, tokens } = self;
        let stage = teams * (tokens * TILE_COLUMNS * size_of::<u16>() + warps * tiles * tile_bytes);
        let stages = (shared_room(arch, residents) / stage).min(MOST_STAGES);
        let partial_sums = teams * tokens * (warps * tiles * TILE_ROWS + 4) * size_of::<f32>();
        (stages, (stages * stage).max(partial_sums).next_multiple_of(1024))
    }

    /// `file` with the header's definitions, and the shared memory of its launch.
    pub fn source(self, arch: &Arch, file: &'static str, product: Product) -> (Source, usize) {
        let (stages, shared_bytes) = self.pipeline(arch, product.tile_bytes());
        let source = (KERNELS.source(file))
            .flag("Y_ALIGNED", product.aligned_y_stride().is_some())
            .number("BLOCKS", self.block.residents)
            .number("TEAMS", self.block.teams)
            .number("TEAM_WARPS", self.block.warps)
            .number("TILES", self.block.tiles)
            .number("TOKENS", self.tokens)
            .number("STAGES", stages)
            .number("SHARED_BYTES", shared_bytes);
        (source, shared_bytes)
    }
}
