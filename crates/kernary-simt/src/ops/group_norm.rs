//! GroupNorm, forward and backward.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::families::Norm;
use kernary_core::ops::{group_norm as forward, group_norm_backward as backward};

use super::cluster::Cluster;
use super::matrix::{starts_aligned, vector_len};
use crate::{Arch, Gpu, Launch, Recipe, Source, fields};

/// Whole vectors of a piece for each thread. On an H200, `group_norm.fwd 32x512x4096x32` takes 74 µs with 8, 81 with 4.
const THREAD_VECTORS: usize = 8;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let kernel =
        |name, op, slots, on_chip| gpu.kernel(name, op, slots, move |arch, p| choose(arch, p, on_chip));
    let forward_slots: &[Slot] = {
        use forward::*;
        &[X, Y, WEIGHT, BIAS, GROUPS, EPS]
    };
    let backward_slots: &[Slot] = {
        use backward::*;
        &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, GROUPS, EPS]
    };
    vec![
        kernel("group_norm/on_chip", &forward::OP, forward_slots, true),
        kernel("group_norm/streamed", &forward::OP, forward_slots, false),
        kernel("group_norm_backward/on_chip", &backward::OP, backward_slots, true),
        kernel("group_norm_backward/streamed", &backward::OP, backward_slots, false),
    ]
}

fn choose(arch: &Arch, p: &Problem, on_chip: bool) -> Result<Recipe, Refusal> {
    let &Norm { x, y, dy, dx, weight, bias, dweight, dbias, groups, eps, .. } = Norm::of(p.op());
    let is_backward = dy.exists();
    let out = if is_backward { dx } else { y };
    p.require_contiguous(&[x, dy, out, weight, bias, dweight, dbias])?;

    let (layout, groups) = (p.layout(x), p.integer(groups) as usize);
    let (size, all_channels) = (layout.dtype().size(), layout.shape()[1]);
    // With nothing to normalize, only the sums over no samples remain.
    let (samples, channels, spatial) = match layout.is_empty() {
        true => (0, 1, MAX_ALIGNMENT),
        false => (layout.shape()[0], all_channels / groups, layout.shape()[2..].iter().product()),
    };
    let whole = MAX_ALIGNMENT / size;
    let start_aligned =
        |len| [x, dy, out].into_iter().flat_map(|slot| p.operands(slot)).all(|it| starts_aligned(it, len));
    let vec = vector_len(whole, |len| spatial.is_multiple_of(len) && start_aligned(len));
    // So few lanes share a short channel that they would load only parts of sectors.
    let vec = if on_chip && (vec < whole || spatial <= 2 * THREAD_VECTORS * whole) { 1 } else { vec };
    // A small group still gives every lane of a wave some work.
    let thread_vectors = (channels * spatial / (whole * arch.wave)).clamp(1, THREAD_VECTORS);
    let (channel_vectors, thread_vectors) =
        (spatial / vec, thread_vectors * if on_chip { whole / vec } else { 1 });

    let piece_vectors = channel_vectors.div_ceil(channel_vectors.div_ceil(thread_vectors * arch.wave));
    let cuts = channel_vectors.div_ceil(piece_vectors);
    let team = piece_vectors.div_ceil(thread_vectors).next_power_of_two().min(arch.wave);
    let block_pieces = |blocks: usize| (channels * cuts).div_ceil(blocks);
    let mut cluster = match on_chip {
        false => Cluster::streamed(arch, channels * spatial)?,
        true if !start_aligned(whole) => {
            return Err(Refusal::new(format!(
                "needs the data to start at a multiple of {MAX_ALIGNMENT} bytes"
            )));
        }
        true => {
            let spare = if vec < whole { 2 } else { 0 };
            let buffer = |blocks| block_pieces(blocks).saturating_mul(piece_vectors * vec) / whole + spare;
            let bytes =
                |blocks| buffer(blocks).saturating_mul(MAX_ALIGNMENT * (1 + usize::from(is_backward)));
            // On that shape the backward pass takes 120 µs in shares of 32 KiB and 134 in shares of 64.
            let split_bytes = if is_backward { 32 << 10 } else { usize::MAX };
            Cluster::on_chip(arch, split_bytes, bytes)?
        }
    };

    let block_pieces = block_pieces(cluster.blocks);
    cluster.threads = (block_pieces * team).next_multiple_of(arch.wave).min(512);
    let mut source = (cluster.define(Source::portable("group_norm.cu"), !is_backward))
        .dtype("T", layout.dtype())
        .number("VEC", vec)
        .number("TEAM_THREADS", team)
        .flag("ONE_PIECE_EACH", block_pieces * team <= cluster.threads)
        .flag("BACKWARD", is_backward);
    for (name, slot) in [("WEIGHT_T", weight), ("BIAS_T", bias), ("DWEIGHT_T", dweight), ("DBIAS_T", dbias)] {
        source = source.dtype(name, p.dtype(slot).unwrap_or(layout.dtype()));
    }
    let summed_channels = if p.has(dweight) || p.has(dbias) { all_channels } else { 0 };
    let launches =
        [cluster.launch("group_norm", samples * groups), Launch::new("sum_channels", summed_channels, 128)];
    let pair = 2 * size_of::<f32>();
    let partials_bytes = (samples * summed_channels * cuts).saturating_mul(pair);
    let shifts_bytes = launches[0].blocks.saturating_mul(pair * summed_channels.min(1));
    let recipe = Recipe::of(source, &launches, move |args| {
        fields! {
            x: args.address(x),
            dy: args.address(dy),
            out: args.address(out),
            weight: args.address(weight),
            bias: args.address(bias),
            dweight: args.address(dweight),
            dbias: args.address(dbias),
            partials: args.scratch(0),
            shifts: args.scratch(partials_bytes),
            samples,
            groups,
            channels: channels as u32,
            channel_vectors: channel_vectors as u32,
            cuts: cuts as u32,
            piece_vectors: piece_vectors as u32,
            block_pieces: block_pieces as u32,
            eps: args.scalar(eps),
        }
    });
    Ok(recipe.scratch(partials_bytes.saturating_add(shifts_bytes)))
}
