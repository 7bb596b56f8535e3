//! The differentiable ops. Each runs its forward op, then records a closure that runs its backward op.

/// Methods that each set the field of their name, which may be an `Option` of the argument.
macro_rules! setters {
    ($($(#[$doc:meta])* $field:ident: $type:ty,)*) => {$(
        $(#[$doc])*
        pub fn $field(self, $field: $type) -> Self {
            Self { $field: $field.into(), ..self }
        }
    )*};
}

mod attention;
mod cross_entropy;
mod fp8_linear;
mod layer_norm;
mod linear_cross_entropy;
mod rms_norm;
mod rope;
mod softmax;
mod swiglu;

pub use attention::Attention;
pub use cross_entropy::CrossEntropy;
pub use fp8_linear::fp8_linear;
pub use layer_norm::LayerNorm;
pub use linear_cross_entropy::LinearCrossEntropy;
pub use rms_norm::RmsNorm;
pub use rope::Rope;
pub use softmax::{log_softmax, softmax};
pub use swiglu::{swiglu, swiglu_halves};
