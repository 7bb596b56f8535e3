//! The compiler's own nodes, which move bits. Its source checks no dtype, except that it stays the same.

use super::{Kernel, Node, expect, expect_repeats_to, single};
use crate::abi::HABANA_DIM_MAX;
use crate::array::{Form, walk};
use crate::refusal::{Result, require};

pub fn find(guid: &str, node: Node<'_>) -> Option<Result<Kernel>> {
    Some(match guid {
        "identity" => relabel(node, |x, y| x == y),
        "reshape" => relabel(node, |x, y| x.dtype == y.dtype && x.len() == y.len()),
        "reinterpret_cast" => relabel(node, |x, y| x.bytes() == y.bytes() && x.sizes[1..] == y.sizes[1..]),
        "broadcast" => broadcast(node),
        "slice_axis" => slice(node),
        "concat" => concat(node),
        "strided_view" => strided_view(node),
        "strided_insert" => strided_insert(node),
        _ => return None,
    })
}

fn relabel(node: Node<'_>, is_allowed: fn(&Form, &Form) -> bool) -> Result<Kernel> {
    let (([x], [y]), ()) = (node.operands()?, node.no_params()?);
    require!(is_allowed(x, y), "it cannot make that change");
    single(|inputs| inputs[0].bytes.into())
}

fn view(x: &Form, y: &Form, offset: usize, strides: Vec<usize>) -> Result<Kernel> {
    expect("output", y, &Form::new(x.dtype, &y.sizes))?;
    let sizes = y.sizes.clone();
    single(move |inputs| inputs[0].walk(offset, &sizes, &strides))
}

fn broadcast(node: Node<'_>) -> Result<Kernel> {
    let (([x], [y]), ()) = (node.operands()?, node.no_params()?);
    expect_repeats_to(x, y)?;
    view(x, y, 0, x.repeating_strides(y.sizes.len()))
}

/// `synSliceAxisParamsV2`.
fn slice(node: Node<'_>) -> Result<Kernel> {
    let (([x], [y]), params) = (node.operands()?, node.params(&[24])?);
    let (axis, begin, end) = (params.axis(0, x)?, params.size(8), params.size(16));
    require!(begin < end && end <= x.sizes[axis], "{begin}..{end} is not within axis {axis}");
    expect("output", y, &x.resized(axis, end - begin))?;
    view(x, y, begin * x.stride(axis), x.repeating_strides(x.sizes.len()))
}

/// `synConcatenateParams`.
fn concat(node: Node<'_>) -> Result<Kernel> {
    let ([], [y]) = Node { inputs: &[], ..node }.operands()?;
    let axis = node.params(&[4])?.axis(0, y)?;
    let mut total = 0;
    for x in node.inputs {
        let size = x.sizes.get(axis).copied().unwrap_or(1);
        expect("input", x, &y.resized(axis, size))?;
        total += size;
    }
    expect("output", y, &y.resized(axis, total))?;
    let runs = y.len() / y.stride(axis + 1);
    single(move |inputs| {
        let mut joined = Vec::new();
        for run in 0..runs {
            for input in inputs {
                let bytes = input.bytes.len() / runs;
                joined.extend_from_slice(&input.bytes[run * bytes..][..bytes]);
            }
        }
        joined
    })
}

/// `synStridedOpParams`: where the elements of `part` lie in `whole`.
fn placement(node: Node<'_>, part: &Form, whole: &Form) -> Result<(usize, Vec<usize>)> {
    let params = node.params(&[8 + 8 * HABANA_DIM_MAX])?;
    let (offset, strides): (_, Vec<_>) =
        (params.size(0), (1..=part.sizes.len()).map(|i| params.size(8 * i)).collect());
    let reaches = part.sizes.iter().zip(&strides).map(|(size, stride)| stride.saturating_mul(size - 1));
    let last = reaches.fold(offset, usize::saturating_add);
    require!(last < whole.len(), "strides {strides:?} from {offset} reach element {last} of {whole:?}");
    Ok((offset, strides))
}

fn strided_view(node: Node<'_>) -> Result<Kernel> {
    let ([whole], [part]) = node.operands()?;
    let (offset, strides) = placement(node, part, whole)?;
    view(whole, part, offset, strides)
}

fn strided_insert(node: Node<'_>) -> Result<Kernel> {
    let ([whole, part], [y]) = node.operands()?;
    expect("output", y, whole)?;
    expect("insert", part, &Form::new(whole.dtype, &part.sizes))?;
    let (offset, strides) = placement(node, part, whole)?;
    let places = walk(&Vec::from_iter(0..whole.len()), offset, &part.sizes, &strides);
    let mut is_written = vec![false; whole.len()];
    for &place in &places {
        require!(!std::mem::replace(&mut is_written[place], true), "it writes element {place} twice");
    }
    let width = whole.dtype.bytes();
    single(move |inputs| {
        let mut whole = inputs[0].bytes.to_vec();
        for (place, element) in places.iter().zip(inputs[1].bytes.chunks(width)) {
            whole[place * width..][..width].copy_from_slice(element);
        }
        whole
    })
}
