//! Gated activations and softmax.

use kernary::Result;
use kernary::ops::{Approximate, Geglu, GegluBackward, Softmax, SoftmaxBackward, Swiglu, SwigluBackward};

use self::Gate::{Gelu, Silu};
use super::{Benchmark, NATIVE, log_probability, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("swiglu.fwd", &ACTIVATIONS, NATIVE, |w| swiglu(w, false)),
    Benchmark::new("swiglu.fwd+bwd", &ACTIVATIONS, NATIVE, |w| swiglu(w, true)),
    Benchmark::new("swiglu.halves.fwd", &ACTIVATIONS, NATIVE, |w| halves(w, Silu)),
    Benchmark::new("swiglu.halves.bwd", &ACTIVATIONS, NATIVE, |w| halves_backward(w, Silu)),
    Benchmark::new("geglu.fwd", &ACTIVATIONS, NATIVE, |w| halves(w, EXACT)),
    Benchmark::new("geglu.bwd", &ACTIVATIONS, NATIVE, |w| halves_backward(w, EXACT)),
    Benchmark::new("geglu.tanh.fwd", &ACTIVATIONS, NATIVE, |w| halves(w, TANH)),
    Benchmark::new("geglu.tanh.bwd", &ACTIVATIONS, NATIVE, |w| halves_backward(w, TANH)),
    Benchmark::new("softmax.fwd", &SCORES, NATIVE, |w| softmax(w, false)),
    Benchmark::new("softmax.bwd", &SCORES, NATIVE, |w| softmax_backward(w, false)),
    Benchmark::new("log_softmax.fwd", &SCORES, NATIVE, |w| softmax(w, true)),
    Benchmark::new("log_softmax.bwd", &SCORES, NATIVE, |w| softmax_backward(w, true)),
];

pub const ACTIVATIONS: Shapes =
    Shapes { forms: &["{rows}x{cols}"], accelerator: &[&["8192x14336"]], cpu: &[&["512x14336"]] };
const SCORES: Shapes = Shapes {
    forms: &["{rows}x{cols}"],
    accelerator: &[&["8192x32000", "65536x2048"]],
    cpu: &[&["256x32000", "4096x2048"]],
};

#[derive(Clone, Copy)]
enum Gate {
    Silu,
    Gelu(Approximate),
}

const EXACT: Gate = Gelu(Approximate::None);
const TANH: Gate = Gelu(Approximate::Tanh);

fn swiglu(w: &mut Workload<'_>, backward: bool) -> Result<Cost> {
    let shape = w.dims::<2>();
    let (mut y, mut dgate, mut dup) = (w.output(&shape)?, w.output(&shape)?, w.output(&shape)?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let (gate, up) = (w.input(&shape)?, w.input(&shape)?);
        w.call(Swiglu::new(gate, up, y.view_mut()))?;
        if backward {
            let dy = w.input(&shape)?;
            w.call(SwigluBackward::new(gate, up, dy, dgate.view_mut(), dup.view_mut()))?;
        }
        Ok(())
    })?;
    moves(w.bytes(&shape) * if backward { 8.0 } else { 3.0 })
}

/// The shape is that of the result, so the input is twice as wide.
fn halves(w: &mut Workload<'_>, gate: Gate) -> Result<Cost> {
    let shape @ [rows, cols] = w.dims();
    let mut y = w.output(&shape)?;
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let gate_up = w.input(&[rows, 2 * cols])?;
        match gate {
            Silu => w.call(Swiglu::halves(gate_up, y.view_mut())),
            Gelu(form) => w.call(Geglu::halves(gate_up, y.view_mut()).approximate(form)),
        }
    })?;
    moves(3.0 * w.bytes(&shape))
}

fn halves_backward(w: &mut Workload<'_>, gate: Gate) -> Result<Cost> {
    let shape @ [rows, cols] = w.dims();
    let mut dgate_up = w.output(&[rows, 2 * cols])?;
    w.repeat(rotation(3.0 * w.bytes(&shape)), |w, _| {
        let (gate_up, dy) = (w.input(&[rows, 2 * cols])?, w.input(&shape)?);
        match gate {
            Silu => w.call(SwigluBackward::halves(gate_up, dy, dgate_up.view_mut())),
            Gelu(form) => w.call(GegluBackward::halves(gate_up, dy, dgate_up.view_mut()).approximate(form)),
        }
    })?;
    moves(5.0 * w.bytes(&shape))
}

fn softmax(w: &mut Workload<'_>, log: bool) -> Result<Cost> {
    let shape = w.dims::<2>();
    let mut y = w.output(&shape)?;
    w.repeat(rotation(w.bytes(&shape)), |w, _| {
        let x = w.input(&shape)?;
        w.call(Softmax::new(x, y.view_mut()).log(log))
    })?;
    moves(2.0 * w.bytes(&shape))
}

fn softmax_backward(w: &mut Workload<'_>, log: bool) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut dx, log_p) = (w.output(&shape)?, log_probability(cols));
    let result = w.distribution(|z| if log { log_p(z) } else { log_p(z).exp() })?;
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let (y, dy) = (w.input_from(&result, &shape)?, w.input(&shape)?);
        w.call(SoftmaxBackward::new(y, dy, dx.view_mut()).log(log))
    })?;
    moves(3.0 * w.bytes(&shape))
}
