//! Copies, casts and fills.

use bytemuck::{Pod, Zeroable};
use kernary_core::backend::{Axis, KernelDef, MAX_ALIGNMENT, Operand, Problem, Slot};
use kernary_core::ops::{copy, fill};
use kernary_core::{DType, Layout};

use super::matrix::{starts_aligned, vector_len};
use crate::{Gpu, Launch, Recipe, Source, source_file};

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

#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Pod, Zeroable)]
struct Dimension {
    size: u64,
    src_stride: u64,
    dst_stride: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
struct Params {
    src: u64,
    dst: u64,
    vectors: u64,
    value: f32,
    unused: f32,
    dims: [Dimension; 6],
}

/// At least one dimension, in the order of the destination's memory, with dense neighbours merged.
fn merged_dimensions(src: Layout, dst: Layout) -> Vec<Dimension> {
    let dimension = |Axis { size, strides: [src, dst] }| Dimension {
        size: size as u64,
        src_stride: src as u64,
        dst_stride: dst as u64,
    };
    let mut dims: Vec<_> = Axis::merged(Axis::of(src, dst)).into_iter().map(dimension).collect();
    if dims.is_empty() {
        dims.push(Dimension { size: 1, ..Dimension::default() });
    }
    dims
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
        let whole = |n: u64| n.is_multiple_of(len as u64);
        let inner = dims[0].src_stride == 1 && dims[0].dst_stride == 1 && whole(dims[0].size);
        let outer = dims[1..].iter().all(|dim| whole(dim.src_stride) && whole(dim.dst_stride));
        inner && outer && starts_aligned(&src, len) && starts_aligned(&dst, len)
    });
    let Dimension { size: len, src_stride, dst_stride } = dims[0];
    let step = vec as u64;
    dims[0] = Dimension { size: len / step, src_stride: src_stride * step, dst_stride: dst_stride * step };

    // A plain copy moves bits, so one variant serves all the dtypes of a size.
    let bits = match size(src) {
        1 => DType::U8,
        2 => DType::F16,
        4 => DType::F32,
        _ => DType::I64,
    };
    let (from, to) = (src.layout.dtype(), dst.layout.dtype());
    let (from, to) = match src_slot {
        None => (DType::F32, to),
        Some(_) if from == to => (bits, bits),
        Some(_) => (from, to),
    };
    let each = if vec * size(src) >= 16 { 1 } else { 4 };
    let source = Source::new(&[source_file!("copy.cu")])
        .dtype("SRC_T", from)
        .dtype("DST_T", to)
        .number("RANK", dims.len())
        .number("VEC", vec)
        .number("EACH", each)
        .number("THREADS", THREADS)
        .flag("FILLS", src_slot.is_none());
    let vectors = src.layout.len() / vec;
    let dims = std::array::from_fn(|d| dims.get(d).copied().unwrap_or_default());
    Recipe::of(source, &[Launch::new("copy", vectors.div_ceil(each * THREADS), THREADS)], move |args| {
        Params {
            src: args.address(src_slot),
            dst: args.address(dst_slot),
            value: if src_slot.is_none() { args.scalar(fill::VALUE) } else { 0.0 },
            unused: 0.0,
            vectors: vectors as u64,
            dims,
        }
    })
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
