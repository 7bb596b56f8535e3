//! How long a [`Tiling`] or a [`Division`] takes, in cycles of the busiest multiprocessor.
//!
//! The coefficients are fitted to timings of every tiling at drawn shapes on an H100. The rates of tensor cores and of
//! memory are each card's own.

use kernary_simt::Arch;
use kernary_simt::fp6_gemm::TILE_COLUMNS;

use super::many_rows::Division;
use super::tiling::{BlockShape, Instruction, TILE_BYTES, Tiling};
use crate::architecture::{HOPPER, bytes_in_a_cycle, operations_in_a_cycle};

/// Of a weight with block scales.
const BYTES_PER_ELEMENT: f64 = 0.78;

struct Coefficients {
    launch: f64,
    /// With one resident block, the next kernel cannot start while this one drains.
    alone: f64,
    /// The issue slots of a step: for each tile and token, for each tile, and for each warp and token.
    multiply: f64,
    decode: f64,
    fragment: f64,
    /// The traffic of a step: for each tile, and for each row of `x`.
    load_weight: f64,
    load_x: f64,
    /// The latency of a step: in all, for each tile of a warp, for each of its tokens, and of one stage in flight.
    step: f64,
    tile: f64,
    token: f64,
    arrival: f64,
    /// The epilogue: in all, and for each tile and token.
    epilogue: f64,
    store: f64,
    /// What split-K adds to those, and for each block that shares K.
    split: f64,
    exchange: f64,
    rank: f64,
    /// How far a multiprocessor's load is the card's mean and not its own, since they share the L2 cache.
    crowding: f64,
    /// How often blocks pile up on one multiprocessor while another has room.
    piling: f64,
    memory: f64,
    memory_latency: f64,
}

const MMA: Coefficients = Coefficients {
    launch: 420.0,
    alone: 1540.0,
    multiply: 1.39,
    decode: 68.6,
    fragment: 0.572,
    load_weight: 95.7,
    load_x: 0.178,
    step: 240.0,
    tile: 201.0,
    token: 7.67,
    arrival: 253.0,
    epilogue: 1760.0,
    store: 1.28,
    split: 1550.0,
    exchange: 3.7,
    rank: 271.0,
    crowding: 0.158,
    piling: 0.371,
    memory: 0.807,
    memory_latency: 1830.0,
};

const WGMMA: Coefficients = Coefficients {
    launch: 78.0,
    alone: 1270.0,
    multiply: 0.382,
    decode: 21.9,
    fragment: 0.533,
    load_weight: 102.0,
    load_x: 1.87,
    step: 35.3,
    tile: 34.1,
    token: 0.384,
    arrival: 1220.0,
    epilogue: 2880.0,
    store: 5.4,
    split: 724.0,
    exchange: 0.849,
    rank: 161.0,
    crowding: 0.26,
    piling: 0.142,
    memory: 1.0,
    memory_latency: 1310.0,
};

/// A maximum that also counts what nearly reaches it, since two limits never overlap fully.
fn soft_max(a: f64, b: f64) -> f64 {
    (a.powi(4) + b.powi(4)).sqrt().sqrt()
}

pub(super) fn cycles(tiling: &Tiling, arch: &Arch, capability: u32) -> f64 {
    let cost = if tiling.instruction == Instruction::Mma { MMA } else { WGMMA };
    let (BlockShape { warps, tiles, teams, residents }, split_k) = (tiling.block, tiling.split_k);
    let ([m, n, k], multiprocessors) = (tiling.size, arch.multiprocessors);

    // A cluster stays within a group of about 16 multiprocessors, and some groups are smaller.
    let places = match split_k {
        3.. if split_k <= arch.cluster_blocks => {
            16 * residents / split_k * split_k * multiprocessors * 15 / 256
        }
        _ => multiprocessors * residents,
    };
    let (shares, places) = (tiling.schedule().shares(), places.max(1));
    let (rounds, most) = (shares.div_ceil(places), (shares * residents).div_ceil(places));
    let mean = shares as f64 / multiprocessors as f64;
    let piled = if most < residents * rounds { (mean / (residents * rounds) as f64).min(1.0) } else { 0.0 };
    let blocks = most as f64 * (1.0 - cost.crowding) + mean * cost.crowding + piled * cost.piling;

    let steps = tiling.steps().div_ceil(split_k * teams);
    let (stages, _) = tiling.pipeline(arch, TILE_BYTES);
    let [warps, tiles, teams, tokens, rows, rounds, steps, stages, is_split] = [
        warps,
        tiles,
        teams,
        tiling.tokens,
        tiling.tokens.min(m),
        rounds,
        steps,
        stages,
        usize::from(split_k > 1),
    ]
    .map(|count| count as f64);
    let multiply = cost.multiply * operations_in_a_cycle(HOPPER)[1] / operations_in_a_cycle(capability)[1];
    let issue = warps * (tiles * (tokens * multiply + cost.decode) + tokens * cost.fragment);
    let throughput = teams * soft_max(issue, warps * tiles * cost.load_weight + rows * cost.load_x);
    let latency = cost.step + tiles * (cost.tile + tokens * cost.token) + cost.arrival / (stages - 1.0);
    let epilogue = rounds * (cost.epilogue + is_split * (cost.split + split_k as f64 * cost.rank))
        + blocks * teams * warps * tiles * tokens * (cost.store + is_split * cost.exchange);
    let work = steps * soft_max(blocks * throughput, rounds * latency) + epilogue;

    let bytes = n as f64 * k as f64 * BYTES_PER_ELEMENT / multiprocessors as f64;
    let memory = bytes / bytes_in_a_cycle(capability) * cost.memory + cost.memory_latency * (1.0 + is_split);
    cost.launch + if residents == 1 { cost.alone } else { 0.0 } + soft_max(work, memory)
}

/// For `fp6_gemm_many_rows.cu`.
struct OfManyRows {
    launch: f64,
    cluster: f64,
    /// A step: in all, for each warp, and for each warp and token.
    step: f64,
    decode: f64,
    multiply: f64,
    /// A step at the power limit: for each warp and token, and for each token that the block itself fetches.
    multiply_power: f64,
    load_power: f64,
    /// The epilogue: in all, and for each warp and token.
    epilogue: f64,
    store: f64,
    /// For each element of `x`, as the bytes that would take as long.
    rounding: f64,
}

const IN_16_BITS: OfManyRows = OfManyRows {
    launch: 3100.0,
    cluster: 1080.0,
    step: 213.0,
    decode: 58.2,
    multiply: 0.626,
    multiply_power: 0.794,
    load_power: 2.72,
    epilogue: 104.0,
    store: 1.19,
    rounding: 0.0,
};

const IN_FP8: OfManyRows = OfManyRows {
    launch: 5620.0,
    cluster: 2120.0,
    step: 120.0,
    decode: 70.0,
    multiply: 0.3,
    multiply_power: 0.295,
    load_power: 3.32,
    epilogue: 438.0,
    store: 1.48,
    rounding: 3.25,
};

pub(super) fn cycles_divided(division: &Division, arch: &Arch) -> f64 {
    let &Division { size: [m, _, k], in_fp8, warps, tokens, multicast } = division;
    let (cost, tiles) = (if in_fp8 { IN_FP8 } else { IN_16_BITS }, division.schedule().tiles);
    let (mean, rounds) = (tiles as f64 / arch.multiprocessors as f64, tiles.div_ceil(arch.multiprocessors));
    let [rounds, steps, warps, tokens, multicast] =
        [rounds, k.div_ceil(TILE_COLUMNS), warps, tokens, multicast].map(|count| count as f64);
    let step = cost.step + warps * (cost.decode + tokens * cost.multiply);
    let busiest = rounds * (steps * step + cost.epilogue + warps * tokens * cost.store);
    // Idle multiprocessors leave their power to the others.
    let power = mean * steps * tokens * (warps * cost.multiply_power + cost.load_power / multicast);
    let rounding = streaming(arch, m as f64 * k as f64 * cost.rounding);
    cost.launch
        + (multicast - 1.0) * cost.cluster
        + rounding
        + soft_max(busiest.powi(2), power.powi(2)).sqrt()
}

/// Of decoding the weight to scratch and multiplying by cuBLASLt.
pub(super) fn cycles_widened(arch: &Arch, capability: u32, size: [usize; 3]) -> f64 {
    const LAUNCHES: f64 = 8400.0;
    const SHARE_OF_PEAK: f64 = 0.87;
    let [m, n, k] = size.map(|len| len as f64);
    let widening = n * k * (BYTES_PER_ELEMENT + 2.0) / bytes_in_a_cycle(capability);
    let product = 2.0 * m * n * k / operations_in_a_cycle(capability)[1];
    LAUNCHES + (widening + product) / (arch.multiprocessors as f64 * SHARE_OF_PEAK)
}

/// The same in FP8 on Hopper, with the rounding of `x`. It is fitted to where that wins, and is too high for small sizes.
pub(super) fn cycles_widened_to_fp8(arch: &Arch, size: [usize; 3]) -> f64 {
    const LAUNCHES: f64 = 35000.0;
    const SPEEDUP_OVER_PEAK_IN_16_BITS: f64 = 1.7;
    let [m, n, k] = size.map(|len| len as f64);
    let rate = arch.multiprocessors as f64 * operations_in_a_cycle(HOPPER)[1] * SPEEDUP_OVER_PEAK_IN_16_BITS;
    LAUNCHES + streaming(arch, 2.0 * n * k + 3.6 * m * k) + 2.0 * m * n * k / rate
}

fn streaming(arch: &Arch, bytes: f64) -> f64 {
    bytes / (arch.multiprocessors as f64 * bytes_in_a_cycle(HOPPER))
}
