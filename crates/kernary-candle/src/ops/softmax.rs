//! Softmax.

use candle_core::{Result, Tensor};
use kernary::ops::{softmax as forward, softmax_backward as backward};

use crate::bridge::{Backend, Launch, record};

/// Softmax over the last dimension, where −∞ masks an element. See [`kernary::ops::Softmax`].
///
/// ```
/// use candle_core::{Device::Cpu, Tensor};
///
/// let x = Tensor::new(&[3f32, 3., f32::NEG_INFINITY], &Cpu)?;
/// assert_eq!(kernary_candle::softmax(&x)?.to_vec1::<f32>()?, [0.5, 0.5, 0.]);
/// assert!((kernary_candle::log_softmax(&x)?.to_vec1::<f32>()?[0] - 0.5f32.ln()).abs() < 1e-6);
/// # Ok::<(), candle_core::Error>(())
/// ```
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
