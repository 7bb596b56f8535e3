#![doc = include_str!("candle.md")]
#![warn(missing_debug_implementations)]

mod bridge;
mod checkpoint;
mod fp6_linear;
mod ops;
pub mod optim;

pub use bridge::synchronize;
pub use checkpoint::load_tensors;
pub use fp6_linear::Fp6Linear;
/// The crate whose types appear in this one's functions.
pub use kernary;
pub use kernary::ops::{Casting, Reduction};
pub use ops::{
    Attention, CrossEntropy, LayerNorm, LinearCrossEntropy, RmsNorm, Rope, fp8_linear, log_softmax, softmax,
    swiglu, swiglu_halves,
};
