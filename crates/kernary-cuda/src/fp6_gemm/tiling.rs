//! How `fp6_gemm/wgmma` divides a product. The constants are fitted to timings on an H200.

use kernary_simt::Arch;
use kernary_simt::fp6_gemm::{TILE_COLUMNS, TILE_ROWS};

const KIB: usize = 1024;
const MOST_STAGES: usize = 8;

/// A block's warps, and how much of the weight they take.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Crew {
    pub workers: usize,
    /// Of rows, for each worker.
    pub tiles: usize,
    /// The blocks that fit a multiprocessor.
    pub residents: usize,
    most_tokens: usize,
    /// The time for a row, in percent of the largest crew's. A smaller one reads `x` more often.
    slowness: usize,
}

const CREWS: [Crew; 3] = [
    Crew { workers: 8, tiles: 2, residents: 1, most_tokens: 128, slowness: 100 },
    Crew { workers: 8, tiles: 1, residents: 1, most_tokens: 128, slowness: 104 },
    Crew { workers: 4, tiles: 1, residents: 2, most_tokens: 64, slowness: 125 },
];

/// A product's `[M, N, K]` and one way to divide it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    size: [usize; 3],
    pub crew: Crew,
    /// The rows of `x` in a patch.
    pub tokens: usize,
    /// The blocks that share a patch's K.
    pub split: usize,
}

impl Tiling {
    /// The fastest for sizes that are not 0.
    pub fn best(arch: &Arch, size: [usize; 3]) -> Self {
        let each = [16, 32, 64, 128].into_iter().flat_map(|tokens| {
            CREWS
                .into_iter()
                .flat_map(move |crew| [1, 2, 4, 8].map(|split| Self { size, crew, tokens, split }))
        });
        let sound = each.filter(|tiling| tiling.is_sound(arch));
        sound.min_by_key(|tiling| tiling.cost(arch)).expect("an undivided K is always sound")
    }

    fn is_sound(&self, arch: &Arch) -> bool {
        // A cluster must lie within one group of multiprocessors, so those of more than two cannot fill the chip.
        let has_room = self.crew.residents > 1 && self.shares() <= arch.multiprocessors;
        let fits_a_grid = self.split == 1 || self.shares() <= i32::MAX as usize;
        self.tokens <= self.crew.most_tokens
            && self.split <= self.steps().min(arch.cluster_blocks)
            && fits_a_grid
            && (self.split <= 2 || has_room)
    }

    /// In proportion to the time that the busiest multiprocessor takes.
    fn cost(&self, arch: &Arch) -> u128 {
        // Starting and storing take about a step, and adding up across a cluster two more.
        let steps = self.steps().div_ceil(self.split) + if self.split > 1 { 3 } else { 1 };
        // With few tokens, a step takes as long as its weights take to arrive.
        let step = self.block_tiles() * (self.tokens.max(32) + 16) * self.crew.slowness;
        self.shares().div_ceil(arch.multiprocessors) as u128 * steps as u128 * step as u128
    }

    fn steps(&self) -> usize {
        self.size[2].div_ceil(TILE_COLUMNS)
    }

    /// The tiles of rows in a patch.
    pub fn block_tiles(&self) -> usize {
        self.crew.workers * self.crew.tiles
    }

    pub fn patches(&self) -> usize {
        self.size[0].div_ceil(self.tokens) * self.size[1].div_ceil(self.block_tiles() * TILE_ROWS)
    }

    fn shares(&self) -> usize {
        self.patches() * self.split
    }

    pub fn blocks(&self, arch: &Arch) -> usize {
        if self.split > 1 {
            self.shares()
        } else {
            self.patches().min(arch.multiprocessors * self.crew.residents)
        }
    }

    /// Whether the workers need more registers than an even share, so that the feeder must give up its own.
    pub fn shifts_registers(&self) -> bool {
        self.tokens * self.crew.tiles > 128
    }

    pub fn threads(&self) -> usize {
        32 * (self.crew.workers + if self.shifts_registers() { 4 } else { 1 })
    }

    /// The stages that fit, and the size of the kernel's `Shared` with them.
    pub fn ring(&self, arch: &Arch, tile_bytes: usize) -> (usize, usize) {
        let x_bytes = self.tokens * TILE_COLUMNS * size_of::<u16>();
        let stage = (x_bytes + self.block_tiles() * tile_bytes).next_multiple_of(KIB);
        let rest = self.crew.workers * 512 + KIB;
        // The system keeps a KiB for each block, of which `shared_bytes` leaves out one.
        let room = (arch.shared_bytes + KIB) / self.crew.residents - KIB;
        let stages = ((room - rest) / stage).min(MOST_STAGES);
        (stages, stages * stage + rest)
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
                let slots = tiling.shares().next_multiple_of(arch.multiprocessors);
                assert!(tiling.shares() * 10 >= slots * 6, "{tiling:?}");
                assert!(tiling.ring(&arch, 1600).0 >= 3, "{tiling:?}");
            }
        }
    }

    #[test]
    fn no_block_is_left_without_a_step() {
        let arch = Architecture::named("sm_90").unwrap().limits;
        for k in [1, 128, 129, 900, 1 << 30] {
            assert!(Tiling::best(&arch, [1, 1, k]).split <= k.div_ceil(TILE_COLUMNS));
        }
    }
}
