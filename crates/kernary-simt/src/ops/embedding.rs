//! Embedding lookup.

use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::embedding::*;
use kernary_core::{Refusal, Rows};

use super::Matrix;
use super::matrix::vector_len;
use crate::{Gpu, Launch, Recipe, Source, fields};

const THREADS: usize = 256;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("embedding/gather", &OP, &[TABLE, INDICES, Y], |_, p| look_up(p))]
}

fn look_up(p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[INDICES])?;
    let (table, y, positions) = (Matrix::of(p, TABLE)?, Matrix::of(p, Y)?, p.layout(INDICES).len());
    let (Rows { count: rows, width, .. }, widest) = (y.rows, y.widest_vector());
    let vec = vector_len(widest, |len| y.is_aligned(len) && table.is_aligned(len));
    // A thread keeps 16 bytes in flight.
    let turns = widest / vec;
    let pitch = width.max(y.rows.stride).max(table.rows.stride);
    let rows_of_block = turns * THREADS / width.div_ceil(vec).max(1) + 2;
    let source = (Source::portable("embedding.cu"))
        .number("THREADS", THREADS)
        .number("VEC", vec)
        .number("TURNS", turns)
        // It pays only over several turns.
        .flag("NEARBY", turns > 1 && pitch.saturating_mul(rows_of_block) < 1 << 31)
        .dtype("T", y.dtype)
        .dtype("INDEX_T", p.layout(INDICES).dtype());
    let blocks = (rows * width.div_ceil(vec)).div_ceil(turns * THREADS);
    let launches =
        [Launch::new("check_indices", positions.min(1), 1024), Launch::new("look_up", blocks, THREADS)];
    Ok(Recipe::of(source, &launches, move |args| {
        fields! {
            table: args.rows(table),
            y: args.rows(y),
            indices: args.address(INDICES),
            fault: args.fault,
            grid: fields! { rows, width },
            positions,
            entries: table.rows.count,
        }
    }))
}
