//! A product in place.

use kernary_core::backend::KernelDef;
use kernary_core::ops::rescale::{FACTOR, OP, X};

use super::Matrix;
use super::matrix::vector_len;
use crate::{Gpu, Launch, Recipe, Source, fields};

const THREADS: usize = 256;
const RESIDENT_BLOCKS: usize = 4;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![gpu.kernel("rescale/vector", &OP, &[X, FACTOR], |arch, p| {
        p.require_contiguous(&[X])?;
        let (x, len) = (Matrix::of(p, X)?, p.layout(X).len());
        let vec = vector_len(x.widest_vector(), |vec| len.is_multiple_of(vec) && x.starts_aligned(vec));
        let source =
            Source::portable("rescale.cu").dtype("T", x.dtype).number("THREADS", THREADS).number("VEC", vec);
        let vectors = len / vec;
        let blocks = vectors.div_ceil(THREADS).min(RESIDENT_BLOCKS * arch.multiprocessors);
        Ok(Recipe::of(source, &[Launch::new("rescale", blocks, THREADS)], move |args| {
            fields! { x: args.address(X), factor: args.address(FACTOR), vectors }
        }))
    })]
}
