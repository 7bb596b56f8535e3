//! The plain grouped products, and the host side of `grouped.h`, which vendors' kernels share.

use kernary_core::backend::{KernelDef, OpDef, Problem, Slot};
use kernary_core::ops::families::Grouped;
use kernary_core::ops::{grouped_gemm, grouped_outer};
use kernary_core::{DType, Refusal};

use crate::{Arch, Args, Gpu, Launch, Param, Params, Recipe, Source, fields};

/// Sizes are 32-bit numbers in the kernels, with room to step past the end.
const MAX_LEN: usize = 1 << 30;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    const TILE: usize = 64;
    both(gpu, ["grouped_gemm/tiled", "grouped_outer/tiled"], |_, product| {
        let launch = Launch::new("grouped", product.most_tiles([TILE; 2]), 256);
        let source = product.define(Source::portable("grouped.cu"));
        Ok(Recipe::default().then(source, &[launch], product.params()).without_matrix_units())
    })
}

/// The kernels with these names of the product and of the sums of outer products, for a source that includes `grouped.h`.
pub fn both(
    gpu: &Gpu,
    [gemm, outer]: [&'static str; 2],
    choose: impl Fn(&Arch, Product) -> Result<Recipe, Refusal> + Clone + Send + Sync + 'static,
) -> Vec<KernelDef> {
    let kernel = |name, op: &'static OpDef, last| {
        let choose = choose.clone();
        gpu.kernel(name, op, op.slots_through(last), move |arch, p| choose(arch, Product::of(p)?))
    };
    vec![
        kernel(gemm, &grouped_gemm::OP, grouped_gemm::BIAS),
        kernel(outer, &grouped_outer::OP, grouped_outer::B_ROWS),
    ]
}

/// `sizes` are the groups, the rows, and the columns of both factors.
pub(super) fn require_countable(sizes: [usize; 4]) -> Result<(), Refusal> {
    if sizes.iter().any(|&len| len > MAX_LEN) {
        return Err(Refusal::new(format!("takes up to {MAX_LEN} groups, rows and columns, got {sizes:?}")));
    }
    Ok(())
}

/// The most pieces of this height that `rows` are cut into, however they are dealt to the groups or to none.
pub(super) fn most_pieces(rows: usize, groups: usize, height: usize) -> usize {
    rows.min(rows / height + groups + 1)
}

/// One matrix, or one for each group.
#[derive(Clone, Copy)]
pub struct Stack {
    /// Where it is.
    pub slot: Slot,
    /// The slot that lists the rows to take, if one does.
    pub rows: Option<Slot>,
    /// The type of its elements.
    pub dtype: DType,
    /// That of its first element, in bytes.
    pub alignment: usize,
    /// The matrices, and their rows and columns.
    pub shape: [usize; 3],
    /// In elements, and 0 where there is only one.
    pub strides: [usize; 3],
}

impl Stack {
    fn of(p: &Problem, slot: Slot, rows: Option<Slot>) -> Option<Self> {
        let operand = p.operands(slot).first()?;
        let (layout, mut shape, mut strides) = (operand.layout, [1; 3], [0; 3]);
        for (dim, (&len, &stride)) in
            (3 - layout.shape().len()..).zip(layout.shape().iter().zip(layout.strides()))
        {
            (shape[dim], strides[dim]) = (len, if len > 1 { stride } else { 0 });
        }
        let rows = rows.filter(|&rows| p.has(rows));
        Some(Self { slot, rows, dtype: layout.dtype(), alignment: operand.alignment, shape, strides })
    }

    /// The transposes of its matrices.
    pub fn transposed(mut self) -> Self {
        self.shape.swap(1, 2);
        self.strides.swap(1, 2);
        self
    }

    fn param(stack: Option<Self>, args: &Args<'_>) -> impl Param + use<> {
        let ([_, height, width], [group_stride, row_stride, column_stride]) =
            stack.map_or(([0; 3], [0; 3]), |it| (it.shape, it.strides));
        let (data, rows) =
            (args.address(stack.map(|it| it.slot)), args.address(stack.and_then(|it| it.rows)));
        fields! { data, rows, group_stride, row_stride, column_stride, height: height as u32, width: width as u32 }
    }
}

/// A grouped product as `grouped.h` sees it.
#[derive(Clone, Copy)]
pub struct Product {
    /// Whether it is a sum of outer products.
    pub is_outer: bool,
    /// The left factor.
    pub a: Stack,
    /// The right factor.
    pub b: Stack,
    /// The result.
    pub c: Stack,
    /// A row for each group.
    pub bias: Option<Stack>,
    ends: Slot,
    groups: usize,
    rows: usize,
    k: usize,
}

impl Product {
    fn of(p: &Problem) -> Result<Self, Refusal> {
        let (slots, is_outer) = (Grouped::of(p.op()), *p.op() == grouped_outer::OP);
        p.require_contiguous(&[slots.ends, slots.a_rows, slots.b_rows])?;
        let [a, b, c] = [(slots.a, Some(slots.a_rows)), (slots.b, Some(slots.b_rows)), (slots.c, None)]
            .map(|(slot, rows)| Stack::of(p, slot, rows).expect("the op requires it"));
        let (groups, rows) =
            (p.layout(slots.ends).len(), a.rows.map_or(a.shape[1], |listed| p.layout(listed).len()));
        require_countable([groups, rows, a.shape[2], b.shape[2]])?;
        let (bias, k) = (Stack::of(p, slots.bias, None), if is_outer { rows } else { a.shape[2] });
        Ok(Self { is_outer, a, b, c, bias, ends: slots.ends, groups, rows, k })
    }

    /// The most output tiles of this height and width, however the rows are dealt to the groups.
    pub fn most_tiles(&self, [height, width]: [usize; 2]) -> usize {
        let [_, m, n] = self.c.shape;
        let down = if self.is_outer {
            self.groups * m.div_ceil(height)
        } else {
            most_pieces(m, self.groups, height)
        };
        down.saturating_mul(n.div_ceil(width))
    }

    /// Defines the names that `grouped.h` uses.
    pub fn define(&self, source: Source) -> Source {
        source.dtype("T", self.a.dtype).dtype("C_T", self.c.dtype).flag("OUTER", self.is_outer)
    }

    /// Its `Params`.
    pub fn params(self) -> Params {
        let [groups, rows, m, n, k] =
            [self.groups, self.rows, self.c.shape[1], self.c.shape[2], self.k].map(|len| len as u32);
        Params::of(move |args| {
            let [a, b, bias, c] =
                [Some(self.a), Some(self.b), self.bias, Some(self.c)].map(|stack| Stack::param(stack, args));
            fields! { a, b, bias, c, ends: args.address(self.ends), fault: args.fault, groups, rows, m, n, k }
        })
    }
}
