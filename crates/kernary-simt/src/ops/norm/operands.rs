//! The host side of `norm.h`: the operands of any of the norms.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{Problem, Slot};
use kernary_core::ops::Casting;
use kernary_core::{DType, Refusal};

use crate::ops::cluster;
use crate::ops::matrix::{Matrix, vector_len};
use crate::recipe::RowsParam;
use crate::{Launch, Recipe, Source, SourceFile, source_file};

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
    clusters: u64,
    eps: f32,
    offset: f32,
    branch_scale: f32,
    count: f32,
    share: u64,
}

#[derive(Clone, Copy)]
pub(super) struct Operands {
    pub x: Matrix,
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
    pub fn of(p: &Problem, centered: bool) -> Result<Self, Refusal> {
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

    pub fn is_backward(&self) -> bool {
        self.dy.is_some()
    }

    pub fn has_bias(&self) -> bool {
        self.bias.is_some()
    }

    /// `x`, and the operands of its shape.
    pub fn data(&self) -> impl Iterator<Item = Matrix> {
        [Some(self.x), self.dy, self.addend, self.out, self.side].into_iter().flatten()
    }

    pub fn vector_len(&self) -> usize {
        vector_len(self.x.widest_vector(), |len| {
            let mut vectorized = self.data().chain(self.weight).chain(self.bias);
            self.x.rows.width.is_multiple_of(len) && vectorized.all(|m| m.is_aligned(len))
        })
    }

    /// The headers, and then `files`.
    pub fn source(&self, files: &[SourceFile]) -> Source {
        let dtype = |matrix: Option<Matrix>| matrix.unwrap_or(self.x).dtype;
        Source::new(&[&[cluster::HEADER, source_file!("norm.h")], files].concat())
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
    }

    /// Each block of a cluster of `rows` takes `share` columns.
    pub fn recipe(self, source: Source, rows: Launch, share: usize) -> Recipe {
        let source = source.number("THREADS", rows.threads).number("CLUSTER", rows.cluster);
        let rows = Launch { blocks: if self.x.is_empty() { 0 } else { rows.blocks }, ..rows };
        let clusters = rows.blocks / rows.cluster;
        let summed_columns = [self.dweight, self.dbias].iter().flatten().map(|m| m.rows.width).sum::<usize>();
        let (across, threads) = if clusters <= 16 { (128, 128) } else { (32, 512) };
        let launches = [rows, Launch::new("sum_columns", summed_columns.div_ceil(across), threads)];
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
            clusters: clusters as u64,
            eps: self.eps.map_or(0.0, |slot| args.scalar(slot)),
            offset: self.offset.map_or(0.0, |slot| args.scalar(slot)),
            branch_scale: self.branch_scale.map_or(1.0, |slot| args.scalar(slot)),
            count: self.x.rows.width as f32,
            share: share as u64,
        })
        .scratch(clusters.saturating_mul(summed_columns).saturating_mul(size_of::<f32>()))
    }
}
