//! How the elements of a pass are dealt out to threads.
//!
//! Whatever the source depends on is a flag or a power of two, so few shapes compile anything.

use kernary_core::backend::MAX_ALIGNMENT;
use kernary_core::formula::lowering::{Extent, Tensor};

use super::{Pass, row_stride};
use crate::ops::matrix::{starts_aligned, vector_len};
use crate::{Arch, Source};

const THREADS: usize = 256;
/// The most threads of a block that share a row.
const MOST_GROUP: usize = 512;
/// The most vectors of a tensor in a thread.
const MOST_VECTORS: usize = 16;
/// Bounds the operations that a thread's unrolled code has, and with them the time to compile it.
const MOST_UNROLLED: usize = 8192;
/// The registers for a thread's data, out of 64 with 1024 threads on a multiprocessor. With 512 it has twice as many.
const DATA_REGISTERS: usize = 32;

/// See `formula.h` for the terms.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tiling {
    /// Those of the pass, unless its rows have been joined into one.
    pub rows: usize,
    pub width: usize,
    pub row_phase: usize,
    pub threads: usize,
    pub cluster: usize,
    pub is_split: bool,
    pub segments: usize,
    pub segment_vectors: usize,
    /// The blocks that have the same segment.
    bands: usize,
    vec: usize,
    is_ragged: bool,
    pub group: usize,
    is_narrow: bool,
    vecs: usize,
    rows_at_once: usize,
    loops: bool,
    resident_blocks: usize,
    wave: usize,
}

/// The vectors in which a pass reads and writes.
struct Vectors {
    len: usize,
    /// The longest that its dtypes would allow.
    widest: usize,
    is_ragged: bool,
    row_phase: usize,
}

impl Vectors {
    fn new(pass: &Pass<'_>, [rows, width]: [usize; 2], is_joined: bool) -> Self {
        let of = |extent| pass.formula.tensors.iter().filter(move |tensor| tensor.extent == extent);
        let widest =
            MAX_ALIGNMENT / of(Extent::PerElement).map(element_bytes).max().unwrap_or(size_of::<f32>());
        let phase = |tensor, len| if rows > 1 { row_stride(tensor) % len } else { 0 };
        let first_phase = |len| of(Extent::PerElement).next().map_or(0, |tensor| phase(tensor, len));
        let are_in_step = |len| {
            of(Extent::PerElement)
                .all(|it| starts_aligned(&it.operand, len) && phase(it, len) == first_phase(len))
        };
        let are_whole = |len| {
            let columns_fit = pass.inputs(Extent::PerColumn).all(|(_, it)| starts_aligned(&it.operand, len));
            width.is_multiple_of(len) && first_phase(len) == 0 && columns_fit
        };
        // A ragged row takes a thread for each element at its ends, and should have a vector for each of those.
        let len = vector_len(widest, |len| {
            are_in_step(len) && (is_joined || are_whole(len) || width >= 2 * len * len)
        });
        // One variant serves joined rows of every length.
        Self {
            len,
            widest,
            is_ragged: len > 1 && (is_joined || !are_whole(len)),
            row_phase: first_phase(len),
        }
    }

    /// The fewest threads for a row of so many vectors.
    fn least_group(&self, vectors: usize) -> usize {
        // Neighbouring lanes should fill a sector of 32 bytes, but not at the price of many idle ones.
        let busy = vectors.div_ceil(if self.len == self.widest { 1 } else { 4 });
        if self.is_ragged { 2 * self.len } else { (2 * self.widest / self.len).min(busy).next_power_of_two() }
    }
}

fn element_bytes(tensor: &Tensor) -> usize {
    tensor.operand.layout.dtype().size()
}

/// The greatest power of two up to `limit`, or 1.
fn power_up_to(limit: usize) -> usize {
    1 << limit.max(1).ilog2()
}

/// What a thread's vectors cost, and so how many it has. The figures are µs in bf16 on an H200.
struct Load {
    /// For one vector of each input with a value for each element.
    row_registers: usize,
    /// For one vector of each input or reduction with a value for each column.
    column_registers: usize,
    /// The vectors that it should have in flight, and the most that it can hold of one row.
    wanted: usize,
    most: usize,
    /// Whether it needs many registers beside those.
    is_heavy: bool,
}

impl Load {
    fn new(pass: &Pass<'_>, vec: usize) -> Self {
        let bytes = |extent| pass.inputs(extent).map(move |(_, tensor)| vec * element_bytes(tensor));
        let registers = |extent| bytes(extent).map(|bytes| bytes.div_ceil(4)).sum::<usize>();
        let row_registers = registers(Extent::PerElement).max(1);
        let column_registers = registers(Extent::PerColumn) + vec * pass.column_reductions.len();
        let operations = vec * pass.sweeps.iter().map(|sweep| sweep.per_element.len()).sum::<usize>();
        let unrolled = (MOST_UNROLLED / operations.max(1)).min(MOST_VECTORS);
        let most = match pass.column_reductions.is_empty() {
            true => DATA_REGISTERS / (row_registers + column_registers),
            // It has two rows, and half as many neighbours on the multiprocessor.
            false => (DATA_REGISTERS * 5 / 2) / (2 * row_registers + column_registers),
        };
        // A reduction costs a thread the same however few terms it has. jsd.loss+grad: 436 with 128 bytes, 501 with
        // 64. gelu.fwd: 121 with 64, 132 with 32.
        let has_many_reductions = !pass.totals.is_empty() || pass.row_reductions.len() >= 4;
        let in_flight = if has_many_reductions && pass.column_reductions.is_empty() { 128 } else { 64 };
        let wanted = (in_flight / bytes(Extent::PerElement).sum::<usize>().max(vec))
            .min(DATA_REGISTERS / row_registers);
        let [wanted, most] = [wanted, most].map(|vectors| power_up_to(vectors.min(unrolled)));
        Self { row_registers, column_registers, wanted, most, is_heavy: operations > MOST_UNROLLED / 8 }
    }
}

/// The threads that share a segment, where rows of `count` vectors may be cut anywhere.
fn fitting_group(arch: &Arch, count: usize, vecs: usize) -> usize {
    let widest = count.div_ceil(vecs).min(THREADS).next_power_of_two();
    let wastes_little = |group: &usize| count.next_multiple_of(group * vecs) - count <= count / 8;
    let groups = std::iter::successors(Some(widest), |group| Some(group / 2));
    groups.take_while(|&group| group >= arch.wave).find(wastes_little).unwrap_or(widest)
}

/// The group and its vectors for rows that fit in a wave. With two vectors or four, few variants serve them all. One
/// would cost shuffles: softmax.fwd 262144x197 takes 87 µs so, and 68 with two.
fn narrow_group(arch: &Arch, vectors: &Vectors, group: usize, vecs: usize) -> Option<(usize, usize)> {
    let usual = vecs.clamp(2, 4);
    let group = (group * vecs / usual).max(if vectors.is_ragged { 2 * vectors.len } else { 1 });
    (group <= arch.wave).then_some((group, usual))
}

impl Tiling {
    pub fn new(arch: &Arch, pass: &Pass<'_>) -> Self {
        let formula = pass.formula;
        let is_dense =
            |it: &Tensor| it.extent == Extent::One || formula.rows <= 1 || row_stride(it) == formula.width;
        let is_joined = formula.is_elementwise() && formula.tensors.iter().all(is_dense);
        let [rows, width] =
            if is_joined { [1, formula.rows * formula.width] } else { [formula.rows, formula.width] };
        let vectors = Vectors::new(pass, [rows, width], is_joined);
        let (vec, count, load) = (vectors.len, width / vectors.len, Load::new(pass, vectors.len));
        let (reduces_rows, loops) = (!pass.row_reductions.is_empty(), !pass.column_reductions.is_empty());
        let is_split = reduces_rows && count > arch.cluster_blocks * MOST_GROUP * load.most;
        let holds_rows = reduces_rows && !is_split;

        // A thread with few columns and several rows shares their weights, and leaves few parts of their sums.
        let has_columns = !holds_rows && load.column_registers > 0 && pass.keeps_columns();
        let along_row =
            load.wanted.min(load.most).min(if has_columns { vectors.widest / vec } else { usize::MAX });
        let group = match (is_joined || is_split, holds_rows) {
            (true, _) => THREADS,
            (false, true) => count.div_ceil(along_row).min(MOST_GROUP).next_power_of_two(),
            (false, false) => fitting_group(arch, count, along_row),
        };
        let group = group.max(vectors.least_group(count));
        let cluster = if holds_rows { count.div_ceil(MOST_GROUP * load.most).next_power_of_two() } else { 1 };
        let needed = count.div_ceil(cluster * group).next_power_of_two();
        let vecs = if holds_rows {
            needed
        } else if is_joined {
            along_row
        } else {
            needed.min(along_row)
        };
        let narrow =
            narrow_group(arch, &vectors, group, vecs).filter(|_| holds_rows && !loops && along_row > 1);
        let (group, vecs) = narrow.unwrap_or((group, vecs));
        let segments = if holds_rows { cluster } else { count.div_ceil(group * vecs).max(1) };
        // Segments are alike, and are whole cache lines.
        let segment_vectors = count.div_ceil(segments).next_multiple_of(64).min(group * vecs);
        let room = if has_columns || loops { load.wanted } else { along_row };
        let rows_at_once = (room / vecs).clamp(if loops { 2 } else { 1 }, 8);

        let threads = group.max(if holds_rows && !loops { THREADS / 2 } else { THREADS });
        let registers = vecs * (rows_at_once * load.row_registers + load.column_registers);
        let resident_threads = if registers > DATA_REGISTERS || load.is_heavy { 512 } else { 1024 };
        let Vectors { is_ragged, row_phase, .. } = vectors;
        let mut tiling = Self {
            rows,
            width,
            row_phase,
            threads,
            cluster,
            is_split,
            segments,
            segment_vectors,
            bands: 0,
            vec,
            is_ragged,
            group,
            is_narrow: narrow.is_some(),
            vecs,
            rows_at_once,
            loops,
            resident_blocks: resident_threads / threads,
            wave: arch.wave,
        };
        if width > 0 || pass.sweeps.iter().any(|sweep| !sweep.row_stores.is_empty()) {
            tiling.bands = tiling.bands_on(arch);
        }
        tiling
    }

    fn bands_on(&self, arch: &Arch) -> usize {
        let groups = self.threads / self.group;
        let mut bands = self.rows.div_ceil(groups * self.rows_at_once);
        // Rows that are a multiple of a vector's length apart start equally far into one.
        let multiple = if self.row_phase > 0 { self.vec.div_ceil(groups) } else { 1 };
        if self.loops {
            let resident = arch.resident_clusters(self.cluster, self.resident_blocks) * self.cluster;
            let in_rounds = |rounds: usize| (rounds * resident / self.segments / multiple).max(1) * multiple;
            // Blocks that would leave much of the chip idle come in several rounds, if their parts stay few.
            let pays = |&bands: &usize| {
                let blocks = bands * self.segments;
                blocks * 8 >= blocks.next_multiple_of(resident) * 7 && self.rows >= 64 * bands * groups
            };
            bands = bands.min((1..=4).map(in_rounds).find(pays).unwrap_or(in_rounds(1)));
        }
        if bands * groups < self.rows { bands.next_multiple_of(multiple) } else { bands }
    }

    pub fn blocks(&self) -> usize {
        self.bands.saturating_mul(self.segments)
    }

    pub fn row_step(&self) -> usize {
        self.bands * (self.threads / self.group)
    }

    /// The parts of a reduction down a column; see `store_column_parts`.
    pub fn column_terms(&self) -> usize {
        self.bands * (self.threads / if self.is_ragged { self.group } else { self.group.max(self.wave) })
    }

    pub fn define(&self, source: Source) -> Source {
        (source.number("THREADS", self.threads).number("BLOCKS", self.resident_blocks))
            .number("CLUSTER", self.cluster)
            .number("GROUP", if self.is_narrow { self.wave } else { self.group })
            .number("VEC", self.vec)
            .number("VECS", self.vecs)
            .number("ROWS", self.rows_at_once)
            .flag("NARROW", self.is_narrow)
            .flag("RAGGED", self.is_ragged)
            .flag("SPLIT", self.is_split)
            .flag("LOOPS", self.loops)
    }
}
