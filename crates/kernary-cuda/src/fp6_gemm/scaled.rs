//! The host side of `fp6_gemm_scaled.cu`.

use kernary_core::Refusal;
use kernary_core::backend::KernelDef;
use kernary_core::ops::fp6_gemm::OP;
use kernary_simt::fp6_gemm::SLOTS;
use kernary_simt::{Gpu, fp6_scaled};

use crate::nvrtc;
use crate::tensor_core::KERNELS;

/// Of one instruction.
const TOKENS: usize = 8;

/// `card` is the capability of one that is present.
pub fn kernel(gpu: &Gpu, card: Option<u32>) -> KernelDef {
    gpu.kernel("fp6_gemm/scaled_mma", &OP, SLOTS, move |arch, p| {
        let recipe = fp6_scaled::recipe(arch, p, KERNELS.source("fp6_gemm_scaled.cu"), TOKENS)?;
        // An older compiler gives PTX for an earlier architecture, which lacks the instruction.
        if card.is_some_and(|capability| nvrtc::get().is_ok_and(|nvrtc| !nvrtc.knows(capability))) {
            return Err(Refusal::new(format!("needs a release of NVRTC that knows {}", arch.name)));
        }
        Ok(recipe)
    })
}
