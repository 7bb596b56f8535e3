//! A layer's product through cuBLASLt, with its scales, bias and addend in the epilogue.

use std::sync::Arc;

use kernary_core::backend::{Choice, Frame, Kernel, KernelDef, MAX_ALIGNMENT, Problem, Slot};
use kernary_core::ops::linear::*;
use kernary_core::{DType, Grade, Refusal, Result};
use kernary_simt::blas::{Stored, stored};
use kernary_simt::device::NoDevice;

use crate::architecture::{ADA, AMPERE};
use crate::cublaslt::{self, Addresses, Description, Matmul};
use crate::gemm::Blas;

pub(crate) fn kernel(capability: u32, blas: Option<Arc<Blas>>) -> KernelDef {
    KernelDef::new("linear/cublaslt", &OP, OP.slots_through(FAST_ACCUMULATION), move |p| {
        let description = describe(p, capability)?;
        let Some(blas) = blas.clone() else {
            return Ok(Choice::new(|| Ok(NoDevice)).graded(Grade::Tuned, None));
        };
        let version = cublaslt::version()?;
        let beta = if p.has(ADDEND) { 1.0 } else { 0.0 };
        let choice = Choice::new(move || Ok(Layer { matmul: blas.matmul(&description)?, beta, blas }));
        Ok(choice.of_library(version).graded(Grade::Tuned, None))
    })
}

/// A row-major result is its own transpose to BLAS, so this describes `weight·xᵀ`. It takes only what cuBLASLt has fast
/// kernels for, since elsewhere its epilogues may have no algorithm at all.
fn describe(p: &Problem, capability: u32) -> Result<Description, Refusal> {
    let [x, weight, y] = [X, WEIGHT, Y].map(|slot| p.layout(slot));
    let is_fp8 = DType::FP8.contains(&x.dtype());
    let matrix = |slot: Slot, transpose| {
        let is_whole =
            |it: &Stored| it.alignment >= MAX_ALIGNMENT && (it.rows * it.dtype.size()).is_multiple_of(16);
        stored(p.operands(slot)[0], transpose).filter(is_whole).ok_or_else(|| {
            Refusal::new(format!(
                "needs {slot} to be dense and aligned in runs of 16 bytes, got {}",
                p.layout(slot)
            ))
        })
    };
    let is_bias_served = |dtype| dtype == y.dtype() && !(is_fp8 && dtype == DType::F32);
    let mut vectors = [BIAS, X_SCALE, WEIGHT_SCALE].into_iter().flat_map(|slot| p.operands(slot));
    let flaw = if capability < AMPERE {
        format!("needs sm_{AMPERE} or later")
    } else if x.dtype() == DType::F32 {
        "needs 16-bit or FP8 factors".into()
    } else if is_fp8 && capability < ADA {
        format!("needs sm_{ADA} or later for {}", x.dtype())
    } else if x.is_empty() || weight.is_empty() {
        "needs matrices that are not empty".into()
    } else if [x.dtype(), weight.dtype()] == [DType::E5m2; 2] {
        "needs one factor to be e4m3".into()
    } else if !p.dtype(BIAS).is_none_or(is_bias_served) {
        format!("needs {BIAS} to have the dtype of {Y}, and with FP8 a 16-bit one")
    } else if vectors.any(|it| it.alignment < MAX_ALIGNMENT || !it.layout.is_contiguous()) {
        format!("needs {BIAS} and the scales to be dense and aligned to {MAX_ALIGNMENT} bytes")
    } else {
        let addend = if p.has(ADDEND) { ADDEND } else { Y };
        let matrices @ [a, b, c, d] =
            [matrix(WEIGHT, false)?, matrix(X, true)?, matrix(addend, true)?, matrix(Y, true)?];
        if !(c.is_transposed || d.is_transposed || is_fp8 && (b.is_transposed || !a.is_transposed)) {
            let (has_bias, is_fast) = (p.has(BIAS), p.has(FAST_ACCUMULATION));
            return Ok(Description { has_bias, is_fast, ..Description::plain(matrices) });
        }
        format!("needs {Y}, {ADDEND} and FP8 factors to have dense rows")
    };
    Err(Refusal::new(flaw))
}

struct Layer {
    matmul: Matmul,
    beta: f32,
    blas: Arc<Blas>,
}

#[allow(unsafe_code)]
impl Kernel for Layer {
    fn scratch_bytes(&self) -> usize {
        self.matmul.scratch_bytes()
    }

    unsafe fn launch(&self, frame: &Frame<'_>) -> Result<()> {
        let at = |slot| frame.mem(slot).address();
        let (alpha, stream) = (frame.scalar(ALPHA) as f32, self.blas.context.stream(frame.stream()));
        let addresses = Addresses {
            matrices: [WEIGHT, X, if self.beta == 0.0 { Y } else { ADDEND }, Y].map(at),
            scalars: [&raw const alpha, &raw const self.beta],
            epilogue: [BIAS, WEIGHT_SCALE, X_SCALE].map(at),
            scratch: frame.scratch().address(),
        };
        let _entered = self.blas.context.runtime().enter_for(stream)?;
        // SAFETY: the frame matches the problem that the matmul describes, and scratch holds the workspace.
        unsafe { self.matmul.launch(self.blas.instance(), addresses, stream.cast()) }
    }
}
