//! Copies, casts and lookups.

use kernary::DType::{self, Bf16, F32};
use kernary::Result;
use kernary::ops::{CopyInto, Embedding, EmbeddingBackward};

use super::activations::ACTIVATIONS;
use super::{Benchmark, NATIVE, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

/// Its last default shape measures the bandwidth that other problems are held against.
pub const COPY: Benchmark = Benchmark::new("copy", &BUFFERS, [Bf16; 2], copy);

pub const ALL: &[Benchmark] = &[
    COPY,
    Benchmark::new("cast.f32_to_bf16", &ACTIVATIONS, [F32; 2], |w| cast(w, Bf16)),
    Benchmark::new("cast.bf16_to_f32", &ACTIVATIONS, [Bf16; 2], |w| cast(w, F32)),
    Benchmark::new("embedding.fwd", &TABLES, NATIVE, embedding),
    Benchmark::new("embedding.bwd", &TABLES, NATIVE, embedding_backward),
];

const BUFFERS: Shapes = Shapes {
    forms: &["{size}MiB"],
    accelerator: &[&["16MiB", "64MiB", "128MiB", "2048MiB"]],
    cpu: &[&["16MiB", "128MiB"]],
};
const TABLES: Shapes = Shapes {
    forms: &["{tokens}x{width}x{entries}"],
    accelerator: &[&["8192x4096x128256", "8192x2048x49155"]],
    cpu: &[&["2048x768x32000"]],
};

fn copy(w: &mut Workload<'_>) -> Result<Cost> {
    let [mib] = w.dims();
    let shape = [mib.saturating_mul(1 << 20) / w.dtype.size()];
    let bytes = 2.0 * w.bytes(&shape);
    w.repeat(rotation(bytes), |w, _| {
        let (src, dst) = (w.input(&shape)?, w.output(&shape)?);
        w.call(CopyInto::new(src, dst))
    })?;
    moves(bytes)
}

fn cast(w: &mut Workload<'_>, to: DType) -> Result<Cost> {
    let shape = w.dims::<2>();
    let mut dst = w.zeros(to, &shape)?;
    w.repeat(rotation(w.bytes(&shape)), |w, _| {
        let src = w.input(&shape)?;
        w.call(CopyInto::new(src, dst.view_mut()))
    })?;
    moves(w.bytes(&shape) + dst.layout().span_bytes() as f64)
}

fn embedding(w: &mut Workload<'_>) -> Result<Cost> {
    let [tokens, width, entries] = w.dims();
    let (table, mut y) = (w.input(&[entries, width])?, w.output(&[tokens, width])?);
    let bytes = w.bytes(&[tokens, width]);
    w.repeat(rotation(bytes), |w, _| {
        let indices = w.indices(tokens, entries)?;
        w.call(Embedding::new(table, indices, y.view_mut()))
    })?;
    moves(2.0 * bytes)
}

fn embedding_backward(w: &mut Workload<'_>) -> Result<Cost> {
    let [tokens, width, entries] = w.dims();
    let mut dtable = w.output(&[entries, width])?;
    let bytes = w.bytes(&[tokens, width]) + w.bytes(&[entries, width]);
    w.repeat(rotation(bytes), |w, _| {
        let (dy, indices) = (w.input(&[tokens, width])?, w.indices(tokens, entries)?);
        w.call(EmbeddingBackward::new(dy, indices, dtable.view_mut()))
    })?;
    moves(bytes)
}
