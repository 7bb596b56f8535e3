//! Optimizer steps and the gradient norm.

use kernary::DType::{Bf16, F32, I64};
use kernary::ops::{AdamW, GradNorm, Lamb, LambConfig};
use kernary::{Error, Result, Tensor};

use super::{Benchmark, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, sets_beyond_cache};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("lamb", &MODELS, [F32; 2], |w| step(w, Rule::Lamb)),
    Benchmark::new("lamb.bf16", &MODELS, [Bf16; 2], |w| step(w, Rule::Lamb)),
    Benchmark::new("lamb.guarded", &MODELS, [F32; 2], |w| step(w, Rule::GuardedLamb)),
    Benchmark::new("adamw", &MODELS, [F32; 2], |w| step(w, Rule::AdamW)),
    Benchmark::new("adamw.bf16", &MODELS, [Bf16; 2], |w| step(w, Rule::AdamW)),
    Benchmark::new("grad_norm", &MODELS, [F32; 2], grad_norm),
];

const MODELS: Shapes = Shapes {
    forms: &["{tensors}x{elements}", "bert-large"],
    accelerator: &[&["bert-large", "1x268435456", "2000x4096"]],
    cpu: &[&["30x1000000", "2000x4096"]],
};

const MAX_TENSORS: usize = 100_000;
const SEED: u64 = 1;

#[derive(Clone, Copy)]
enum Rule {
    Lamb,
    /// With clipping and skipping, which first need the gradients' norm.
    GuardedLamb,
    AdamW,
}

/// The number of elements in each tensor of a model.
fn parameter_sizes(w: &Workload<'_>) -> Result<Vec<usize>> {
    match w.try_dims() {
        Some([tensors @ ..=MAX_TENSORS, elements]) => Ok(vec![elements; tensors]),
        Some([tensors, _]) => Err(Error::invalid(
            "bench",
            format!("the shape has {tensors} tensors, but the limit is {MAX_TENSORS}"),
        )),
        None => Ok(bert_large_sizes()),
    }
}

fn bert_large_sizes() -> Vec<usize> {
    let h = 1024;
    let layer = [[h * h, h].repeat(4), vec![h, h, 4 * h * h, 4 * h, 4 * h * h, h, h, h]].concat();
    [vec![30522 * h, 512 * h, 2 * h, h, h], layer.repeat(24), vec![h * h, h]].concat()
}

/// Everything is in the workload's dtype, and bf16 is rounded stochastically.
fn step(w: &mut Workload<'_>, rule: Rule) -> Result<Cost> {
    let (mut params, mut grads, mut m, mut v) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    let sizes = parameter_sizes(w)?;
    for &size in &sizes {
        params.push(w.random(w.dtype, &[size]).map(Tensor::view_mut)?);
        grads.push(w.input(&[size])?);
        m.push(w.output(&[size])?);
        v.push(w.output(&[size])?);
    }
    let (step, stochastic) = (w.zeros(I64, &[])?, w.dtype == Bf16);
    let config = LambConfig::deepspeed().weight_decay(0.01);
    match rule {
        Rule::Lamb => {
            let call = Lamb::new(params, grads, m, v, step).config(&config);
            w.call(if stochastic { call.stochastic_rounding(SEED) } else { call })?;
        }
        Rule::GuardedLamb => {
            let mut norm = w.zeros(F32, &[])?;
            w.call(GradNorm::new(grads.clone(), norm.view_mut()))?;
            let call = Lamb::new(params, grads, m, v, step).config(&config.max_grad_norm(Some(1.0)));
            w.call(call.grad_norm(norm.view()).skip_non_finite(true))?;
        }
        Rule::AdamW => {
            let call = AdamW::new(params, grads, m, v, step);
            w.call(if stochastic { call.stochastic_rounding(SEED) } else { call })?;
        }
    }
    // Four reads and three writes, and a read for the norm. A LAMB kernel that takes two passes moves three more.
    moves(if matches!(rule, Rule::GuardedLamb) { 8.0 } else { 7.0 } * w.bytes(&[sizes.iter().sum()]))
}

fn grad_norm(w: &mut Workload<'_>) -> Result<Cost> {
    let sizes = parameter_sizes(w)?;
    let bytes = sizes.iter().map(|&size| w.bytes(&[size])).sum();
    let mut norm = w.zeros(F32, &[])?;
    w.repeat(sets_beyond_cache(bytes).min(MAX_TENSORS / sizes.len()), |w, _| {
        let grads = sizes.iter().map(|&size| w.input(&[size])).collect::<Result<Vec<_>>>()?;
        w.call(GradNorm::new(grads, norm.view_mut()))
    })?;
    moves(bytes)
}

#[cfg(test)]
mod tests {
    #[test]
    fn bert_large_has_its_published_size() {
        assert_eq!(super::bert_large_sizes().iter().sum::<usize>(), 335_141_888);
    }
}
