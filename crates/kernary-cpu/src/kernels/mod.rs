//! The kernels.

mod adamw;
mod attention;
mod copy;
mod cross_entropy;
mod divergence;
mod elementwise;
mod embedding;
mod expert_routing;
mod fill;
mod fp6;
mod fp8_quantize;
mod gated;
mod gather_sum;
mod gemm;
mod grad_norm;
mod grouped;
mod grouping;
mod kept_rows;
mod kv_append;
mod lamb;
mod narrow_norm;
mod norm;
mod norm_backward;
mod optimizer;
mod ranking;
mod rope;
mod softmax;

use kernary_core::backend::{OpDef, Problem, Slot};
use kernary_core::{Layout, Refusal, Result};

use crate::operands::Operands;
use crate::simd::Isa;

/// Every kernel, those of one op best first.
pub(crate) static ALL: &[&CpuKernel] = &[
    &norm::RMS_NORM,
    &norm_backward::RMS_NORM,
    &norm::LAYER_NORM,
    &norm_backward::LAYER_NORM,
    &norm::ADD_RMS_NORM,
    &norm_backward::ADD_RMS_NORM,
    &norm::ADD_LAYER_NORM,
    &norm_backward::ADD_LAYER_NORM,
    &norm::GROUP_NORM,
    &norm_backward::GROUP_NORM,
    &gated::SWIGLU,
    &gated::SWIGLU_BACKWARD,
    &gated::GEGLU,
    &gated::GEGLU_BACKWARD,
    &gated::GELU,
    &gated::GELU_BACKWARD,
    &gated::ANY_GATE,
    &gated::ANY_GATE_BACKWARD,
    &rope::KERNEL,
    &attention::FORWARD,
    &attention::BACKWARD,
    &kv_append::KERNEL,
    &ranking::TOP_K,
    &ranking::SAMPLE,
    &softmax::FORWARD,
    &softmax::BACKWARD,
    &cross_entropy::KERNEL,
    &divergence::KL_DIV,
    &divergence::JSD,
    &lamb::KERNEL,
    &adamw::KERNEL,
    &grad_norm::KERNEL,
    &fp6::quantize::KERNEL,
    &fp6::pack::PACK,
    &fp6::pack::UNPACK,
    #[cfg(target_arch = "x86_64")]
    &fp6::integers::KERNEL,
    &fp6::gemm::FEW_ROWS,
    &fp6::gemm::BLOCKED,
    &fp8_quantize::KERNEL,
    &gemm::KERNEL,
    &expert_routing::KERNEL,
    &grouped::GEMM,
    &grouped::OUTER,
    &fp6::grouped::KERNEL,
    &gather_sum::KERNEL,
    &embedding::FORWARD,
    &embedding::BACKWARD,
    &kept_rows::KERNEL,
    &copy::KERNEL,
    &fill::KERNEL,
];

type Run = fn(Isa, &Operands<'_>) -> Result<()>;

pub(crate) struct CpuKernel {
    pub(crate) name: &'static str,
    pub(crate) op: &'static OpDef,
    /// `run` implements the op's slots as far as this one. New ones go at the end, and so are refused.
    last_slot: Slot,
    pub(crate) accept: fn(&Problem) -> Result<Needs, Refusal>,
    /// Does all the work. Bad data does not stop it: it returns the fault of the lowest row at the end.
    pub(crate) run: Run,
}

impl CpuKernel {
    pub(crate) fn slots(&self) -> &'static [Slot] {
        self.op.slots_through(self.last_slot)
    }
}

/// What a kernel tells core when it accepts a problem.
#[derive(Default)]
pub(crate) struct Needs {
    pub(crate) scratch_bytes: usize,
    pub(crate) packed_layout: Option<Layout>,
}

impl Needs {
    /// Scratch for `len` values. A size that overflows is one that cannot be allocated.
    fn scratch<T>(len: usize) -> Self {
        Self { scratch_bytes: len.saturating_mul(size_of::<T>()), ..Self::default() }
    }
}

/// Accepts if each of `rows` that is set has dense rows, and each of `contiguous` is contiguous.
fn dense(p: &Problem, rows: &[Slot], contiguous: &[Slot]) -> Result<Needs, Refusal> {
    rows.iter().filter(|slot| p.has(**slot)).try_for_each(|&slot| p.rows(slot).map(drop))?;
    p.require_contiguous(contiguous)?;
    Ok(Needs::default())
}

/// As [`dense`], for a kernel that pays for each row, and so leaves narrow ones to the op's formula.
fn wide(p: &Problem, rows: &[Slot], contiguous: &[Slot]) -> Result<Needs, Refusal> {
    // On Zen 4 the two are level between 50 and 130 columns, and at 1 the formula is over 10 times as fast.
    const LEAST: usize = 64;
    let needs = dense(p, rows, contiguous)?;
    match p.rows(rows[0])?.width {
        LEAST.. => Ok(needs),
        width => Err(Refusal::new(format!("needs rows of at least {LEAST} elements, got {width}"))),
    }
}

/// `value` as an index below `limit`, if it is one.
fn index_below(limit: usize, value: i64) -> Option<usize> {
    usize::try_from(value).ok().filter(|index| *index < limit)
}
