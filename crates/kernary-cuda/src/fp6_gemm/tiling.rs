//! How `fp6_gemm/wgmma` divides a product. The constants are fitted to timings on an H200.

use kernary_simt::Arch;
use kernary_simt::fp6_gemm::{TILE_COLUMNS, TILE_ROWS};

use crate::tensor_core::{Schedule, fit_pipeline};

/// A block's consumer warps, and how much of the weight they take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct BlockShape {
    pub consumers: usize,
    /// Of rows, for each consumer.
    pub tiles: usize,
    /// The blocks that fit a multiprocessor.
    pub residents: usize,
    most_tokens: usize,
    /// The time for a row, in percent of the largest block's. A smaller one reads `x` more often.
    slowness: usize,
}

const BLOCK_SHAPES: [BlockShape; 3] = [
    BlockShape { consumers: 8, tiles: 2, residents: 1, most_tokens: 128, slowness: 100 },
    BlockShape { consumers: 8, tiles: 1, residents: 1, most_tokens: 128, slowness: 104 },
    BlockShape { consumers: 4, tiles: 1, residents: 2, most_tokens: 64, slowness: 125 },
];

/// A product's `[M, N, K]` and one way to divide it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    size: [usize; 3],
    pub block: BlockShape,
    /// The rows of `x` in an output tile.
    pub tokens: usize,
    /// The blocks that share an output tile's K.
    pub split_k: usize,
}

impl Tiling {
    /// The fastest for sizes that are not 0.
    pub fn best(arch: &Arch, size: [usize; 3]) -> Self {
        let each = [16, 32, 64, 128].into_iter().flat_map(|tokens| {
            BLOCK_SHAPES
                .into_iter()
                .flat_map(move |block| [1, 2, 4, 8].map(|split_k| Self { size, block, tokens, split_k }))
        });
        let sound = each.filter(|tiling| tiling.is_sound(arch));
        sound.min_by_key(|tiling| tiling.cost(arch)).expect("an undivided K is always sound")
    }

    fn is_sound(&self, arch: &Arch) -> bool {
        let shares = self.schedule().shares();
        // A cluster must lie within one group of multiprocessors, so those of more than two cannot fill the chip.
        let has_room = self.block.residents > 1 && shares <= arch.multiprocessors;
        let fits_a_grid = self.split_k == 1 || shares <= i32::MAX as usize;
        self.tokens <= self.block.most_tokens
            && self.split_k <= self.steps().min(arch.cluster_blocks)
            && fits_a_grid
            && (self.split_k <= 2 || has_room)
    }

    /// In proportion to the time that the busiest multiprocessor takes.
    fn cost(&self, arch: &Arch) -> u128 {
        // Starting and storing take about a step, and adding up across a cluster two more.
        let steps = self.steps().div_ceil(self.split_k) + if self.split_k > 1 { 3 } else { 1 };
        // With few tokens, a step takes as long as its weights take to arrive.
        let step = self.block_tiles() * (self.tokens.max(32) + 16) * self.block.slowness;
        self.schedule().waves(arch) as u128 * steps as u128 * step as u128
    }

    fn steps(&self) -> usize {
        self.size[2].div_ceil(TILE_COLUMNS)
    }

    /// The tiles of rows in an output tile.
    pub fn block_tiles(&self) -> usize {
        self.block.consumers * self.block.tiles
    }

    pub fn schedule(&self) -> Schedule {
        let tiles =
            self.size[0].div_ceil(self.tokens) * self.size[1].div_ceil(self.block_tiles() * TILE_ROWS);
        Schedule { tiles, split_k: self.split_k, residents: self.block.residents }
    }

    /// Whether the consumers need more registers than an even share, so that the producer must give up its own.
    pub fn shifts_registers(&self) -> bool {
        self.tokens * self.block.tiles > 128
    }

    pub fn threads(&self) -> usize {
        32 * (self.block.consumers + if self.shifts_registers() { 4 } else { 1 })
    }

    /// The stages that fit, and the size of the kernel's `Shared` with them.
    pub fn pipeline(&self, arch: &Arch, tile_bytes: usize) -> (usize, usize) {
        let stage_bytes = self.tokens * TILE_COLUMNS * size_of::<u16>() + self.block_tiles() * tile_bytes;
        // Each warp's epilogue transposes 512 bytes at a time.
        fit_pipeline(arch, self.block.residents, stage_bytes, self.block.consumers * 512)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::architecture::Architecture;

    #[test]
    fn layers_of_every_size_keep_most_of_the_chip_busy() {
        let arch = Architecture::named("sm_90").unwrap().limits;
        for m in [1, 16, 17, 100, 128, 129, 512, 4096] {
            for n in [2048, 4096, 5120, 11008, 14336, 28672, 128_256] {
                let tiling = Tiling::best(&arch, [m, n, 4096]);
                let slots = tiling.schedule().waves(&arch) * arch.multiprocessors;
                assert!(tiling.schedule().shares() * 10 >= slots * 6, "{tiling:?}");
                assert!(tiling.pipeline(&arch, 1600).0 >= 3, "{tiling:?}");
            }
        }
    }

    #[test]
    fn no_block_is_left_without_a_step() {
        let arch = Architecture::named("sm_90").unwrap().limits;
        for k in [1, 128, 129, 900, 1 << 30] {
            assert!(Tiling::best(&arch, [1, 1, k]).split_k <= k.div_ceil(TILE_COLUMNS));
        }
    }
}
