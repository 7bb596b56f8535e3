//! The host side of `row_share.h`.

use kernary_core::Refusal;

use super::Matrix;
use super::cluster::Cluster;
use crate::Arch;

/// Holds a row of each of `inputs` matrices like this one. A block's share is whole lines of 8 vectors.
pub(super) fn on_chip(arch: &Arch, matrix: Matrix, inputs: usize) -> Result<Cluster, Refusal> {
    let vectors = matrix.rows.width / matrix.widest_vector();
    Cluster::on_chip(arch, usize::MAX, |blocks| vectors.div_ceil(8 * blocks).saturating_mul(128 * inputs))
}
