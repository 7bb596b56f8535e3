//! Ops made of other ops on the same device. Every target lists them after its own kernels.

mod chunking;
mod linear_cross_entropy;
mod sequence;

use crate::backend::KernelDef;

pub(crate) fn kernels() -> [KernelDef; 1] {
    [linear_cross_entropy::kernel()]
}
