//! Each op's cases and oracle. To add an op, add a file like `softmax.rs` and list it in [`ALL`].
//!
//! An oracle is the op's documented formula in [`Approx`](crate::approx::Approx), and shares no code with a
//! backend. Every variant that a GPU kernel picks costs a compile, so cases rotate through their options
//! instead of crossing them. Names that start with `pitfall` are faults that other libraries have shipped.

mod adamw;
mod add_norm;
pub(crate) mod attention;
pub(crate) mod batched_gemm;
mod by_rule;
mod copy;
mod cross_entropy;
mod divergence;
mod dyt;
mod elementwise;
mod embedding;
pub(crate) mod expert_routing;
pub(crate) mod experts;
mod fill;
mod fp6;
mod fp6_dequantize;
mod fp6_gemm;
pub(crate) mod fp6_grouped_gemm;
mod fp6_weight;
pub(crate) mod fp8;
mod gated;
mod gates;
mod gemm;
mod grad_norm;
mod group_norm;
pub(crate) mod grouped;
mod head;
mod kept_rows;
pub(crate) mod kv_cache;
mod lamb;
mod layer_norm;
mod linear;
mod linear_cross_entropy;
pub(crate) mod lowering;
mod mx;
mod optimizer;
mod poly_norm;
mod ranking;
mod rms_norm;
mod rope;
mod shapes;
mod softmax;
pub(crate) mod tempered_heads;

use kernary_core::backend::OpDef;

use crate::case::Case;
use crate::oracle::{Args, Expected};

pub(crate) struct OpSuite {
    pub(crate) op: &'static OpDef,
    pub(crate) cases: fn() -> Vec<Case>,
    pub(crate) oracle: fn(&Args<'_>) -> Expected,
}

pub(crate) static ALL: &[&OpSuite] = &[
    &rms_norm::FORWARD,
    &rms_norm::BACKWARD,
    &layer_norm::FORWARD,
    &layer_norm::BACKWARD,
    &add_norm::RMS_FORWARD,
    &add_norm::RMS_BACKWARD,
    &add_norm::LAYER_FORWARD,
    &add_norm::LAYER_BACKWARD,
    &group_norm::FORWARD,
    &group_norm::BACKWARD,
    &gates::NORM,
    &gates::NORM_BACKWARD,
    &gated::SWIGLU_FORWARD,
    &gated::SWIGLU_BACKWARD,
    &gated::GEGLU_FORWARD,
    &gated::GEGLU_BACKWARD,
    &gates::ACTIVATION,
    &gates::ACTIVATION_BACKWARD,
    &rope::SUITE,
    &attention::FORWARD,
    &attention::BACKWARD,
    &kv_cache::APPEND,
    &kv_cache::ATTEND,
    &ranking::ARGMAX,
    &ranking::TOP_K,
    &ranking::SAMPLE,
    &softmax::FORWARD,
    &softmax::BACKWARD,
    &cross_entropy::SUITE,
    &linear_cross_entropy::SUITE,
    &tempered_heads::LOG_PROBS,
    &tempered_heads::LOG_PROBS_BACKWARD,
    &tempered_heads::JSD,
    &divergence::KL,
    &divergence::JENSEN_SHANNON,
    &divergence::TOTAL_VARIATION,
    &dyt::FORWARD,
    &dyt::BACKWARD,
    &poly_norm::FORWARD,
    &poly_norm::BACKWARD,
    &elementwise::ADD,
    &elementwise::DROPOUT_ADD,
    &elementwise::COLUMN_SUM,
    &elementwise::RESCALE,
    &elementwise::MULTIPLY,
    &elementwise::MULTIPLY_BACKWARD,
    &elementwise::GELU,
    &elementwise::GELU_BACKWARD,
    &elementwise::SQUARED_RELU,
    &elementwise::SQUARED_RELU_BACKWARD,
    &lowering::SUITE,
    &lamb::SUITE,
    &adamw::SUITE,
    &grad_norm::SUITE,
    &fp6::QUANTIZE,
    &fp6::PACK,
    &fp6::UNPACK,
    &fp6_dequantize::SUITE,
    &fp6_gemm::SUITE,
    &fp8::QUANTIZE,
    &fp8::DEQUANTIZE,
    &fp8::GATE,
    &fp8::GATE_BACKWARD,
    &gemm::SUITE,
    &batched_gemm::SUITE,
    &linear::SUITE,
    &experts::FORWARD,
    &experts::BACKWARD,
    &expert_routing::SUITE,
    &grouped::GEMM,
    &grouped::OUTER,
    &grouped::SUM,
    &experts::FP6,
    &fp6_grouped_gemm::SUITE,
    &embedding::FORWARD,
    &embedding::BACKWARD,
    &kept_rows::SUITE,
    &copy::SUITE,
    &fill::SUITE,
];

pub(crate) fn suite_of(op: &OpDef) -> Option<&'static OpSuite> {
    ALL.iter().copied().find(|suite| suite.op == op)
}
