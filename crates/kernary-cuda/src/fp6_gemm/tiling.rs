//! How `fp6_gemm/wgmma` and `fp6_gemm/mma` divide a product.

use kernary_simt::Arch;
use kernary_simt::fp6_gemm::{TILE_COLUMNS, TILE_ROWS};

use super::Teams;
use super::cost::cycles;
use crate::architecture::HOPPER;
use crate::tensor_core::{Schedule, fit_pipeline, shared_room};

/// Of a tile with block scales, which is the larger.
pub(super) const TILE_BYTES: usize = 1600;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Instruction {
    Mma,
    Wgmma,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct BlockShape {
    /// Those that multiply, in each team.
    pub warps: usize,
    /// Of rows, for each warp.
    pub tiles: usize,
    /// They split K.
    pub teams: usize,
    /// The blocks that fit a multiprocessor.
    pub residents: usize,
}

impl Instruction {
    /// The fields of each [`BlockShape`] that some problem is fastest with.
    fn blocks(self) -> &'static [[usize; 4]] {
        match self {
            Self::Mma => &[
                [1, 1, 8, 2],
                [1, 2, 8, 2],
                [1, 2, 4, 3],
                [2, 1, 4, 2],
                [2, 1, 8, 1],
                [2, 2, 2, 3],
                [4, 1, 2, 2],
                [4, 1, 4, 1],
                [4, 1, 1, 4],
                [4, 2, 1, 2],
                [4, 2, 2, 1],
                [8, 1, 1, 2],
                [8, 2, 1, 1],
            ],
            Self::Wgmma => {
                &[[4, 1, 1, 2], [4, 1, 1, 3], [8, 1, 1, 1], [8, 1, 1, 2], [8, 2, 1, 1], [12, 1, 1, 1]]
            }
        }
    }

    fn tokens(self) -> &'static [usize] {
        match self {
            Self::Mma => &[8, 16, 24, 32, 40, 48, 64, 72, 80, 96, 112, 128],
            Self::Wgmma => &[16, 32, 48, 64, 80, 96, 112, 128, 144, 160, 192],
        }
    }
}

/// A product's `[M, N, K]` and one way to divide it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    pub size: [usize; 3],
    pub instruction: Instruction,
    pub block: BlockShape,
    /// The rows of `x` in an output tile.
    pub tokens: usize,
    /// The blocks that share an output tile's K.
    pub split_k: usize,
}

impl Tiling {
    /// The fastest, for an M and N that are not 0.
    pub fn best(arch: &Arch, capability: u32, instruction: Instruction, size: [usize; 3]) -> Self {
        let costs =
            Self::all(arch, instruction, size).map(|tiling| (cycles(&tiling, arch, capability), tiling));
        costs.min_by(|a, b| a.0.total_cmp(&b.0)).expect("the smallest block fits, with K undivided").1
    }

    /// How long that one takes.
    pub fn least_cycles(arch: &Arch, capability: u32, instruction: Instruction, size: [usize; 3]) -> f64 {
        cycles(&Self::best(arch, capability, instruction, size), arch, capability)
    }

    /// Whether it beats wgmma, on a card that has both.
    pub fn beats_wgmma(&self, arch: &Arch) -> bool {
        cycles(self, arch, HOPPER) < Self::least_cycles(arch, HOPPER, Instruction::Wgmma, self.size)
    }

    fn all(arch: &Arch, instruction: Instruction, size: [usize; 3]) -> impl Iterator<Item = Self> {
        let each = instruction.tokens().iter().flat_map(move |&tokens| {
            instruction.blocks().iter().flat_map(move |&[warps, tiles, teams, residents]| {
                let block = BlockShape { warps, tiles, teams, residents };
                [1, 2, 3, 4, 6, 8].map(|split_k| Self { size, instruction, block, tokens, split_k })
            })
        });
        each.filter(|tiling| tiling.is_sound(arch))
    }

    fn is_sound(&self, arch: &Arch) -> bool {
        let (BlockShape { warps, tiles, teams, residents }, split_k) = (self.block, self.split_k);
        let (stages, shared_bytes) = self.pipeline(arch, TILE_BYTES);
        let registers = self.tokens * tiles / 2 + 20 * tiles + 40;
        let has_registers = match self.shifts_registers() {
            true => (warps, residents) == (8, 1) && registers <= 240,
            false => {
                registers * self.threads().next_multiple_of(128) * residents <= 1 << 16 && registers <= 255
            }
        };
        let partial_sums = (self.tokens * tiles / 16).next_multiple_of(split_k) * warps * 1024;
        let can_add_up = self.instruction == Instruction::Mma
            || split_k == 1
            || (split_k <= arch.cluster_blocks && partial_sums + (warps + 2) * 1024 <= shared_bytes);
        let is_split_useful =
            split_k * teams <= self.steps() && self.schedule().tiles <= 4 * arch.multiprocessors;
        // These two are always slower than the model of cost says.
        let is_misjudged =
            (split_k, residents) == (6, 1) || (self.tokens, split_k) == (192, 1) && self.size[0] > 192;
        (split_k == 1 || is_split_useful)
            && !is_misjudged
            && has_registers
            && can_add_up
            && stages >= 2
            && shared_bytes <= shared_room(arch, residents)
    }

    pub fn steps(&self) -> usize {
        self.size[2].div_ceil(TILE_COLUMNS)
    }

    /// The tiles of rows in an output tile.
    pub fn block_tiles(&self) -> usize {
        self.block.warps * self.block.tiles
    }

    pub fn schedule(&self) -> Schedule {
        let tiles =
            self.size[0].div_ceil(self.tokens) * self.size[1].div_ceil(self.block_tiles() * TILE_ROWS);
        Schedule { tiles, split_k: self.split_k, residents: self.block.residents }
    }

    /// Whether wgmma's consumers need more registers than an even share, so that the producer must give up its own.
    pub fn shifts_registers(&self) -> bool {
        self.instruction == Instruction::Wgmma && self.tokens * self.block.tiles > 128
    }

    pub fn threads(&self) -> usize {
        32 * match self.instruction {
            Instruction::Mma => self.block.warps * self.block.teams,
            Instruction::Wgmma => self.block.warps + if self.shifts_registers() { 4 } else { 1 },
        }
    }

    /// The stages that fit, and the size of the kernel's `Shared` with them.
    pub fn pipeline(&self, arch: &Arch, tile_bytes: usize) -> (usize, usize) {
        let Self { block, tokens, .. } = *self;
        if self.instruction == Instruction::Mma {
            return Teams { block, tokens }.pipeline(arch, tile_bytes);
        }
        let stage = tokens * TILE_COLUMNS * size_of::<u16>() + self.block_tiles() * tile_bytes;
        // Each warp's epilogue transposes 512 bytes at a time.
        fit_pipeline(arch, block.residents, stage, block.warps * 512)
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
                let tiling = Tiling::best(&arch, 90, Instruction::Wgmma, [m, n, 4096]);
                let slots = tiling.schedule().shares().next_multiple_of(arch.multiprocessors);
                assert!(tiling.schedule().shares() * 10 >= slots * 6, "{tiling:?}");
                assert!(tiling.pipeline(&arch, 1600).0 >= 3, "{tiling:?}");
            }
        }
    }

    #[test]
    fn no_block_is_left_without_a_step() {
        let arch = Architecture::named("sm_90").unwrap().limits;
        for instruction in [Instruction::Mma, Instruction::Wgmma] {
            for k in [1, 128, 129, 900, 1 << 30] {
                assert!(Tiling::best(&arch, 90, instruction, [1, 1, k]).split_k <= k.div_ceil(TILE_COLUMNS));
            }
        }
    }
}
