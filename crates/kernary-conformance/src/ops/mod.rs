//! Each op's cases and oracle. To add an op, add a file like `swiglu.rs` and list it in [`ALL`].
//!
//! An oracle is the op's documented formula in [`Approx`](crate::approx::Approx), and shares no code with a
//! backend. Every variant that a GPU kernel picks costs a compile, so cases rotate through their options
//! instead of crossing them. Names that start with `pitfall` are faults that other libraries have shipped.

mod copy;
mod cross_entropy;
mod embedding;
mod fp6;
mod fp6_gemm;
mod gemm;
mod grad_norm;
mod lamb;
mod layer_norm;
mod rms_norm;
mod shapes;
mod swiglu;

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
    &swiglu::FORWARD,
    &swiglu::BACKWARD,
    &cross_entropy::SUITE,
    &lamb::SUITE,
    &grad_norm::SUITE,
    &fp6::QUANTIZE,
    &fp6::PACK,
    &fp6::UNPACK,
    &fp6_gemm::SUITE,
    &gemm::SUITE,
    &embedding::FORWARD,
    &embedding::BACKWARD,
    &copy::SUITE,
];

pub(crate) fn suite_of(op: &OpDef) -> Option<&'static OpSuite> {
    ALL.iter().copied().find(|suite| suite.op == op)
}
