//! Picking columns from rows: `top_k` and `sample`.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::{sample, top_k};

use super::Matrix;
use crate::{Gpu, Launch, Recipe, Source, fields};

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("top_k/row", &top_k::OP, top_k::OP.slots_through(top_k::VALUES), |_, p| rank(p)),
        gpu.kernel("sample/row", &sample::OP, sample::OP.slots_through(sample::SEED), |_, p| draw(p)),
    ]
}

fn over_rows(file: &'static str, entry: &'static str, x: Matrix) -> (Source, Launch) {
    let threads = if x.rows.width <= 2048 { 64 } else { 1024 };
    let source = Source::portable(file).dtype("T", x.dtype).number("THREADS", threads);
    (source, Launch::new(entry, if x.is_empty() { 0 } else { x.rows.count }, threads))
}

fn rank(p: &Problem) -> Result<Recipe, Refusal> {
    use top_k::*;
    let (x, indices, values) = (Matrix::of(p, X)?, Matrix::of(p, INDICES)?, Matrix::optional(p, VALUES)?);
    let (source, launch) = over_rows("top_k.cu", "top_k", x);
    Ok(Recipe::of(source, &[launch], move |args| {
        let (width, k) = (x.rows.width, indices.rows.width);
        fields! { x: args.rows(x), indices: args.rows(indices), values: args.rows(values), width, k }
    }))
}

fn draw(p: &Problem) -> Result<Recipe, Refusal> {
    use sample::*;
    p.require_contiguous(&[COUNTERS, TOKENS])?;
    let (logits, top_k, seed) = (Matrix::of(p, LOGITS)?, p.integer(TOP_K), p.integer(SEED));
    let (source, launch) = over_rows("sample.cu", "sample", logits);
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
