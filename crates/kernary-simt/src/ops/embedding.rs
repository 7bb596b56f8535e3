//! Embedding lookup and its gradient.

use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::{embedding as forward, embedding_backward as backward};
use kernary_core::{Grade, Refusal, Rows};

use super::Matrix;
use super::matrix::vector_len;
use crate::{Gpu, Launch, Recipe, Source, fields};

const THREADS: usize = 256;
/// The columns that a thread sums in the backward pass.
const COLUMNS: usize = 8;
/// On an H200 the backward pass reaches half of a copy's rate with 8192 tokens, and a tenth with twice as many.
const MOST_QUICK_COMPARISONS: usize = 1 << 27;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        {
            use forward::*;
            gpu.kernel("embedding/gather", &OP, &[TABLE, INDICES, Y], |_, p| look_up(p))
        },
        {
            use backward::*;
            gpu.kernel("embedding_backward/owner", &OP, &[DY, INDICES, DTABLE, ACCUMULATE], |_, p| {
                add_rows(p)
            })
        },
    ]
}

/// How `elementwise.h` deals the elements of the first of some matrices out to threads.
struct Deal {
    rows: usize,
    width: usize,
    vec: usize,
    turns: usize,
    is_nearby: bool,
}

impl Deal {
    fn new(matrices: &[Matrix]) -> Self {
        let (Rows { count: rows, width, .. }, widest) = (matrices[0].rows, matrices[0].widest_vector());
        let vec = vector_len(widest, |len| matrices.iter().all(|matrix| matrix.is_aligned(len)));
        // A thread keeps 16 bytes in flight.
        let turns = widest / vec;
        let pitch = matrices.iter().map(|matrix| matrix.rows.stride).fold(width, usize::max);
        let rows_of_block = turns * THREADS / width.div_ceil(vec).max(1) + 2;
        // `NEARBY` pays only over several turns.
        Self {
            rows,
            width,
            vec,
            turns,
            is_nearby: turns > 1 && pitch.saturating_mul(rows_of_block) < 1 << 31,
        }
    }

    fn define(&self, source: Source) -> Source {
        source
            .number("THREADS", THREADS)
            .number("VEC", self.vec)
            .number("TURNS", self.turns)
            .flag("NEARBY", self.is_nearby)
    }

    fn launch(&self, entry: &'static str) -> Launch {
        Launch::new(
            entry,
            (self.rows * self.width.div_ceil(self.vec)).div_ceil(self.turns * THREADS),
            THREADS,
        )
    }
}

fn look_up(p: &Problem) -> Result<Recipe, Refusal> {
    let (table, y) = (Matrix::of(p, forward::TABLE)?, Matrix::of(p, forward::Y)?);
    let deal = Deal::new(&[y, table]);
    let launches = [deal.launch("look_up")];
    recipe(p, forward::INDICES, [table, y], table.rows.count, deal, &launches)
}

fn add_rows(p: &Problem) -> Result<Recipe, Refusal> {
    let (dy, dtable) = (Matrix::of(p, backward::DY)?, Matrix::of(p, backward::DTABLE)?);
    let (deal, entries) = (Deal::new(&[dtable]), dtable.rows.count);
    let blocks = dy.rows.count.min(entries) * dy.rows.width.div_ceil(THREADS * COLUMNS);
    let launches = [deal.launch("clear"), Launch::new("add_rows", blocks, THREADS)];
    let first = usize::from(p.has(backward::ACCUMULATE));
    let is_slow = dy.rows.count.saturating_mul(dy.rows.count.min(entries)) > MOST_QUICK_COMPARISONS;
    let grade = if is_slow { Grade::LastResort } else { Grade::Portable };
    let advice =
        "takes a time in tokens × min(tokens, vocabulary), so pass fewer tokens a call, with `accumulate`";
    Ok(recipe(p, backward::INDICES, [dy, dtable], entries, deal, &launches[first..])?
        .graded(grade, is_slow.then_some(advice)))
}

fn recipe(
    p: &Problem,
    indices: Slot,
    [src, dst]: [Matrix; 2],
    entries: usize,
    deal: Deal,
    launches: &[Launch],
) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[indices])?;
    let positions = p.layout(indices).len();
    let source = (deal.define(Source::portable("embedding.cu")))
        .dtype("T", src.dtype)
        .dtype("DST_T", dst.dtype)
        .dtype("INDEX_T", p.layout(indices).dtype())
        .number("COLUMNS", COLUMNS)
        .flag("BACKWARD", *p.op() == backward::OP);
    let launches = [&[Launch::new("check_indices", positions.min(1), 1024)], launches].concat();
    Ok(Recipe::of(source, &launches, move |args| {
        fields! {
            src: args.rows(src),
            dst: args.rows(dst),
            indices: args.address(indices),
            fault: args.fault,
            grid: fields! { rows: deal.rows, width: deal.width },
            positions,
            entries,
        }
    }))
}
