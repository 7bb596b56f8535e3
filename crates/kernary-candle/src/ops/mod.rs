//! The differentiable ops. Each runs its forward op, then records a closure that runs its backward op.

mod cross_entropy;
mod layer_norm;
mod linear_cross_entropy;
mod rms_norm;
mod rope;
mod softmax;
mod swiglu;

pub use cross_entropy::CrossEntropy;
pub use layer_norm::LayerNorm;
pub use linear_cross_entropy::LinearCrossEntropy;
pub use rms_norm::RmsNorm;
pub use rope::Rope;
pub use softmax::{log_softmax, softmax};
pub use swiglu::{swiglu, swiglu_halves};
