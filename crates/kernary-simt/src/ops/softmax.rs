//! Softmax and log-softmax, forward and backward.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{softmax as forward, softmax_backward as backward};
use kernary_core::{Refusal, Rows};

use super::cluster::Cluster;
use super::matrix::vector_len;
use super::{Matrix, row_share};
use crate::{Arch, Gpu, Launch, Recipe, Source, fields};

/// The slots of the input, its upstream gradient, the output and the flag.
type Roles = (Slot, Option<Slot>, Slot, Slot);
const FORWARD: Roles = (forward::X, None, forward::Y, forward::LOG);
const BACKWARD: Roles = (backward::Y, Some(backward::DY), backward::DX, backward::LOG);

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let kernel = |name, op, slots, roles, spread: Spread| {
        gpu.kernel(name, op, slots, move |arch, p| choose(arch, p, roles, spread))
    };
    let forward_slots: &[Slot] = &[forward::X, forward::Y, forward::LOG];
    let backward_slots: &[Slot] = &[backward::Y, backward::DY, backward::DX, backward::LOG];
    vec![
        kernel("softmax/narrow", &forward::OP, forward_slots, FORWARD, narrow),
        kernel("softmax/on_chip", &forward::OP, forward_slots, FORWARD, on_chip),
        kernel("softmax/streamed", &forward::OP, forward_slots, FORWARD, streamed),
        kernel("softmax_backward/narrow", &backward::OP, backward_slots, BACKWARD, narrow),
        kernel("softmax_backward/on_chip", &backward::OP, backward_slots, BACKWARD, on_chip),
        kernel("softmax_backward/streamed", &backward::OP, backward_slots, BACKWARD, streamed),
    ]
}

/// Spreads the rows of some matrices over threads. The last matrix is the output.
type Spread = fn(&Arch, &[Matrix]) -> Result<(Source, Launch), Refusal>;

fn choose(arch: &Arch, p: &Problem, (input, dy, out, log): Roles, spread: Spread) -> Result<Recipe, Refusal> {
    let (input, dy, out) = (Matrix::of(p, input)?, Matrix::optional(p, dy)?, Matrix::of(p, out)?);
    if input.is_empty() {
        return Ok(Recipe::default());
    }
    let (source, launch) = spread(arch, &Vec::from_iter([Some(input), dy, Some(out)].into_iter().flatten()))?;
    let source = source.dtype("T", input.dtype).flag("LOG", p.has(log)).flag("BACKWARD", dy.is_some());
    Ok(Recipe::of(source, &[launch], move |args| {
        fields! {
            input: args.rows(input),
            dy: args.rows(dy),
            out: args.rows(out),
            rows: input.rows.count,
            width: input.rows.width,
        }
    }))
}

fn narrow(arch: &Arch, matrices: &[Matrix]) -> Result<(Source, Launch), Refusal> {
    const THREADS: usize = 256;
    const MAX_WIDTH: usize = 1024;
    /// The elements that a thread holds, unless a wave is too few threads for that.
    const HELD: usize = 16;
    let (Rows { count, width, .. }, widest) = (matrices[0].rows, matrices[0].widest_vector());
    if width > MAX_WIDTH {
        return Err(Refusal::new(format!("holds rows of up to {MAX_WIDTH} elements, got {width}")));
    }
    let vec =
        vector_len(widest, |len| width.is_multiple_of(len) && matrices.iter().all(|m| m.is_aligned(len)));
    let vectors = width / vec;
    // Neighbouring lanes should fill a sector of 32 bytes, but not at the price of many idle ones.
    let filling = (2 * widest / vec).min(vectors.div_ceil(if vec == widest { 1 } else { 4 }));
    let group = width.div_ceil(HELD).max(filling).next_power_of_two().min(arch.wave);
    let vecs = vectors.div_ceil(group);
    let passes = (HELD / (vecs * vec)).max(1);
    let source = (Source::portable("softmax_narrow.cu").number("THREADS", THREADS))
        .number("GROUP", group)
        .number("VEC", vec)
        .number("VECS", vecs)
        .number("PASSES", passes);
    Ok((source, Launch::new("softmax", count.div_ceil(passes * THREADS / group), THREADS)))
}

fn on_chip(arch: &Arch, matrices: &[Matrix]) -> Result<(Source, Launch), Refusal> {
    Ok(in_cluster(&row_share::on_chip(arch, matrices[0], matrices.len() - 1)?, matrices[0]))
}

fn streamed(arch: &Arch, matrices: &[Matrix]) -> Result<(Source, Launch), Refusal> {
    Ok(in_cluster(&Cluster::streamed(arch, matrices[0].rows.width)?, matrices[0]))
}

fn in_cluster(cluster: &Cluster, input: Matrix) -> (Source, Launch) {
    let source = cluster.define(Source::portable("softmax.cu"), true);
    (source, cluster.launch("softmax", input.rows.count))
}
