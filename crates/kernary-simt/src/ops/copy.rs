//! Copies, casts and fills.

use kernary_core::backend::{Axis, KernelDef, MAX_ALIGNMENT, Operand, Problem, Slot};
use kernary_core::ops::{copy, fill};
use kernary_core::{DType, Layout};

use super::matrix::{starts_aligned, vector_len};
use crate::{Gpu, Launch, Params, Recipe, Source, fields};

const THREADS: usize = 256;

pub(super) fn kernels(gpu: &Gpu) -> Vec<KernelDef> {
    vec![
        gpu.kernel("copy/strided", &copy::OP, &[copy::SRC, copy::DST], |_, p| {
            Ok(choose(p, Some(copy::SRC), copy::DST))
        }),
        gpu.kernel("fill/strided", &fill::OP, &[fill::DST, fill::VALUE], |_, p| {
            Ok(choose(p, None, fill::DST))
        }),
    ]
}

/// At least one dimension, in the order of the destination's memory, with dense neighbours merged.
fn merged_dimensions(src: Layout, dst: Layout) -> Vec<Axis> {
    let dims = Axis::merged(Axis::of(src, dst));
    if dims.is_empty() { vec![Axis { size: 1, strides: [0; 2] }] } else { dims }
}

/// With no source, this fills: as if from the destination itself, but with a value from the parameters.
fn choose(p: &Problem, src_slot: Option<Slot>, dst_slot: Slot) -> Recipe {
    let (src, dst) = (p.operands(src_slot.unwrap_or(dst_slot))[0], p.operands(dst_slot)[0]);
    if src.layout.is_empty() {
        return Recipe::default();
    }
    let mut dims = merged_dimensions(src.layout, dst.layout);
    let size = |operand: Operand| operand.layout.dtype().size();
    let vec = vector_len(MAX_ALIGNMENT / size(src).max(size(dst)), |len| {
        let inner = dims[0].strides == [1, 1] && dims[0].size.is_multiple_of(len);
        let outer = dims[1..].iter().flat_map(|dim| dim.strides).all(|stride| stride.is_multiple_of(len));
        inner && outer && starts_aligned(&src, len) && starts_aligned(&dst, len)
    });
    dims[0] = Axis { size: dims[0].size / vec, strides: dims[0].strides.map(|stride| stride * vec) };

    // A plain copy moves bits, so one variant serves all the dtypes of a size.
    let bits = [DType::U8, DType::F16, DType::F32, DType::I64].into_iter().find(|it| it.size() == size(src));
    let (from, to) = (src.layout.dtype(), dst.layout.dtype());
    let (from, to) = match (src_slot, bits) {
        (None, _) => (DType::F32, to),
        (Some(_), Some(bits)) if from == to => (bits, bits),
        (Some(_), _) => (from, to),
    };
    let each = if vec * size(src) >= 16 { 1 } else { 4 };
    let source = Source::portable("copy.cu")
        .dtype("SRC_T", from)
        .dtype("DST_T", to)
        .number("RANK", dims.len())
        .number("VEC", vec)
        .number("EACH", each)
        .number("THREADS", THREADS)
        .flag("FILLS", src_slot.is_none());
    let vectors = src.layout.len() / vec;
    let (src, dst, rank) = (src_slot, dst_slot, dims.len());
    let params = Params::of(move |args| {
        fields! {
            src: args.address(src),
            dst: args.address(dst),
            vectors,
            value: if src.is_none() { args.scalar(fill::VALUE) } else { 0.0 },
        }
    });
    let params = params.array("dims", rank, dims, |_, &Axis { size, strides: [src_stride, dst_stride] }| {
        fields! { size, src_stride, dst_stride }
    });
    Recipe::default().then(source, &[Launch::new("copy", vectors.div_ceil(each * THREADS), THREADS)], params)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dimensions_merge_only_where_both_sides_are_dense() {
        let dense = Layout::new(DType::F32, &[2, 3, 4]).unwrap();
        let padded = Layout::strided(DType::F32, &[2, 3, 4], &[20, 4, 1]).unwrap();
        let sizes = |src| merged_dimensions(src, dense).iter().map(|dim| dim.size).collect::<Vec<_>>();
        assert_eq!(sizes(dense), [24]);
        assert_eq!(sizes(padded), [12, 2]);
    }
}
