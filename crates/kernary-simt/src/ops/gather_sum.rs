//! Weighted sums of a table's rows.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::gather_sum::*;

use super::Matrix;
use super::matrix::vector_len;
use crate::{Gpu, Launch, Recipe, Source, fields};

const THREADS: usize = 256;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("gather_sum/vector", &OP, OP.slots_through(WEIGHTS), |_, p| choose(p))]
}

fn choose(p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[ROWS, WEIGHTS])?;
    let (table, y, terms) = (Matrix::of(p, TABLE)?, Matrix::of(p, Y)?, p.layout(ROWS).shape()[1]);
    let fits = |len| y.rows.width.is_multiple_of(len) && table.is_aligned(len) && y.is_aligned(len);
    let vec = vector_len(y.widest_vector(), fits);
    let (sums, vectors) = (y.rows.count, y.rows.width / vec);
    let source =
        Source::portable("gather_sum.cu").dtype("T", y.dtype).number("THREADS", THREADS).number("VEC", vec);
    Ok(Recipe::of(
        source,
        &[Launch::new("gather_sum", (sums * vectors).div_ceil(THREADS), THREADS)],
        move |args| {
            fields! {
                table: args.rows(table),
                y: args.rows(y),
                rows: args.address(ROWS),
                weights: args.address(WEIGHTS),
                height: table.rows.count,
                sums,
                vectors,
                terms,
            }
        },
    ))
}
