//! The ops. Each has a builder, re-exported here, and a module with its slots for backends.
//!
//! A builder's `new` takes the required arguments, inputs first, and its methods set the optional ones.
//! `T` is the dtype of the data: f32, f16 or bf16. Sums and intermediate values are f32 unless an op says
//! otherwise, and results are rounded to nearest, ties to even. The same call on the same device gives
//! the same bits every time. Empty tensors are valid everywhere.

/// Declares the enum of a choice, with each variant's name in text. The first is the default.
macro_rules! choices {
    ($(#[$doc:meta])* pub enum $name:ident {
        $(#[$first_doc:meta])* $first:ident = $first_text:literal,
        $($(#[$later_doc:meta])* $later:ident = $later_text:literal,)*
    }) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $(#[$first_doc])*
            #[default]
            $first,
            $($(#[$later_doc])* $later,)*
        }

        impl $name {
            #[doc(hidden)]
            pub const NAMES: &[&str] = &[$first_text, $($later_text),*];

            /// For backends: the choice that a problem holds in `slot`.
            pub fn of(problem: &$crate::backend::Problem, slot: $crate::backend::Slot) -> Self {
                [Self::$first, $(Self::$later),*][problem.integer(slot) as usize]
            }
        }
    };
}

mod activation;
mod adamw_config;
pub(crate) mod divergence;
pub mod families;
mod lamb_config;
mod mx_rounding;
mod noise;
mod norm_formulas;
mod optimizer_rules;
pub(crate) mod rules;

pub mod adamw;
pub mod add;
pub mod add_layer_norm;
pub mod add_layer_norm_backward;
pub mod add_rms_norm;
pub mod add_rms_norm_backward;
pub mod argmax;
pub mod attention;
pub mod attention_backward;
pub mod batched_gemm;
pub mod cached_attention;
pub mod column_sum;
pub mod copy;
pub mod cross_entropy;
pub mod dropout_add;
pub mod dyt;
pub mod dyt_backward;
pub mod embedding;
pub mod embedding_backward;
pub mod expert_routing;
pub mod experts;
pub mod experts_backward;
pub mod fill;
pub mod fp6_dequantize;
pub mod fp6_experts;
pub mod fp6_gemm;
pub mod fp6_grouped_gemm;
pub mod fp6_pack;
pub mod fp6_quantize;
pub mod fp6_unpack;
pub mod fp8;
pub mod fp8_dequantize;
pub mod fp8_quantize;
pub mod gated_activation;
pub mod gated_activation_backward;
pub mod gated_activation_fp8;
pub mod gated_activation_fp8_backward;
pub mod gated_rms_norm;
pub mod gated_rms_norm_backward;
pub mod gather_sum;
pub mod geglu;
pub mod geglu_backward;
pub mod gelu;
pub mod gelu_backward;
pub mod gemm;
pub mod grad_norm;
pub mod group_norm;
pub mod group_norm_backward;
pub mod grouped_gemm;
pub mod grouped_outer;
pub mod jsd;
pub mod kept_rows;
pub mod kl_div;
pub mod kv_append;
pub mod lamb;
pub mod layer_norm;
pub mod layer_norm_backward;
pub mod linear;
pub mod linear_cross_entropy;
pub mod linear_jsd;
pub mod linear_log_probs;
pub mod linear_log_probs_backward;
pub mod multiply;
pub mod multiply_backward;
pub mod poly_norm;
pub mod poly_norm_backward;
pub mod rescale;
pub mod rms_norm;
pub mod rms_norm_backward;
pub mod rope;
pub mod sample;
pub mod softmax;
pub mod softmax_backward;
pub mod squared_relu;
pub mod squared_relu_backward;
pub mod swiglu;
pub mod swiglu_backward;
pub mod top_k;
pub mod tvd;

pub use activation::Activation;
pub use adamw::{AdamW, AdamWConfig};
pub use add::Add;
pub use add_layer_norm::AddLayerNorm;
pub use add_layer_norm_backward::AddLayerNormBackward;
pub use add_rms_norm::AddRmsNorm;
pub use add_rms_norm_backward::AddRmsNormBackward;
pub use argmax::Argmax;
pub use attention::Attention;
pub use attention_backward::AttentionBackward;
pub use batched_gemm::BatchedGemm;
pub use cached_attention::CachedAttention;
pub use column_sum::ColumnSum;
pub use copy::CopyInto;
pub use cross_entropy::{CrossEntropy, Reduction};
pub use dropout_add::DropoutAdd;
pub use dyt::Dyt;
pub use dyt_backward::DytBackward;
pub use embedding::Embedding;
pub use embedding_backward::EmbeddingBackward;
pub use expert_routing::ExpertRouting;
pub use experts::{Experts, GateLayout};
pub use experts_backward::ExpertsBackward;
pub use fill::Fill;
pub use fp6_dequantize::Fp6Dequantize;
pub use fp6_experts::Fp6Experts;
pub use fp6_gemm::Fp6Gemm;
pub use fp6_grouped_gemm::Fp6GroupedGemm;
pub use fp6_pack::Fp6Pack;
pub use fp6_quantize::{Fp6Quantize, ScaleRule};
pub use fp6_unpack::Fp6Unpack;
pub use fp8_dequantize::Fp8Dequantize;
pub use fp8_quantize::Fp8Quantize;
pub use gated_activation::GatedActivation;
pub use gated_activation_backward::GatedActivationBackward;
pub use gated_activation_fp8::GatedActivationFp8;
pub use gated_activation_fp8_backward::GatedActivationFp8Backward;
pub use gated_rms_norm::GatedRmsNorm;
pub use gated_rms_norm_backward::GatedRmsNormBackward;
pub use gather_sum::GatherSum;
pub use geglu::{Approximate, Geglu};
pub use geglu_backward::GegluBackward;
pub use gelu::Gelu;
pub use gelu_backward::GeluBackward;
pub use gemm::Gemm;
pub use grad_norm::GradNorm;
pub use group_norm::GroupNorm;
pub use group_norm_backward::GroupNormBackward;
pub use grouped_gemm::GroupedGemm;
pub use grouped_outer::GroupedOuter;
pub use jsd::Jsd;
pub use kept_rows::KeptRows;
pub use kl_div::{KlDiv, KlReduction};
pub use kv_append::KvAppend;
pub use lamb::{BiasCorrection, Lamb, LambConfig};
pub use layer_norm::LayerNorm;
pub use layer_norm_backward::LayerNormBackward;
pub use linear::Linear;
pub use linear_cross_entropy::LinearCrossEntropy;
pub use linear_jsd::LinearJsd;
pub use linear_log_probs::LinearLogProbs;
pub use linear_log_probs_backward::LinearLogProbsBackward;
pub use multiply::Multiply;
pub use multiply_backward::MultiplyBackward;
pub use mx_rounding::ActivationFormat;
pub use noise::rounding_noise;
pub use poly_norm::PolyNorm;
pub use poly_norm_backward::PolyNormBackward;
pub use rescale::Rescale;
pub use rms_norm::{Casting, RmsNorm};
pub use rms_norm_backward::RmsNormBackward;
pub use rope::Rope;
pub use sample::Sample;
pub use softmax::Softmax;
pub use softmax_backward::SoftmaxBackward;
pub use squared_relu::SquaredRelu;
pub use squared_relu_backward::SquaredReluBackward;
pub use swiglu::Swiglu;
pub use swiglu_backward::SwigluBackward;
pub use top_k::TopK;
pub use tvd::Tvd;

use crate::backend::OpDef;

/// Every op.
pub static ALL: &[&OpDef] = &[
    &rms_norm::OP,
    &rms_norm_backward::OP,
    &layer_norm::OP,
    &layer_norm_backward::OP,
    &add_rms_norm::OP,
    &add_rms_norm_backward::OP,
    &add_layer_norm::OP,
    &add_layer_norm_backward::OP,
    &group_norm::OP,
    &group_norm_backward::OP,
    &gated_rms_norm::OP,
    &gated_rms_norm_backward::OP,
    &swiglu::OP,
    &swiglu_backward::OP,
    &geglu::OP,
    &geglu_backward::OP,
    &gated_activation::OP,
    &gated_activation_backward::OP,
    &rope::OP,
    &attention::OP,
    &attention_backward::OP,
    &kv_append::OP,
    &cached_attention::OP,
    &argmax::OP,
    &top_k::OP,
    &sample::OP,
    &softmax::OP,
    &softmax_backward::OP,
    &cross_entropy::OP,
    &linear_cross_entropy::OP,
    &linear_log_probs::OP,
    &linear_log_probs_backward::OP,
    &linear_jsd::OP,
    &kl_div::OP,
    &jsd::OP,
    &tvd::OP,
    &dyt::OP,
    &dyt_backward::OP,
    &poly_norm::OP,
    &poly_norm_backward::OP,
    &add::OP,
    &dropout_add::OP,
    &column_sum::OP,
    &rescale::OP,
    &multiply::OP,
    &multiply_backward::OP,
    &gelu::OP,
    &gelu_backward::OP,
    &squared_relu::OP,
    &squared_relu_backward::OP,
    &lamb::OP,
    &adamw::OP,
    &grad_norm::OP,
    &fp6_quantize::OP,
    &fp6_pack::OP,
    &fp6_unpack::OP,
    &fp6_dequantize::OP,
    &fp6_gemm::OP,
    &fp8_quantize::OP,
    &fp8_dequantize::OP,
    &gated_activation_fp8::OP,
    &gated_activation_fp8_backward::OP,
    &gemm::OP,
    &batched_gemm::OP,
    &linear::OP,
    &experts::OP,
    &experts_backward::OP,
    &expert_routing::OP,
    &grouped_gemm::OP,
    &grouped_outer::OP,
    &gather_sum::OP,
    &fp6_experts::OP,
    &fp6_grouped_gemm::OP,
    &embedding::OP,
    &embedding_backward::OP,
    &kept_rows::OP,
    &copy::OP,
    &fill::OP,
];
