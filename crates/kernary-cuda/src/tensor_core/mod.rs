//! The host side of the layer that tensor-core kernels share.
//!
//! | In `kernels/cuda` | Holds | From |
//! | --- | --- | --- |
//! | `register_tile.h` | a warp's operands and accumulators | sm_80 |
//! | `shared_tile.h` | swizzled tiles and their views, `cp.async`, `ldmatrix` and `stmatrix` | sm_80 |
//! | `mma.h`, `wgmma.h` | a warp's and a warpgroup's products, of any shape that their tiles have | sm_80; only sm_90 |
//! | `tma.h` | loads and stores through a [`TensorMap`] | sm_90 |
//! | `pipeline.h` | stages between a producer and its consumers; see [`fit_pipeline`] | sm_90 |
//! | `scheduler.h` | persistent blocks, groups, and split-K in a cluster; see [`Schedule`] | sm_80; split-K from sm_90 |
//!
//! The host defines no name for them. The `test_*.cu` there are short examples: a dense product in every form, a
//! grouped product that gathers its rows, and attention.

mod scheduler;
mod tensor_map;
#[cfg(test)]
mod tests;

use kernary_simt::{Arch, Folder, kernel_folder};
pub(crate) use scheduler::Schedule;
pub(crate) use tensor_map::{PANEL_BYTES, Strided, TensorMap};

pub(crate) static KERNELS: Folder = kernel_folder!();

/// What a `SharedTile` is aligned to, and so any struct that holds one.
const TILE_ALIGNMENT: usize = 1024;
/// The system keeps this much shared memory for each block. [`Arch::shared_bytes`] leaves it out once.
const RESERVED_BYTES: usize = 1024;
const MOST_STAGES: usize = 8;

/// The shared memory that a block may have, with `residents` blocks on a multiprocessor.
pub(crate) fn shared_room(arch: &Arch, residents: usize) -> usize {
    ((arch.shared_bytes + RESERVED_BYTES) / residents - RESERVED_BYTES) / TILE_ALIGNMENT * TILE_ALIGNMENT
}

/// The stages of a `Pipeline` that fit beside `other_bytes`, with `residents` blocks on a multiprocessor, and the
/// shared memory that a block then has.
pub(crate) fn fit_pipeline(
    arch: &Arch,
    residents: usize,
    stage_bytes: usize,
    other_bytes: usize,
) -> (usize, usize) {
    let [stage, barriers, other] =
        [stage_bytes, 1, other_bytes].map(|it| it.next_multiple_of(TILE_ALIGNMENT));
    let room = shared_room(arch, residents);
    let stages = (room.saturating_sub(barriers + other) / stage).min(MOST_STAGES);
    (stages, stages * stage + barriers + other)
}
