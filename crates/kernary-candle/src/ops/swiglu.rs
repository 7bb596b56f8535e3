//! SwiGLU.

use candle_core::{D, Result, Tensor};
use kernary::ops::{swiglu as forward, swiglu_backward as backward};

use crate::bridge::{Backend, Launch, invalid, record};

/// `silu(gate) · up`, for two tensors of one shape. See [`kernary::ops::Swiglu`].
///
/// ```
/// use candle_core::{Device::Cpu, Tensor};
///
/// let (gate, up) = (Tensor::new(&[1f32], &Cpu)?, Tensor::new(&[2f32], &Cpu)?);
/// let y = kernary_candle::swiglu(&gate, &up)?.to_vec1::<f32>()?;
/// assert!((y[0] - 1.4621).abs() < 1e-4);
/// assert_eq!(kernary_candle::swiglu_halves(&Tensor::cat(&[gate, up], 0)?)?.to_vec1::<f32>()?, y);
/// # Ok::<(), candle_core::Error>(())
/// ```
pub fn swiglu(gate: &Tensor, up: &Tensor) -> Result<Tensor> {
    let saved = [gate.clone(), up.clone()];
    let (backend, y) = run_forward(&saved)?;
    record(backend, y, (gate, Some(up), None), move |backend, _, dy| {
        let inputs = [(backward::DGATE, Some(&saved[0])), (backward::DUP, Some(&saved[1]))];
        launch_backward(&saved, dy).gradients(backend, &inputs)
    })
}

/// [`swiglu`] of one tensor whose rows hold the gate first, as `candle_nn::ops::swiglu` takes it.
///
/// Its gradient is written in one piece, which splitting the tensor yourself would not allow.
pub fn swiglu_halves(gate_up: &Tensor) -> Result<Tensor> {
    let saved = gate_up.detach();
    let (backend, y) = run_forward(&halves(&saved)?)?;
    record(backend, y, (gate_up, None, None), move |backend, _, dy| {
        let dgate_up = backend.output_like(&saved)?;
        let (inputs, [dgate, dup]) = (halves(&saved)?, halves(&dgate_up)?);
        launch_backward(&inputs, dy)
            .output(backward::DGATE, &dgate)
            .output(backward::DUP, &dup)
            .run(backend)?;
        Ok([Some(dgate_up), None, None])
    })
}

fn halves(gate_up: &Tensor) -> Result<[Tensor; 2]> {
    let Some(width) = gate_up.dims().last().filter(|width| width.is_multiple_of(2)) else {
        let message = format!("`gate_up` has shape {:?}, but must have rows of even length", gate_up.dims());
        return Err(invalid(forward::OP.name(), message));
    };
    Ok([gate_up.narrow(D::Minus1, 0, width / 2)?, gate_up.narrow(D::Minus1, width / 2, width / 2)?])
}

fn run_forward([gate, up]: &[Tensor; 2]) -> Result<(Backend, Tensor)> {
    let backend = Backend::of(forward::OP.name(), gate.device())?;
    let launch = Launch::new(&forward::OP).input(forward::GATE, gate).input(forward::UP, up);
    launch.result(&backend, forward::Y).map(|y| (backend, y))
}

fn launch_backward<'t>([gate, up]: &'t [Tensor; 2], dy: &'t Tensor) -> Launch<'t> {
    Launch::new(&backward::OP).input(backward::GATE, gate).input(backward::UP, up).input(backward::DY, dy)
}
