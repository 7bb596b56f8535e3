//! Picking columns from rows: `top_k` and `sample`.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{sample, top_k};

use super::Matrix;
use crate::{Arch, Gpu, Launch, Recipe, Source, fields};

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("top_k/row", &top_k::OP, top_k::OP.slots_through(top_k::VALUES), rank),
        gpu.kernel("sample/row", &sample::OP, sample::OP.slots_through(sample::SEED), draw),
    ]
}

/// Few rows are each shared by a cluster of up to `most_blocks`, while that leaves a thread this many columns.
const LEAST_COLUMNS: usize = 8;

fn over_rows(
    arch: &Arch,
    [file, entry]: [&'static str; 2],
    x: Matrix,
    most_blocks: usize,
) -> (Source, Launch) {
    let threads = if x.rows.width <= 2048 { 64 } else { 1024 };
    let useful = (arch.multiprocessors / x.rows.count.max(1)).min(x.rows.width / (threads * LEAST_COLUMNS));
    let cluster = 1 << useful.clamp(1, most_blocks).ilog2();
    let source =
        Source::portable(file).dtype("T", x.dtype).number("THREADS", threads).number("CLUSTER", cluster);
    let blocks = if x.is_empty() { 0 } else { x.rows.count * cluster };
    (source, Launch { cluster, ..Launch::new(entry, blocks, threads) })
}

fn rank(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use top_k::*;
    let (x, indices, values) = (Matrix::of(p, X)?, Matrix::of(p, INDICES)?, Matrix::optional(p, VALUES)?);
    let most_blocks = if indices.rows.width == 1 { arch.cluster_blocks } else { 1 };
    let (source, launch) = over_rows(arch, ["top_k.cu", "top_k"], x, most_blocks);
    Ok(Recipe::of(source, &[launch], move |args| {
        let (width, k) = (x.rows.width, indices.rows.width);
        fields! { x: args.rows(x), indices: args.rows(indices), values: args.rows(values), width, k }
    }))
}

fn draw(arch: &Arch, p: &Problem) -> Result<Recipe, Refusal> {
    use sample::*;
    p.require_contiguous(&[COUNTERS, TOKENS])?;
    let (logits, top_k, seed) = (Matrix::of(p, LOGITS)?, p.integer(TOP_K), p.integer(SEED));
    let (source, launch) = over_rows(arch, ["sample.cu", "sample"], logits, arch.cluster_blocks);
    Ok(Recipe::of(source, &[launch], move |args| {
        fields! {
            logits: args.rows(logits),
            counters: args.address(COUNTERS),
            tokens: args.address(TOKENS),
            fault: args.fault,
            width: logits.rows.width,
            top_k,
            seed,
            temperature: args.scalar(TEMPERATURE),
            top_p: args.scalar(TOP_P),
        }
    }))
}
