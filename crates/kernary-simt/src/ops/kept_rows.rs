//! Listing the rows that are not ignored.

use bytemuck::{Pod, Zeroable};
use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::kept_rows::*;

use crate::{Gpu, Launch, Recipe, Source, source_file};

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("kept_rows/scan", &OP, &[LABELS, ROWS, KEPT_LABELS, PLACES, IGNORE_INDEX], |_, p| {
            choose(p)
        }),
    ]
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    lists: [u64; 4],
    fault: u64,
    count: u64,
    capacity: u64,
    ignore_index: i64,
}

fn choose(p: &Problem) -> Result<Recipe, Refusal> {
    let lists = [LABELS, ROWS, PLACES, KEPT_LABELS];
    p.require_contiguous(&lists)?;
    let (labels, capacity, ignore_index) = (p.layout(LABELS), p.layout(ROWS).len(), p.integer(IGNORE_INDEX));
    let source = Source::new(&[source_file!("fault.h"), source_file!("kept_rows.cu")])
        .dtype("LABEL_T", labels.dtype());
    Ok(Recipe::of(source, &[Launch::new("kept_rows", 1, 1024)], move |args| Params {
        lists: lists.map(|slot| args.address(slot)),
        fault: args.fault,
        count: labels.len() as u64,
        capacity: capacity as u64,
        ignore_index,
    }))
}
