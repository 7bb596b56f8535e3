//! Which of Hopper's kernels takes a product of many rows.

use kernary_simt::Arch;

use super::cost::{cycles_divided, cycles_widened_to_fp8};
use super::many_rows::Division;
use super::tiling::{Instruction, Tiling};
use super::wgmma::NAME as WGMMA;
use crate::architecture::HOPPER;

/// The kernels in their order. None has to mind an earlier one, which has had its turn.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub(super) enum Way {
    WidenedFp8,
    ManyRowsFp8,
    ManyRows,
    Wgmma,
}

impl Way {
    fn cycles(self, arch: &Arch, size: [usize; 3]) -> f64 {
        match self {
            Self::WidenedFp8 => cycles_widened_to_fp8(arch, size),
            Self::ManyRowsFp8 => cycles_divided(&Division::best(arch, size, true), arch),
            Self::ManyRows => cycles_divided(&Division::best(arch, size, false), arch),
            Self::Wgmma => {
                // Its model leaves out the power limit.
                let throttling = 1.0 + 0.15 * (size[0] as f64 / 1024.0).min(1.0);
                throttling * Tiling::least_cycles(arch, HOPPER, Instruction::Wgmma, size)
            }
        }
    }

    /// The last of them, if any later one is faster.
    pub fn behind(self, arch: &Arch, size: [usize; 3]) -> Option<&'static str> {
        let own = self.cycles(arch, size);
        let mut later =
            [Self::ManyRowsFp8, Self::ManyRows, Self::Wgmma].into_iter().filter(|&way| way > self);
        later.any(|way| way.cycles(arch, size) < own).then_some(WGMMA)
    }
}

#[cfg(test)]
mod tests {
    use kernary_core::DType::{Bf16, E2m3};
    use kernary_core::ops::{Fp6Gemm, Fp6Pack};
    use kernary_core::policy::Overrides;
    use kernary_core::{Layout, Result};

    use crate::architecture::Architecture;

    /// Each was timed on an H100, and is the fastest by at least 5%.
    #[test]
    fn the_fastest_comes_first_and_the_others_still_accept() -> Result<()> {
        let target = crate::kernels("sm_90", Architecture::named("sm_90").unwrap(), None, &Overrides::new())?;
        for ([m, n, k], rounds, fastest) in [
            ([254, 4096, 11008], true, "wgmma"),
            ([731, 3904, 2880], false, "wgmma_many_rows"),
            ([2276, 1152, 896], true, "wgmma_many_rows"),
            ([1473, 11008, 4096], true, "wgmma_fp8"),
            ([6119, 17920, 5120], true, "cublaslt_fp8"),
        ] {
            let weight = Fp6Pack::block_scaled_layout(&target, Layout::new(E2m3, &[n, k])?)?;
            let product =
                Fp6Gemm::block_scaled(Layout::new(Bf16, &[m, k])?, weight, Layout::new(Bf16, &[m, n])?);
            let support = target.query(product.round_activations(rounds))?;
            assert_eq!(support.kernel(), Some(&*format!("fp6_gemm/{fastest}")), "{m}x{n}x{k}");
            let place = |name| support.accepted().iter().position(|&kernel| kernel == name).unwrap();
            assert!(place("fp6_gemm/wgmma_many_rows") < place("fp6_gemm/mma"));
        }
        Ok(())
    }
}
