//! The ops. Each has a builder, re-exported here, and a module with its slots for backends.
//!
//! A builder's `new` takes the required arguments, inputs first, and its methods set the optional ones.
//! `T` is the dtype of the data: f32, f16 or bf16. Sums and intermediate values are f32 unless an op says
//! otherwise, and results are rounded to nearest, ties to even. The same call on the same device gives
//! the same bits every time. Empty tensors are valid everywhere.

/// Declares a builder: a typed wrapper around a [`Call`](crate::Call).
macro_rules! builder {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Debug)]
        #[must_use = "a call does nothing until a device runs it"]
        pub struct $name<'a>(pub(crate) $crate::Call<'a>);

        impl<'a> From<$name<'a>> for $crate::Call<'a> {
            fn from(builder: $name<'a>) -> Self {
                builder.0
            }
        }
    };
}

mod lamb_config;
mod rules;

pub mod copy;
pub mod cross_entropy;
pub mod embedding;
pub mod embedding_backward;
pub mod fp6_gemm;
pub mod fp6_pack;
pub mod fp6_quantize;
pub mod fp6_unpack;
pub mod gemm;
pub mod grad_norm;
pub mod lamb;
pub mod layer_norm;
pub mod layer_norm_backward;
pub mod rms_norm;
pub mod rms_norm_backward;
pub mod swiglu;
pub mod swiglu_backward;

pub use copy::CopyInto;
pub use cross_entropy::{CrossEntropy, Reduction};
pub use embedding::Embedding;
pub use embedding_backward::EmbeddingBackward;
pub use fp6_gemm::Fp6Gemm;
pub use fp6_pack::Fp6Pack;
pub use fp6_quantize::Fp6Quantize;
pub use fp6_unpack::Fp6Unpack;
pub use gemm::Gemm;
pub use grad_norm::GradNorm;
pub use lamb::{BiasCorrection, Lamb, LambConfig};
pub use layer_norm::LayerNorm;
pub use layer_norm_backward::LayerNormBackward;
pub use rms_norm::{Casting, RmsNorm};
pub use rms_norm_backward::RmsNormBackward;
pub use swiglu::Swiglu;
pub use swiglu_backward::SwigluBackward;

use crate::backend::OpDef;

/// Every op.
pub static ALL: &[&OpDef] = &[
    &rms_norm::OP,
    &rms_norm_backward::OP,
    &layer_norm::OP,
    &layer_norm_backward::OP,
    &swiglu::OP,
    &swiglu_backward::OP,
    &cross_entropy::OP,
    &lamb::OP,
    &grad_norm::OP,
    &fp6_quantize::OP,
    &fp6_pack::OP,
    &fp6_unpack::OP,
    &fp6_gemm::OP,
    &gemm::OP,
    &embedding::OP,
    &embedding_backward::OP,
    &copy::OP,
];
