//! RMSNorm and LayerNorm, forward and backward.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{KernelDef, OpDef, Problem, Slot};
use kernary_core::ops::{Casting, layer_norm, layer_norm_backward, rms_norm, rms_norm_backward};
use kernary_core::{DType, Refusal};

use super::matrix::{Matrix, vector_len};
use crate::recipe::RowsParam;
use crate::{Arch, Gpu, Launch, Recipe, Source, SourceFile, source_file};

/// Where an op keeps what the shared kernels need.
struct Norm {
    op: &'static OpDef,
    kernel_names: [&'static str; 2],
    slots: &'static [Slot],
    centered: bool,
}

static NORMS: [Norm; 4] = [
    {
        use rms_norm::*;
        let slots = &[X, Y, WEIGHT, EPS, OFFSET, CASTING];
        Norm { op: &OP, kernel_names: ["rms_norm/row", "rms_norm/wide"], slots, centered: false }
    },
    {
        use rms_norm_backward::*;
        let slots = &[X, DY, DX, WEIGHT, DWEIGHT, EPS, OFFSET, CASTING];
        Norm {
            op: &OP,
            kernel_names: ["rms_norm_backward/row", "rms_norm_backward/wide"],
            slots,
            centered: false,
        }
    },
    {
        use layer_norm::*;
        let slots = &[X, Y, WEIGHT, BIAS, EPS];
        Norm { op: &OP, kernel_names: ["layer_norm/row", "layer_norm/wide"], slots, centered: true }
    },
    {
        use layer_norm_backward::*;
        let slots = &[X, DY, DX, WEIGHT, DWEIGHT, DBIAS, EPS];
        Norm {
            op: &OP,
            kernel_names: ["layer_norm_backward/row", "layer_norm_backward/wide"],
            slots,
            centered: true,
        }
    },
];

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    let both = |norm: &'static Norm| {
        let [row_name, wide_name] = norm.kernel_names;
        [
            gpu.kernel(row_name, norm.op, norm.slots, |arch, p| row(arch, Operands::of(norm, p)?)),
            gpu.kernel(wide_name, norm.op, norm.slots, |arch, p| Ok(wide(arch, Operands::of(norm, p)?))),
        ]
    };
    NORMS.iter().flat_map(both).collect()
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    x: RowsParam,
    dy: RowsParam,
    out: RowsParam,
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
}

#[derive(Clone, Copy)]
struct Operands {
    x: Matrix,
    dy: Option<Matrix>,
    out: Option<Matrix>,
    weight: Option<Matrix>,
    bias: Option<Matrix>,
    dweight: Option<Matrix>,
    dbias: Option<Matrix>,
    eps: Option<Slot>,
    offset: Option<Slot>,
    centered: bool,
    rounds_early: bool,
}

impl Operands {
    /// The norms name their slots alike, so one reader serves them all.
    fn of(norm: &Norm, p: &Problem) -> Result<Self, Refusal> {
        let matrix = |name| Matrix::optional(p, norm.op.slot(name));
        let (x, weight) = (matrix("x")?.expect("every norm requires `x`"), matrix("weight")?);
        let is_llama = norm.op.slot("casting").is_some_and(|slot| Casting::of(p, slot) == Casting::Llama);
        Ok(Self {
            x,
            dy: matrix("dy")?,
            out: matrix("y")?.or(matrix("dx")?),
            weight,
            bias: matrix("bias")?,
            dweight: matrix("dweight")?,
            dbias: matrix("dbias")?,
            eps: norm.op.slot("eps"),
            offset: norm.op.slot("offset").filter(|&slot| p.has(slot)),
            centered: norm.centered,
            rounds_early: is_llama && weight.is_some() && x.dtype != DType::F32,
        })
    }

    fn is_backward(&self) -> bool {
        self.dy.is_some()
    }

    fn vector_len(&self) -> usize {
        let vectorized = [Some(self.x), self.dy, self.out, self.weight, self.bias];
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
            out: args.rows(self.out),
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
        })
        .scratch(blocks.saturating_mul(summed_columns).saturating_mul(size_of::<f32>()))
    }
}

fn row(arch: &Arch, o: Operands) -> Result<Recipe, Refusal> {
    const MAX_GROUP: usize = 512;
    let (vec, width) = (o.vector_len(), o.x.rows.width);
    // Elements that a thread holds: what is fastest, and what fits its registers.
    let (wanted, most) = match (o.is_backward(), vec) {
        (false, 1) => (8, 16),
        (false, _) => (16, 32),
        (true, 1) => (8, 8),
        (true, _) => (16, 16),
    };
    if width > MAX_GROUP * most {
        return Err(Refusal::new(format!(
            "holds rows of up to {} such elements, got {width}",
            MAX_GROUP * most
        )));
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
    let groups = (if o.is_backward() { 256 } else { 128 } / group).max(1);
    let threads = groups * group;
    let resident = match o.is_backward() {
        false => 512 / threads,
        true if held > 16 => 256 / threads,
        true => 512 / threads,
    }
    .max(1);
    let mut blocks = o.x.rows.count.div_ceil(groups);
    if o.is_backward() {
        blocks = blocks.min(resident * arch.multiprocessors);
    }
    let depth = if o.x.dtype == DType::F32 || vec == 1 { 1 } else { 2 };
    let source = (o.source(source_file!("norm_row.cu"), threads))
        .number("GROUP", group)
        .number("VECS", held / vec)
        .number("BLOCKS", resident)
        .number("DEPTH", depth);
    Ok(o.recipe(source, blocks, threads))
}

fn wide(arch: &Arch, o: Operands) -> Recipe {
    const THREADS: usize = 512;
    let blocks = o.x.rows.count.min(2 * arch.multiprocessors);
    o.recipe(o.source(source_file!("norm_wide.cu"), THREADS), blocks, THREADS)
}
