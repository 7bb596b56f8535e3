//! Softmax.

use candle_core::{Result, Tensor};
use kernary::ops::{softmax as forward, softmax_backward as backward};

use crate::bridge::{Backend, Launch, record};

/// Softmax over the last dimension, where −∞ masks an element. See [`kernary::ops::Softmax`].
pub fn softmax(x: &Tensor) -> Result<Tensor> {
    apply(x, false)
}

/// The logarithm of [`softmax`].
pub fn log_softmax(x: &Tensor) -> Result<Tensor> {
    apply(x, true)
}

fn apply(x: &Tensor, log: bool) -> Result<Tensor> {
    let backend = Backend::of(forward::OP.name(), x.device())?;
    let y = backend.output_like(x)?;
    Launch::new(&forward::OP)
        .input(forward::X, x)
        .output(forward::Y, &y)
        .flag(forward::LOG, log)
        .run(&backend)?;

    record(backend, y, (x, None, None), move |backend, y, dy| {
        let dx = backend.output_like(y)?;
        (Launch::new(&backward::OP).input(backward::Y, y).input(backward::DY, dy))
            .output(backward::DX, &dx)
            .flag(backward::LOG, log)
            .run(backend)?;
        Ok([Some(dx), None, None])
    })
}
