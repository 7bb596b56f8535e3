//! RMSNorm and LayerNorm, forward and backward, with and without a residual.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{KernelDef, Problem, Slot};
use kernary_core::ops::Casting;
use kernary_core::{DType, Refusal};

use super::matrix::{Matrix, vector_len};
use crate::recipe::RowsParam;
use crate::{Arch, Gpu, Launch, Recipe, Source, SourceFile, source_file};

/// Lists an op's two kernels, which implement the same slots.
macro_rules! both_kernels {
    ($gpu:expr, $op:ident, $centered:expr, $slots:expr) => {{
        use kernary_core::ops::$op::*;
        [
            $gpu.kernel(concat!(stringify!($op), "/row"), &OP, &$slots, |arch, p| {
                row(arch, Operands::of(p, $centered)?)
            }),
            $gpu.kernel(concat!(stringify!($op), "/wide"), &OP, &$slots, |arch, p| {
                Ok(wide(arch, Operands::of(p, $centered)?))
            }),
        ]
    }};
}

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let kernels = [
        both_kernels!(gpu, rms_norm, false, [X, Y, WEIGHT, EPS, OFFSET, CASTING]),
        both_kernels!(gpu, rms_norm_backward, false, [X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING]),
        both_kernels!(gpu, layer_norm, true, [X, Y, WEIGHT, BIAS, EPS]),
        both_kernels!(gpu, layer_norm_backward, true, [X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS]),
        both_kernels!(
            gpu,
            add_rms_norm,
            false,
            [X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING]
        ),
        both_kernels!(
            gpu,
            add_rms_norm_backward,
            false,
            [SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, EPS, OFFSET, CASTING]
        ),
        both_kernels!(gpu, add_layer_norm, true, [X, RESIDUAL, SUM, Y, WEIGHT, BRANCH_SCALE, BIAS, EPS]),
        both_kernels!(
            gpu,
            add_layer_norm_backward,
            true,
            [SUM, DY, DRESIDUAL, DSUM, DX, WEIGHT, DWEIGHT, BRANCH_SCALE, DBIAS, EPS]
        ),
    ];
    kernels.into_iter().flatten().collect()
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    x: RowsParam,
    dy: RowsParam,
    addend: RowsParam,
    out: RowsParam,
    side: RowsParam,
    weight: u64,
    bias: u64,
    dweight: u64,
    dbias: u64,
    partials: u64,
    rows: u64,
    width: u64,
    blocks: u64,
    eps: f32,
    offset: f32,
    branch_scale: f32,
    count: f32,
}

#[derive(Clone, Copy)]
struct Operands {
    x: Matrix,
    dy: Option<Matrix>,
    addend: Option<Matrix>,
    out: Option<Matrix>,
    side: Option<Matrix>,
    weight: Option<Matrix>,
    bias: Option<Matrix>,
    dweight: Option<Matrix>,
    dbias: Option<Matrix>,
    eps: Option<Slot>,
    offset: Option<Slot>,
    branch_scale: Option<Slot>,
    centered: bool,
    rounds_early: bool,
}

impl Operands {
    /// The norms name their slots alike, so one reader serves them all.
    fn of(p: &Problem, centered: bool) -> Result<Self, Refusal> {
        let slot = |name| p.op().slot(name);
        let [x, addend, out, side] = match (slot("dresidual"), slot("dy")) {
            (Some(_), _) => ["sum", "dsum", "dresidual", "dx"],
            (None, Some(_)) => ["x", "dsum", "dx", "dresidual"],
            (None, None) => ["x", "residual", "y", "sum"],
        };
        let [x, dy, addend, out, side, weight, bias, dweight, dbias] =
            Matrix::each(p, [x, "dy", addend, out, side, "weight", "bias", "dweight", "dbias"].map(slot))?;
        let x = x.expect("every norm requires its input");
        let is_llama = slot("casting").is_some_and(|slot| Casting::of(p, slot) == Casting::Llama);
        Ok(Self {
            x,
            dy,
            addend,
            out,
            side,
            weight,
            bias,
            dweight,
            dbias,
            eps: slot("eps"),
            offset: slot("offset").filter(|&slot| p.has(slot)),
            branch_scale: slot("branch_scale"),
            centered,
            rounds_early: is_llama && weight.is_some() && x.dtype != DType::F32,
        })
    }

    fn is_backward(&self) -> bool {
        self.dy.is_some()
    }

    fn vector_len(&self) -> usize {
        let vectorized = [Some(self.x), self.dy, self.addend, self.out, self.side, self.weight, self.bias];
        vector_len(self.x.widest_vector(), |len| {
            self.x.rows.width.is_multiple_of(len) && vectorized.iter().flatten().all(|m| m.is_aligned(len))
        })
    }

    fn source(&self, file: SourceFile, threads: usize) -> Source {
        let dtype = |matrix: Option<Matrix>| matrix.unwrap_or(self.x).dtype;
        Source::new(&[source_file!("norm.h"), file])
            .dtype("T", self.x.dtype)
            .dtype("WEIGHT_T", dtype(self.weight))
            .dtype("BIAS_T", dtype(self.bias))
            .dtype("DWEIGHT_T", dtype(self.dweight))
            .dtype("DBIAS_T", dtype(self.dbias))
            .flag("HAS_ADDEND", self.addend.is_some())
            .flag("HAS_SIDE", self.side.is_some())
            .flag("HAS_WEIGHT", self.weight.is_some())
            .flag("HAS_BIAS", self.bias.is_some())
            .flag("HAS_DWEIGHT", self.dweight.is_some())
            .flag("HAS_DBIAS", self.dbias.is_some())
            .flag("HAS_OFFSET", self.offset.is_some())
            .flag("ROUNDS_EARLY", self.rounds_early)
            .flag("CENTERED", self.centered)
            .flag("BACKWARD", self.is_backward())
            .number("VEC", self.vector_len())
            .number("THREADS", threads)
    }

    fn recipe(self, source: Source, blocks: usize, threads: usize) -> Recipe {
        let blocks = if self.x.is_empty() { 0 } else { blocks };
        let summed_columns = [self.dweight, self.dbias].iter().flatten().map(|m| m.rows.width).sum::<usize>();
        let launches = [
            Launch::new("norm_rows", blocks, threads),
            Launch::new("sum_columns", summed_columns.div_ceil(32), 512),
        ];
        let slot = |matrix: Option<Matrix>| matrix.map(|matrix| matrix.slot);
        Recipe::of(source, &launches, move |args| Params {
            x: args.rows(self.x),
            dy: args.rows(self.dy),
            addend: args.rows(self.addend),
            out: args.rows(self.out),
            side: args.rows(self.side),
            weight: args.address(slot(self.weight)),
            bias: args.address(slot(self.bias)),
            dweight: args.address(slot(self.dweight)),
            dbias: args.address(slot(self.dbias)),
            partials: args.scratch(0),
            rows: self.x.rows.count as u64,
            width: self.x.rows.width as u64,
            blocks: blocks as u64,
            eps: self.eps.map_or(0.0, |slot| args.scalar(slot)),
            offset: self.offset.map_or(0.0, |slot| args.scalar(slot)),
            branch_scale: self.branch_scale.map_or(1.0, |slot| args.scalar(slot)),
            count: self.x.rows.width as f32,
        })
        .scratch(blocks.saturating_mul(summed_columns).saturating_mul(size_of::<f32>()))
    }
}

/// The figures beside these choices are µs in bf16 on an H200, from `kernary bench`.
fn row(arch: &Arch, o: Operands) -> Result<Recipe, Refusal> {
    const MAX_GROUP: usize = 512;
    let (vec, width) = (o.vector_len(), o.x.rows.width);
    // Elements that a thread holds: what is fastest, and what fits its registers.
    let (wanted, most) = match (o.is_backward(), vec) {
        (false, 1) => (8, 16),
        // rms_norm.fwd 8192x8192: 66 with 32, 83 with 16.
        (false, 8) if width > 2048 => (32, 32),
        (false, _) => (16, 32),
        (true, 1) => (8, 8),
        // layer_norm.fwd+bwd 16384x4096: 195 with 16, 230 with 8.
        (true, _) => (16, 16),
    };
    let limit = MAX_GROUP * most;
    if width > limit {
        return Err(Refusal::new(format!("holds rows of up to {limit} such elements, got {width}")));
    }
    let vectors = (width / vec).max(1);
    let ideal = vectors.div_ceil(wanted / vec);
    let group = match ideal {
        _ if ideal <= arch.wave => ideal.next_power_of_two(),
        // One wave with half as much again each beats two with idle lanes and a barrier.
        _ if 2 * ideal <= 3 * arch.wave && vec > 1 => arch.wave,
        _ => ideal.next_multiple_of(arch.wave).min(MAX_GROUP),
    };
    let held = vectors.div_ceil(group) * vec;
    // Threads in a block and on a multiprocessor, and rows in flight for each group.
    let (block, resident, depth) = match o.is_backward() {
        false => (128, 512, 1),
        // layer_norm.fwd+bwd 32768x768: 71, against 88 as below.
        true if held > 16 => (256, 256, 3),
        // rms_norm.fwd+bwd 16384x4096: 169, against 190 with one row in flight and 183 with blocks of 512.
        true => (256, 512, 2),
    };
    let groups = (block / group).max(1);
    let (threads, resident_blocks) = (groups * group, (resident / (groups * group)).max(1));
    let mut blocks = o.x.rows.count.div_ceil(groups);
    if o.is_backward() {
        blocks = blocks.min(resident_blocks * arch.multiprocessors);
    }
    let source = (o.source(source_file!("norm_row.cu"), threads))
        .number("GROUP", group)
        .number("VECS", held / vec)
        .number("BLOCKS", resident_blocks)
        // There are no registers for more rows of f32 or of single elements.
        .number("DEPTH", if o.x.dtype == DType::F32 || vec == 1 { 1 } else { depth })
        // Weights loaded early hide their latency but hold registers. layer_norm.fwd 8192x8192: 72 late, 89 early.
        .flag("EARLY_AFFINE", held <= 24);
    Ok(o.recipe(source, blocks, threads))
}

fn wide(arch: &Arch, o: Operands) -> Recipe {
    const THREADS: usize = 512;
    let blocks = o.x.rows.count.min(2 * arch.multiprocessors);
    o.recipe(o.source(source_file!("norm_wide.cu"), THREADS), blocks, THREADS)
}
