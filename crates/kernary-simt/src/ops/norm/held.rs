//! The host side of `norm_row.h`, and of the two kernels that hold a row in registers.
//!
//! The figures beside these choices are µs in bf16 on an H200, from `kernary bench`.

use kernary_core::backend::MAX_ALIGNMENT;
use kernary_core::{DType, Refusal};

use super::Operands;
use crate::{Arch, Launch, Recipe, Source};

const MAX_GROUP: usize = 512;

/// How a row is spread over the registers of blocks and threads.
struct Spread {
    vec: usize,
    /// The blocks that share a row, and the columns of each but the last.
    cluster: usize,
    share: usize,
    /// The threads of a block that share a row.
    group: usize,
}

impl Spread {
    /// `wanted` and `most` are the elements that a thread holds: what is fastest, and what fits its registers.
    fn new(arch: &Arch, o: &Operands, wanted: usize, most: usize) -> Result<Self, Refusal> {
        let (vec, width) = (o.vector_len(), o.x.rows.width);
        // An eighth more in each thread saves a width such as 4097 a block of twice the size, left half idle.
        let stretched = |held: usize| (held + held / 8) / vec * vec;
        let most = stretched(most);
        let limit = arch.cluster_blocks * MAX_GROUP * most;
        if width > limit {
            return Err(Refusal::new(format!("holds rows of up to {limit} such elements, got {width}")));
        }
        // Five to seven would fit a chip's groups of multiprocessors too badly.
        let cluster = match width.div_ceil(MAX_GROUP * most) {
            needed @ ..=4 => needed.max(1),
            needed => needed.next_power_of_two(),
        };
        // Shares of whole cache lines leave the last block less than a vector for each thread short.
        let share =
            if cluster > 1 { width.div_ceil(cluster).next_multiple_of(8 * vec) } else { width.max(vec) };
        let group = match share.div_ceil(wanted) {
            ideal if share <= stretched(wanted) << ideal.ilog2() => (1 << ideal.ilog2()).min(MAX_GROUP),
            ideal if ideal <= arch.wave => ideal.next_power_of_two(),
            ideal => ideal.next_multiple_of(arch.wave).min(MAX_GROUP),
        };
        Ok(Self { vec, cluster, share, group })
    }

    /// The elements of a row in each thread.
    fn held(&self) -> usize {
        self.share.div_ceil(self.group * self.vec) * self.vec
    }

    fn source(&self, o: &Operands, file: &'static str) -> Source {
        o.source(file).number("GROUP", self.group).number("VECS", self.held() / self.vec)
    }

    fn launch(&self, clusters: usize, groups: usize) -> Launch {
        let blocks = clusters.saturating_mul(self.cluster);
        Launch { cluster: self.cluster, ..Launch::new("norm_rows", blocks, groups * self.group) }
    }
}

pub(super) fn row(arch: &Arch, o: Operands) -> Result<Recipe, Refusal> {
    let (vec, width) = (o.vector_len(), o.x.rows.width);
    let (wanted, most) = match (o.is_backward(), vec) {
        (false, 1) => (8, 16),
        // rms_norm.fwd 8192x8192: 66 with 32, 83 with 16.
        (false, 8) if width > 2048 => (32, 32),
        (false, _) => (16, 32),
        (true, 1) => (8, 8),
        // layer_norm.fwd+bwd 16384x4096: 195 with 16, 230 with 8.
        (true, _) => (16, 16),
    };
    let mut spread = Spread::new(arch, &o, wanted, most)?;
    // One wave with half as much again each beats two with idle lanes and a barrier.
    if vec > 1 && 2 * width.div_ceil(wanted) <= 3 * arch.wave {
        spread.group = spread.group.min(arch.wave);
    }
    // Threads in a block and on a multiprocessor, and rows in flight for each group.
    let (block, resident, depth) = match o.is_backward() {
        // layer_norm.fwd 4096x16384: 78 with two blocks, 104 with one.
        false if vec == 8 && spread.group > 256 => (128, 1024, 1),
        false => (128, 512, 1),
        // layer_norm.fwd+bwd 32768x768: 71, against 88 as below.
        true if spread.held() > 16 => (256, 256, 3),
        // rms_norm.fwd+bwd 16384x4096: 169, against 190 with one row in flight and 183 with blocks of 512.
        true => (256, 512, 2),
    };
    let groups = (block / spread.group).max(1);
    let resident_blocks = (resident / (groups * spread.group)).max(1);
    let mut clusters = o.x.rows.count.div_ceil(groups);
    if o.is_backward() {
        clusters = clusters.min(arch.resident_clusters(spread.cluster, resident_blocks));
    }
    let source = (spread.source(&o, "norm_row.cu"))
        .number("BLOCKS", resident_blocks)
        // There are no registers for more rows of f32 or of single elements.
        .number("DEPTH", if o.x.dtype == DType::F32 || vec == 1 { 1 } else { depth })
        // Weights loaded early hide their latency but hold registers. layer_norm.fwd 8192x8192: 72 late, 89 early.
        .flag("EARLY_AFFINE", spread.held() <= 24);
    Ok(o.recipe(source, spread.launch(clusters, groups), spread.share))
}

/// Its sizes follow from the registers of `row` and the bytes that must be in flight.
pub(super) fn staged(arch: &Arch, o: Operands) -> Result<Recipe, Refusal> {
    const BLOCK: usize = 256;
    /// For the reductions' own shared arrays.
    const RESERVED_SHARED_BYTES: usize = 5120;
    if o.vector_len() == o.x.widest_vector() {
        return Err(Refusal::no_gain("gains nothing where rows are whole, aligned vectors of 16 bytes"));
    }
    // The weights and biases stay in registers too.
    let most = match (o.is_backward(), o.has_bias()) {
        (true, _) => 16,
        (false, true) => 24,
        (false, false) => 32,
    };
    let size = o.x.dtype.size();
    let wanted = if o.x.rows.width <= 16 * BLOCK { 16 } else { most };
    let spread = Spread::new(arch, &o, wanted, most)?;
    let (held, groups) = (spread.held(), (BLOCK / spread.group).max(1));
    let threads = groups * spread.group;
    // A group takes as many rows of a tile as fill a thread's registers.
    let passes = if o.data().all(|matrix| matrix.is_contiguous()) {
        ((2 * most / size + held / 2) / held).max(1)
    } else if groups == 1 {
        1
    } else {
        return Err(Refusal::new("needs such narrow rows to follow each other without gaps"));
    };
    let buffer_bytes = threads * passes * held * size + MAX_ALIGNMENT;
    let shared_bytes = o.data().count() * buffer_bytes;
    let fitting_blocks = arch.shared_bytes / (shared_bytes + RESERVED_SHARED_BYTES);
    if fitting_blocks == 0 {
        let limit = arch.shared_bytes - RESERVED_SHARED_BYTES;
        return Err(Refusal::new(format!("needs {shared_bytes} bytes of shared memory, but has {limit}")));
    }
    let resident_blocks = fitting_blocks.min(MAX_GROUP / threads);
    let tiles = o.x.rows.count.div_ceil(passes * groups);
    let launch = spread.launch(tiles.min(arch.resident_clusters(spread.cluster, resident_blocks)), groups);
    let source = (spread.source(&o, "norm_staged.cu"))
        .number("BLOCKS", resident_blocks)
        .number("PASSES", passes)
        .flag("EARLY_AFFINE", true);
    Ok(o.recipe(source, Launch { shared_bytes, ..launch }, spread.share))
}
