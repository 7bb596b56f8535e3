//! Listing the rows that are not ignored.

use kernary_core::Refusal;
use kernary_core::backend::{KernelDef, Problem};
use kernary_core::ops::kept_rows::*;

use crate::{Gpu, Launch, Recipe, Source, fields};

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("kept_rows/scan", &OP, &[LABELS, ROWS, KEPT_LABELS, PLACES, IGNORE_INDEX], |_, p| {
            choose(p)
        }),
    ]
}

fn choose(p: &Problem) -> Result<Recipe, Refusal> {
    p.require_contiguous(&[LABELS, ROWS, PLACES, KEPT_LABELS])?;
    let (labels, capacity, ignore_index) = (p.layout(LABELS), p.layout(ROWS).len(), p.integer(IGNORE_INDEX));
    let source = Source::portable("kept_rows.cu").dtype("LABEL_T", labels.dtype());
    Ok(Recipe::of(source, &[Launch::new("kept_rows", 1, 1024)], move |args| {
        fields! {
            labels: args.address(LABELS),
            rows: args.address(ROWS),
            places: args.address(PLACES),
            kept_labels: args.address(KEPT_LABELS),
            fault: args.fault,
            count: labels.len(),
            capacity,
            ignore_index,
        }
    }))
}
