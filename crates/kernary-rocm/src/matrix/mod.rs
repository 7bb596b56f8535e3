//! The host side of `kernels/rocm`: products on matrix cores.
//!
//! The sizes and thresholds here follow from the chips' registers and shared memory. None has been timed.

mod fp6_gemm;
mod fp6_widened;
mod gemm;

use std::sync::Arc;

use kernary_core::backend::KernelDef;
use kernary_core::{DType, Refusal};
use kernary_simt::{Arch, Folder, Gpu, Launch, Source, attention, kernel_folder};

use crate::architecture::MatrixCores;
use crate::blas::Blas;

static KERNELS: Folder = kernel_folder!();

/// The kernels for `cores`, those of each op best first.
pub(crate) fn kernels(gpu: &Gpu, cores: MatrixCores, blas: Option<Arc<Blas>>) -> Vec<KernelDef> {
    let mut kernels = Vec::from_iter((cores == MatrixCores::Cdna4).then(|| fp6_gemm::scaled(gpu)));
    kernels.extend([
        fp6_widened::kernel(gpu, cores, blas),
        fp6_gemm::narrow(gpu, cores),
        fp6_gemm::tiled(gpu, cores),
        gemm::kernel(gpu, cores),
    ]);
    kernels.extend(attention::both(
        gpu,
        ["attention/matrix", "attention_backward/matrix"],
        move |arch, call| {
            require_16_bits(call.dtype)?;
            call.tiled(arch, for_cores("attention_matrix.cu", cores))
        },
    ));
    kernels
}

/// The source of `file`, in which `matrix_core.h` knows which instructions there are.
fn for_cores(file: &'static str, cores: MatrixCores) -> Source {
    let family = match cores {
        MatrixCores::Cdna2 => "CDNA2",
        MatrixCores::Cdna3 => "CDNA3",
        MatrixCores::Cdna4 => "CDNA4",
        MatrixCores::Rdna3 => "RDNA3",
        MatrixCores::Rdna4 => "RDNA4",
    };
    KERNELS.source(file).symbol("FAMILY", family)
}

fn require_16_bits(dtype: DType) -> Result<(), Refusal> {
    if [DType::F16, DType::Bf16].contains(&dtype) {
        Ok(())
    } else {
        Err(Refusal::new(format!("needs f16 or bf16, got {dtype}")))
    }
}

/// How `tile_product.h` covers a result.
#[derive(Clone, Copy)]
struct Tiles {
    side: usize,
    count: usize,
}

impl Tiles {
    /// Large tiles read the operands half as often, but every multiprocessor needs a block.
    fn over(arch: &Arch, rows: usize, columns: usize) -> Self {
        let (small, large) = (Self::small(rows, columns), Self::of_side(128, rows, columns));
        if rows.min(columns) > small.side && large.count >= arch.multiprocessors { large } else { small }
    }

    fn small(rows: usize, columns: usize) -> Self {
        Self::of_side(64, rows, columns)
    }

    fn of_side(side: usize, rows: usize, columns: usize) -> Self {
        Self { side, count: rows.div_ceil(side) * columns.div_ceil(side) }
    }

    fn define(self, source: Source) -> Source {
        source.number("TILE", self.side)
    }

    fn launch(self, entry: &'static str, blocks_each: usize) -> Launch {
        Launch::new(entry, self.count * blocks_each, 2 * self.side)
    }
}
