//! Losses, each with its gradients.

use kernary::DType::{F16, F32};
use kernary::ops::{
    CrossEntropy, Jsd, KlDiv, LinearCrossEntropy, LinearJsd, LinearLogProbs, LinearLogProbsBackward,
};
use kernary::{Result, View};

use super::{Benchmark, NATIVE, log_probability, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation, sets_beyond_cache};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("cross_entropy.loss+grad", &LOGITS, NATIVE, cross_entropy),
    Benchmark::new("linear_cross_entropy.loss+grad", &HEADS, NATIVE, |w| linear(w, false)).multiplying(),
    Benchmark::new("linear_cross_entropy.half_masked", &HEADS, NATIVE, |w| linear(w, true)).multiplying(),
    Benchmark::new("linear_cross_entropy.f16", &HEADS, [F16; 2], |w| linear(w, false)).multiplying(),
    Benchmark::new("linear_log_probs.fwd", &HEADS, NATIVE, |w| log_probs(w, false)).multiplying(),
    Benchmark::new("linear_log_probs.bwd", &HEADS, NATIVE, |w| log_probs(w, true)).multiplying(),
    Benchmark::new("linear_jsd.loss+grad", &HEADS, NATIVE, linear_jsd).multiplying(),
    Benchmark::new("kl_div.loss+grad", &DISTRIBUTIONS, NATIVE, |w| divergence(w, Divergence::Kl)),
    Benchmark::new("jsd.loss+grad", &DISTRIBUTIONS, NATIVE, |w| divergence(w, Divergence::Js)),
];

const LOGITS: Shapes = Shapes {
    forms: &["{rows}x{classes}"],
    accelerator: &[&["16384x32000", "8192x50257", "8192x128256", "4096x262144"]],
    cpu: &[&["512x32000", "128x128256"]],
};
const HEADS: Shapes = Shapes {
    forms: &["{tokens}x{hidden}x{classes}"],
    accelerator: &[&["8192x4096x128256", "8192x2304x256000", "16384x576x49152", "8192x2048x49155"]],
    cpu: &[&["512x256x32000"]],
};
pub const DISTRIBUTIONS: Shapes =
    Shapes { forms: &["{rows}x{classes}"], accelerator: &[&["8192x32000"]], cpu: &[&["256x32000"]] };

const IGNORED: i64 = -100;

fn cross_entropy(w: &mut Workload<'_>) -> Result<Cost> {
    let shape @ [rows, classes] = w.dims();
    let bytes = w.bytes(&shape);
    let (mut dlogits, mut loss) = (w.output(&shape)?, w.zeros(F32, &[])?);
    // One set at the peers' shapes, each of which dwarfs the cache.
    let logits = (0..sets_beyond_cache(bytes)).map(|_| w.input(&shape)).collect::<Result<Vec<_>>>()?;
    let labels = w.indices(rows, classes)?;
    w.repeat(rotation(bytes), |w, set| {
        let call = CrossEntropy::new(logits[set % logits.len()], labels, loss.view_mut());
        w.call(call.dlogits(dlogits.view_mut()))
    })?;
    moves(2.0 * bytes)
}

/// Hidden states and an output layer. One set will do, as the peers have: the logits flush the cache.
fn layer<'a>(w: &mut Workload<'a>) -> Result<[View<'a>; 2]> {
    let [tokens, hidden, classes] = w.dims();
    let std = 2.0 / (hidden as f32).sqrt();
    Ok([w.input(&[tokens, hidden])?, w.input_from(&w.distribution(|z| std * z)?, &[classes, hidden])?])
}

/// So many `products` of the logits' size, which move hidden states and an output layer `layers` times.
fn multiplies(w: &Workload<'_>, products: f64, layers: f64) -> Result<Cost> {
    let [tokens, hidden, classes] = w.dims();
    let flops = products * 2.0 * tokens as f64 * hidden as f64 * classes as f64;
    Ok(Cost { bytes: layers * w.bytes(&[tokens + classes, hidden]), flops })
}

fn log_probs(w: &mut Workload<'_>, is_backward: bool) -> Result<Cost> {
    let ([tokens, hidden, classes], [x, weight]) = (w.dims(), layer(w)?);
    let labels = w.indices(tokens, classes)?;
    if is_backward {
        let call = LinearLogProbsBackward::new(x, weight, labels, &*w.random(F32, &[tokens])?);
        let call = call.dx(w.output(&[tokens, hidden])?).dweight(w.output(&[classes, hidden])?);
        w.call(call)?;
        return multiplies(w, 3.0, 2.0);
    }
    let mut score = || w.zeros(F32, &[tokens]);
    let call = LinearLogProbs::new(x, weight, labels, score()?).entropy(score()?).top_token(score()?);
    let call = call.mean_logit(score()?).log_collision(score()?);
    w.call(call)?;
    multiplies(w, 1.0, 1.0)
}

fn linear_jsd(w: &mut Workload<'_>) -> Result<Cost> {
    let ([tokens, hidden, classes], [x, weight], [teacher_x, teacher_weight]) =
        (w.dims(), layer(w)?, layer(w)?);
    let call = LinearJsd::new(x, weight, teacher_x, teacher_weight, w.zeros(F32, &[tokens])?);
    let call = call.dx(w.output(&[tokens, hidden])?).dweight(w.output(&[classes, hidden])?);
    w.call(call)?;
    multiplies(w, 4.0, 3.0)
}

fn linear(w: &mut Workload<'_>, half_masked: bool) -> Result<Cost> {
    let [tokens, hidden, classes] = w.dims();
    let (x_shape, weight_shape) = ([tokens, hidden], [classes, hidden]);
    let [x, weight] = layer(w)?;
    let labels = w.indices_with(tokens, classes, |labels| {
        if half_masked {
            labels.iter_mut().skip(1).step_by(2).for_each(|label| *label = IGNORED);
        }
    })?;
    let call = LinearCrossEntropy::new(x, weight, labels, w.zeros(F32, &[])?);
    let call = call.dx(w.output(&x_shape)?).dweight(w.output(&weight_shape)?);
    let kept = if half_masked { tokens.div_ceil(2) } else { tokens };
    w.call(if half_masked { call.max_kept_rows(kept) } else { call })?;
    // Three products, over the kept rows alone.
    let flops = 6.0 * kept as f64 * hidden as f64 * classes as f64;
    Ok(Cost { bytes: w.bytes(&[kept + tokens, hidden]) + 2.0 * w.bytes(&weight_shape), flops })
}

#[derive(Clone, Copy, PartialEq)]
enum Divergence {
    Kl,
    Js,
}

fn divergence(w: &mut Workload<'_>, kind: Divergence) -> Result<Cost> {
    let shape @ [_, classes] = w.dims();
    let (mut dx, mut loss, log_p) = (w.output(&shape)?, w.zeros(F32, &[])?, log_probability(classes));
    let student = w.distribution(log_p)?;
    let teacher = w.distribution(|z| if kind == Divergence::Kl { log_p(z).exp() } else { log_p(z) })?;
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let (x, target) = (w.input_from(&student, &shape)?, w.input_from(&teacher, &shape)?);
        match kind {
            Divergence::Kl => w.call(KlDiv::new(x, target, loss.view_mut()).dx(dx.view_mut())),
            Divergence::Js => w.call(Jsd::new(x, target, loss.view_mut()).dx(dx.view_mut())),
        }
    })?;
    moves(3.0 * w.bytes(&shape))
}
