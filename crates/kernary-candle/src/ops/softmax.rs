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
    let y = Launch::new(&forward::OP)
        .input(forward::X, x)
        .flag(forward::LOG, log)
        .result(&backend, forward::Y)?;

    record(backend, y, (x, None, None), move |backend, y, dy| {
        let launch = Launch::new(&backward::OP).input(backward::Y, y).input(backward::DY, dy);
        Ok([Some(launch.flag(backward::LOG, log).result(backend, backward::DX)?), None, None])
    })
}
