//! The host side of `norm.h`: the operands of any of the norms.

use kernary_core::backend::Problem;
use kernary_core::ops::Casting;
use kernary_core::ops::families::Norm;
use kernary_core::{DType, Refusal};

use crate::ops::matrix::{Matrix, vector_len};
use crate::{Launch, Recipe, Source, fields};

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
    slots: &'static Norm,
    has_offset: bool,
    centered: bool,
    rounds_early: bool,
}

impl Operands {
    pub fn of(p: &Problem, centered: bool) -> Result<Self, Refusal> {
        let slots @ &Norm {
            x, residual, sum, y, dy, dsum, dresidual, dx, weight, bias, dweight, dbias, ..
        } = Norm::of(p.op());
        let [x, addend, out, side] = match (dresidual.exists(), dy.exists()) {
            (true, _) => [sum, dsum, dresidual, dx],
            (false, true) => [x, dsum, dx, dresidual],
            (false, false) => [x, residual, y, sum],
        };
        let [x, dy, addend, out, side, weight, bias, dweight, dbias] =
            Matrix::each(p, [x, dy, addend, out, side, weight, bias, dweight, dbias])?;
        let x = x.expect("every norm requires its input");
        let is_llama = slots.casting.exists() && Casting::of(p, slots.casting) == Casting::Llama;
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
            slots,
            has_offset: p.has(slots.offset),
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

    /// A `file` that includes `norm.h`.
    pub fn source(&self, file: &'static str) -> Source {
        let dtype = |matrix: Option<Matrix>| matrix.unwrap_or(self.x).dtype;
        Source::portable(file)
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
            .flag("HAS_OFFSET", self.has_offset)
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
        Recipe::of(source, &launches, move |args| {
            fields! {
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
                rows: self.x.rows.count,
                width: self.x.rows.width,
                clusters,
                eps: args.scalar(self.slots.eps),
                offset: args.scalar(self.slots.offset),
                branch_scale: args.scalar(self.slots.branch_scale),
                count: self.x.rows.width as f32,
                share,
            }
        })
        .scratch(clusters.saturating_mul(summed_columns).saturating_mul(size_of::<f32>()))
    }
}
