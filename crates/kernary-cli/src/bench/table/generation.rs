//! Attention, and the picking of tokens.

use kernary::DType::{F32, I32};
use kernary::ops::{Argmax, Attention, AttentionBackward, CachedAttention, Sample, TopK};
use kernary::{Result, View, ViewMut};

use super::{Benchmark, NATIVE, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("attention.fwd", &SEQUENCES, NATIVE, |w| attention(w, false)).multiplying(),
    Benchmark::new("attention.fwd+bwd", &SEQUENCES, NATIVE, |w| attention(w, true)).multiplying(),
    Benchmark::new("cached_attention", &CACHES, NATIVE, decode),
    Benchmark::new("argmax", &LOGITS, NATIVE, argmax),
    Benchmark::new("top_k.50", &LOGITS, NATIVE, top_k),
    Benchmark::new("sample.top_p", &LOGITS, NATIVE, sample),
];

const SEQUENCES: Shapes = Shapes {
    forms: &["{batch}x{seq}x{heads}x{kv_heads}x{dim}"],
    accelerator: &[&["4x2048x32x8x64", "2x2048x32x8x128", "1x8192x32x8x128"]],
    cpu: &[&["1x1024x8x2x64"]],
};
const CACHES: Shapes = Shapes {
    accelerator: &[&["1x512x32x8x128", "1x32768x32x8x128", "16x8192x32x8x128"]],
    cpu: &[&["1x4096x8x2x64"]],
    ..SEQUENCES
};
const LOGITS: Shapes =
    Shapes { forms: &["{rows}x{vocab}"], accelerator: &[&["1x128256", "256x128256"]], cpu: &[&["1x128256"]] };

/// Causal, with tensors that lie as batch, seq, heads, dim.
fn attention(w: &mut Workload<'_>, trains: bool) -> Result<Cost> {
    let [batch, seq, heads, kv_heads, dim] = w.dims();
    let shapes = [heads, kv_heads, kv_heads, heads].map(|heads| [batch, seq, heads, dim]);
    let [q, k, v, dy] = shapes.map(|shape| -> Result<View<'_>> { w.input(&shape)?.transpose(1, 2) });
    let [dq, dk, dv, y] = shapes.map(|shape| -> Result<ViewMut<'_>> { w.output(&shape)?.transpose(1, 2) });
    let ([q, k, v, dy], [mut dq, mut dk, mut dv, mut y]) = ([q?, k?, v?, dy?], [dq?, dk?, dv?, y?]);
    let mut lse = w.zeros(F32, &[batch, heads, seq])?;
    w.repeat(4, |w, _| {
        w.call(Attention::new(q, k, v, y.view_mut()).lse(lse.view_mut()).causal(true))?;
        if !trains {
            return Ok(());
        }
        let [dq, dk, dv] = [&mut dq, &mut dk, &mut dv].map(ViewMut::view_mut);
        w.call(AttentionBackward::new(q, k, v, y.view(), lse.view(), dy, dq, dk, dv).causal(true))
    })?;
    let (products, passes) = if trains { (7.0, 3.0) } else { (2.0, 1.0) };
    let bytes = passes * shapes.iter().map(|shape| w.bytes(shape)).sum::<f64>();
    Ok(Cost { bytes, flops: products * (batch * heads * dim) as f64 * (seq as f64).powi(2) })
}

/// One token, which fills the cache.
fn decode(w: &mut Workload<'_>) -> Result<Cost> {
    let [batch, seq, heads, kv_heads, dim] = w.dims();
    let (q, new, angles) =
        (w.input(&[batch, heads, 1, dim])?, w.input(&[batch, kv_heads, 1, dim])?, w.input(&[seq, dim / 2])?);
    let (mut y, lengths, cache) =
        (w.output(q.shape())?, w.tensor(I32, &[batch])?, [batch, kv_heads, seq, dim]);
    lengths.device().clone().write(&mut *lengths, &vec![seq as i32 - 1; batch])?;
    w.repeat(rotation(2.0 * w.bytes(&cache)), |w, _| {
        let (k_cache, v_cache) = (w.random(w.dtype, &cache)?, w.random(w.dtype, &cache)?);
        w.call(
            CachedAttention::new(q, new, new, &*lengths, k_cache, v_cache, y.view_mut())
                .cos(angles)
                .sin(angles),
        )
    })?;
    moves(2.0 * w.bytes(&cache))
}

/// Repeats a call on logits, which gets `columns` of i32 for each row, or with none one.
fn on_logits<'a>(
    w: &mut Workload<'a>,
    columns: &[usize],
    mut call: impl FnMut(&mut Workload<'a>, View<'a>, ViewMut<'_>) -> Result<()>,
) -> Result<Cost> {
    let shape = w.dims::<2>();
    let mut picked = w.zeros(I32, &[&shape[..1], columns].concat())?;
    w.repeat(rotation(w.bytes(&shape)), |w, _| {
        let logits = w.input(&shape)?;
        call(w, logits, picked.view_mut())
    })?;
    moves(w.bytes(&shape))
}

fn argmax(w: &mut Workload<'_>) -> Result<Cost> {
    on_logits(w, &[], |w, x, indices| w.call(Argmax::new(x, indices)))
}

fn top_k(w: &mut Workload<'_>) -> Result<Cost> {
    let k = w.dims::<2>()[1].min(50);
    on_logits(w, &[k], |w, x, indices| w.call(TopK::new(x, indices)))
}

fn sample(w: &mut Workload<'_>) -> Result<Cost> {
    let mut counters = w.zeros(I32, &w.dims::<2>()[..1])?;
    on_logits(w, &[], |w, logits, tokens| w.call(Sample::new(logits, counters.view_mut(), tokens).top_p(0.9)))
}
