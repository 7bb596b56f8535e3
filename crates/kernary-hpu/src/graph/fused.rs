//! Synapse's kernels for whole layers, in f32.
//!
//! Their operands are in the order of Intel's PyTorch bridge, which for most is the only source. So each op that
//! uses one has a second kernel of elementary nodes. None takes an empty tensor.

use super::wire::Params;
use super::{Elem, Float, Tensor};

fn call<'g, const N: usize>(
    name: &str,
    params: Params<'_>,
    inputs: &[Float<'g>],
    outputs: [Tensor; N],
) -> [Float<'g>; N] {
    let raw: Vec<_> = inputs.iter().map(|input| input.raw()).collect();
    inputs[0].graph.node_of(&format!("{name}_f32"), params, &raw, outputs).map(|output| output.typed())
}

/// A kernel whose one output is like its first input.
fn simple<'g>(name: &str, params: Params<'_>, inputs: &[Float<'g>]) -> Float<'g> {
    call(name, params, inputs, [inputs[0].alike()])[0]
}

/// A value for each row of `x`.
fn statistic(x: Float<'_>) -> Tensor {
    let mut shape = x.shape();
    shape[x.shape().len() - 1] = 1;
    Tensor::new(Elem::F32, &shape)
}

/// Layer normalization takes rank 4.
fn as_image(matrix: Float<'_>) -> Float<'_> {
    matrix.reshape(&[vec![1, 1], matrix.shape()].concat())
}

pub(crate) fn rms_norm<'g>(x: Float<'g>, gain: Float<'g>, eps: f32) -> Float<'g> {
    call("rms_norm_ex_fwd", Params::Words(&[1, eps.to_bits()]), &[x, gain], [x.alike(), statistic(x)])[0]
}

/// The gradients of `x` and `gain`.
pub(crate) fn rms_norm_backward<'g>(
    x: Float<'g>,
    dy: Float<'g>,
    gain: Float<'g>,
    rho: Float<'g>,
) -> [Float<'g>; 2] {
    const IN_STAGES: &[u32] = &[0, 0, 0, 1];
    call("rms_norm_ex_bwd", Params::Words(IN_STAGES), &[dy, x, gain, rho], [x.alike(), gain.alike()])
}

pub(crate) fn layer_norm<'g>(x: Float<'g>, weight: Float<'g>, bias: Float<'g>, eps: f32) -> Float<'g> {
    let image = as_image(x);
    let outputs = [image.alike(), statistic(image), statistic(image)];
    call("layer_norm_fwd", Params::Words(&[1, eps.to_bits()]), &[image, bias, weight], outputs)[0]
        .reshape(&x.shape())
}

/// The gradients of `x`, the weight and the bias.
pub(crate) fn layer_norm_backward<'g>(
    x: Float<'g>,
    dy: Float<'g>,
    weight: Float<'g>,
    [mean, rho]: [Float<'g>; 2],
) -> [Float<'g>; 3] {
    let inputs = [as_image(x), as_image(dy), as_image(mean), as_image(rho), weight];
    let outputs = [inputs[0].alike(), weight.alike(), weight.alike()];
    let [dx, dbias, dweight] = call("layer_norm_bwd", Params::Words(&[0, 0]), &inputs, outputs);
    [dx.reshape(&x.shape()), dweight, dbias]
}

/// Of each row of a matrix.
pub(crate) fn softmax(x: Float<'_>, is_log: bool) -> Float<'_> {
    simple(if is_log { "logsoftmax_fwd" } else { "softmax_fwd" }, Params::Axis(1), &[x])
}

pub(crate) fn softmax_backward<'g>(y: Float<'g>, dy: Float<'g>, is_log: bool) -> Float<'g> {
    match is_log {
        true => simple("logsoftmax_bwd_data", Params::Axis(1), &[dy, y]),
        false => simple("softmax_bwd", Params::Axis(1), &[y, dy]),
    }
}

pub(crate) fn silu(x: Float<'_>) -> Float<'_> {
    simple("silu_fwd", Params::None, &[x])
}

pub(crate) fn silu_backward<'g>(x: Float<'g>, dy: Float<'g>) -> Float<'g> {
    simple("silu_bwd", Params::None, &[dy, x])
}

/// Turns lane `i` with lane `i + pairs` of `[batch, heads, seq, 2·pairs]`, by `[batch or 1, 1, seq, pairs]`.
///
/// The kernel takes this layout only with one table for the batch, and each token's row in that.
pub(crate) fn rotate_halves<'g>(x: Float<'g>, cos: Float<'g>, sin: Float<'g>) -> Float<'g> {
    const NO_OFFSET_BY_HALVES: &[u32] = &[0, 0];
    let (graph, batch, tables) = (x.graph(), x.shape()[0], cos.shape());
    let (seq, rows) = (tables[2], tables[0] * tables[2]);
    let positions = graph.range(rows).reshape(&[tables[0], seq]).broadcast(&[batch, seq]);
    let [sin, cos] = [sin, cos].map(|table| Float::concat(3, &[table.reshape(&[1, 1, rows, tables[3]]); 2]));
    let inputs = [x.raw(), sin.raw(), cos.raw(), positions.raw()];
    graph.node("rotary_pos_embedding_fwd_f32", Params::Words(NO_OFFSET_BY_HALVES), &inputs, x.alike()).typed()
}
