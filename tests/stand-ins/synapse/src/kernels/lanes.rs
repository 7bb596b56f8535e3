//! Vector kernels that work along an axis.

use super::{Kernel, Node, expect, single};
use crate::abi::Status;
use crate::array::{Form, from_floats, walk};
use crate::dtype::DType::{self, *};
use crate::refusal::{Result, require};

pub fn find(stem: &str, dtype: DType, node: Node<'_>) -> Option<Result<Kernel>> {
    Some(match (stem, dtype) {
        ("reduce_sum_multi_dim_fwd", F32 | I32) => reduce(node, dtype, |lane| lane.iter().sum()),
        // No source says that a NaN wins, so here it loses.
        ("reduce_max_multi_dim_fwd", F32 | I32) => reduce(node, dtype, largest),
        ("softmax_fwd", F32) => along_rows(node, |[x]| log_softmax(x).map(f64::exp).collect()),
        ("logsoftmax_fwd", F32) => along_rows(node, |[x]| log_softmax(x).collect()),
        ("softmax_bwd", F32) => along_rows(node, |[y, dy]| {
            let dot: f64 = y.iter().zip(dy).map(|(y, dy)| y * dy).sum();
            y.iter().zip(dy).map(|(y, dy)| y * (dy - dot)).collect()
        }),
        ("logsoftmax_bwd_data", F32) => along_rows(node, |[dy, y]| {
            let total: f64 = dy.iter().sum();
            y.iter().zip(dy).map(|(y, dy)| dy - y.exp() * total).collect()
        }),
        ("gather_fwd", F32 | BF16 | F16 | I32) => gather(node, dtype),
        ("rotary_pos_embedding_fwd", F32) => rotate(node),
        _ => return None,
    })
}

fn largest(lane: &[f64]) -> f64 {
    lane.iter().copied().fold(f64::NAN, f64::max)
}

fn log_softmax(x: &[f64]) -> impl Iterator<Item = f64> {
    let peak = largest(x);
    let log_sum = x.iter().map(|x| (x - peak).exp()).sum::<f64>().ln();
    x.iter().map(move |x| x - peak - log_sum)
}

/// `ns_Reduction::ParamsV2`: a bit for each axis, or none for all, and whether they stay with size 1.
fn reduce(node: Node<'_>, dtype: DType, fold: fn(&[f64]) -> f64) -> Result<Kernel> {
    let (([x], [y]), params) = (node.operands()?, node.params(&[8])?);
    let (mask, keeps_axes, rank) = (params.i32(0), params.bool(4)?, x.sizes.len());
    require!(mask >> rank == 0, "the mask {mask:#b} names an axis that {x:?} lacks");
    let is_reduced = |axis: &usize| mask == 0 || mask >> axis & 1 == 1;
    let size = |axis| if is_reduced(&axis) { keeps_axes.then_some(1) } else { Some(x.sizes[axis]) };
    let sizes: Vec<_> = (0..rank).filter_map(size).collect();
    expect("input", x, &Form::new(dtype, &x.sizes))?;
    expect("output", y, &Form::new(dtype, if sizes.is_empty() { &[1] } else { &sizes }))?;

    let reduced_first = (0..rank).filter(is_reduced).chain((0..rank).filter(|axis| !is_reduced(axis)));
    let (sizes, strides): (Vec<_>, Vec<_>) =
        reduced_first.map(|axis| (x.sizes[axis], x.stride(axis))).unzip();
    let lane = x.len() / y.len();
    Ok(Box::new(move |inputs| {
        let results = Vec::from_iter(walk(&inputs[0].floats(), 0, &sizes, &strides).chunks(lane).map(fold));
        let fits = |&result: &f64| i32::try_from(result as i64).is_ok();
        require!(dtype == F32 || results.iter().all(fits), "no result is defined for a sum that overflows");
        Ok(vec![from_floats(dtype, results)])
    }))
}

/// `ns_Softmax::Params`.
fn along_rows<const N: usize>(node: Node<'_>, f: fn([&[f64]; N]) -> Vec<f64>) -> Result<Kernel> {
    let (inputs, [y]) = node.operands::<N, 1>()?;
    expect("output", y, &Form::new(F32, &y.sizes))?;
    inputs.into_iter().try_for_each(|input| expect("input", input, y))?;
    require!(node.params(&[4])?.axis(0, y)? == 0, "only the fastest axis is modelled");
    let (width, len) = (y.sizes[0], y.len());
    single(move |inputs| {
        let inputs: [_; N] = std::array::from_fn(|i| inputs[i].floats());
        let row = |start| f(inputs.each_ref().map(|input| &input[start..start + width]));
        from_floats(F32, (0..len).step_by(width).flat_map(row))
    })
}

/// `ns_GatherKernel::Params`.
fn gather(node: Node<'_>, dtype: DType) -> Result<Kernel> {
    let ([data, indices], [y]) = node.operands()?;
    let axis = node.params(&[4])?.axis(0, data)?;
    expect("data", data, &Form::new(dtype, &data.sizes))?;
    expect("list of indices", indices, &Form::new(I32, &[indices.len()]))?;
    expect("output", y, &data.resized(axis, indices.len()))?;
    let (slice, size) = (data.stride(axis) * dtype.bytes(), data.sizes[axis]);
    Ok(Box::new(move |inputs| {
        let (indices, mut gathered) = (inputs[1].integers(), Vec::new());
        for slices in inputs[0].bytes.chunks(slice * size) {
            for &index in &indices {
                require!((0..size as i64).contains(&index), "index {index} is outside 0..{size}");
                gathered.extend_from_slice(&slices[index as usize * slice..][..slice]);
            }
        }
        Ok(vec![gathered])
    }))
}

/// `ns_RoPESt2::ParamsV2`. The tables are as wide as `x`, and sines come first.
///
/// Intel gives it heads outside tokens only together with each token's row of the tables, as here. With no such
/// positions, its tokens are always the slowest axis.
fn rotate(node: Node<'_>) -> Result<Kernel> {
    let (([x, sin, cos, positions], [y]), params) = (node.operands()?, node.params(&[8])?);
    require!((params.i32(0), params.i32(4)) == (0, 0), "only rotating halves at offset 0 is modelled");
    let [width, tokens, heads, batch] = x.sizes[..] else {
        return Err(Status::Fail.misuse("its input must have sizes [lanes, tokens, heads, batch]"));
    };
    let (half, rows) = (width / 2, cos.len() / width);
    expect("input", x, &Form::new(F32, &[2 * half, tokens, heads, batch]))?;
    expect("output", y, x)?;
    expect("table of sines", sin, &Form::new(F32, &[width, rows, 1, 1]))?;
    expect("table of cosines", cos, sin)?;
    expect("list of positions", positions, &Form::new(I32, &[tokens, batch]))?;
    Ok(Box::new(move |inputs| {
        let ([x, sin, cos], positions) = ([0, 1, 2].map(|i| inputs[i].floats()), inputs[3].integers());
        require!(
            positions.iter().all(|row| (0..rows as i64).contains(row)),
            "a position is outside 0..{rows}"
        );
        let turned = x.chunks(width).enumerate().flat_map(|(at, x)| {
            let row = positions[at / (heads * tokens) * tokens + at % tokens] as usize * width;
            let partner = move |i: usize| if i < half { -x[i + half] } else { x[i - half] };
            let (sin, cos) = (&sin[row..], &cos[row..]);
            (0..width).map(move |i| x[i] * cos[i] + partner(i) * sin[i])
        });
        Ok(vec![from_floats(F32, turned)])
    }))
}
