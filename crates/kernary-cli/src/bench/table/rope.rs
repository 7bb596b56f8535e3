//! Rotary position embedding.

use kernary::DType::F32;
use kernary::Result;
use kernary::ops::Rope;

use super::{Benchmark, NATIVE, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("rope.fwd", &HEADS, NATIVE, |w| rope(w, |call| call)),
    Benchmark::new("rope.bwd", &HEADS, NATIVE, |w| rope(w, |call| call.backward(true))),
    Benchmark::new("rope.lanes.fwd", &HEADS, NATIVE, |w| rope_by(w, true, |call| call)),
    Benchmark::new("rope.interleaved.fwd", &HEADS, NATIVE, |w| rope(w, |call| call.interleaved(true))),
    Benchmark::new("rope.interleaved.bwd", &HEADS, NATIVE, |w| {
        rope(w, |call| call.interleaved(true).backward(true))
    }),
];

const HEADS: Shapes = Shapes {
    forms: &["b{batch}s{seq}q{q_heads}k{k_heads}d{dim}"],
    accelerator: &[&["b8s4096q32k8d128"]],
    cpu: &[&["b2s1024q32k8d128"]],
};

fn rope(w: &mut Workload<'_>, options: fn(Rope<'_>) -> Rope<'_>) -> Result<Cost> {
    rope_by(w, false, options)
}

/// Memory is in the order that a projection leaves, `[batch, seq, heads, dim]`. The batch shares its tables: one f32 for each
/// pair, or `by_lane` as transformers makes them.
fn rope_by(w: &mut Workload<'_>, by_lane: bool, options: fn(Rope<'_>) -> Rope<'_>) -> Result<Cost> {
    let [batch, seq, q_heads, k_heads, dim] = w.dims();
    let [q_shape, k_shape] = [q_heads, k_heads].map(|heads| [batch, seq, heads, dim]);
    let (mut q_out, mut k_out) = (w.output(&q_shape)?.transpose(1, 2)?, w.output(&k_shape)?.transpose(1, 2)?);
    let (dtype, table) = if by_lane { (w.dtype, [1, seq, dim / 2 * 2]) } else { (F32, [1, seq, dim / 2]) };
    let (cos, sin) = (&*w.random(dtype, &table)?, &*w.random(dtype, &table)?);
    let bytes = w.bytes(&q_shape) + w.bytes(&k_shape);
    w.repeat(rotation(bytes), |w, _| {
        let (q, k) = (w.input(&q_shape)?.transpose(1, 2)?, w.input(&k_shape)?.transpose(1, 2)?);
        w.call(options(
            Rope::new(q, cos, sin, q_out.view_mut()).keys(k, k_out.view_mut()).lane_tables(by_lane),
        ))
    })?;
    moves(2.0 * (bytes + cos.layout().span_bytes() as f64))
}
