//! The host side of `row_share.h`.

use kernary_core::Refusal;

use super::Matrix;
use crate::{Arch, Launch, Source, SourceFile, source_file};

pub(super) const HEADER: SourceFile = source_file!("row_share.h");

const VECTOR_BYTES: usize = 16;
/// Left for the kernels' own small shared arrays.
const RESERVED_SHARED_BYTES: usize = 2048;
/// Columns are 32-bit numbers in the kernels, with room to step past the end.
const MAX_WIDTH: usize = 1 << 30;

/// How each row of a matrix is shared out among threads.
pub(super) struct RowShare {
    rows: usize,
    threads: usize,
    cluster: usize,
    /// `None` if rows are read from memory in every pass.
    shared_bytes: Option<usize>,
}

impl RowShare {
    /// Keeps each row in the shared memory of a cluster.
    pub fn on_chip(arch: &Arch, matrix: Matrix) -> Result<Self, Refusal> {
        let vectors = matrix.rows.width / matrix.widest_vector();
        let wanted = (vectors * VECTOR_BYTES).div_ceil(64 << 10);
        let cluster = wanted.next_power_of_two().min(arch.cluster_blocks);
        let each = vectors.div_ceil(cluster);
        // With fewer than two blocks on a multiprocessor, its memory traffic would stop while one computes.
        let most = arch.shared_bytes / 2 - RESERVED_SHARED_BYTES;
        if each * VECTOR_BYTES > most {
            let (limit, width) = (most * arch.cluster_blocks / matrix.dtype.size(), matrix.rows.width);
            return Err(Refusal::new(format!("holds rows of up to {limit} such elements, got {width}")));
        }
        let threads = each.div_ceil(8).next_power_of_two().clamp(arch.wave, 512);
        Ok(Self { rows: matrix.rows.count, threads, cluster, shared_bytes: Some(each * VECTOR_BYTES) })
    }

    /// Reads each row from memory in every pass.
    pub fn streamed(arch: &Arch, matrix: Matrix) -> Result<Self, Refusal> {
        let width = matrix.rows.width;
        if width > MAX_WIDTH {
            return Err(Refusal::new(format!("takes rows of up to {MAX_WIDTH} elements, got {width}")));
        }
        let threads = if width <= 4096 { arch.wave } else { 512 };
        Ok(Self { rows: matrix.rows.count, threads, cluster: 1, shared_bytes: None })
    }

    /// A kernel that `is_light` on registers leaves room for half as many threads again.
    pub fn define(&self, source: Source, is_light: bool) -> Source {
        let resident_threads = if is_light && self.shared_bytes.is_some() { 1536 } else { 1024 };
        (source.number("THREADS", self.threads).number("BLOCKS", (resident_threads / self.threads).min(16)))
            .number("CLUSTER", self.cluster)
            .flag("ON_CHIP", self.shared_bytes.is_some())
    }

    pub fn launch(&self, entry: &'static str) -> Launch {
        let launch = Launch::new(entry, self.rows * self.cluster, self.threads);
        Launch { shared_bytes: self.shared_bytes.unwrap_or(0), cluster: self.cluster, ..launch }
    }
}
