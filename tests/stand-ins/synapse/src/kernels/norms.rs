//! The fused norms, over the fastest axis.

use super::{Kernel, Node, expect};
use crate::array::{Form, from_floats};
use crate::dtype::DType::{self, F32};
use crate::refusal::{Result, require};

pub fn find(stem: &str, dtype: DType, node: Node<'_>) -> Option<Result<Kernel>> {
    Some(match (stem, dtype) {
        ("rms_norm_ex_fwd", F32) => rms_forward(node),
        ("rms_norm_ex_bwd", F32) => rms_backward(node),
        ("layer_norm_fwd", F32) => layer_forward(node),
        ("layer_norm_bwd", F32) => layer_backward(node),
        _ => return None,
    })
}

/// Checks operands that are like `x`, that have a value for each feature, and that have one for each row.
fn expect_forms(x: &Form, whole: &[&Form], by_feature: &[&Form], by_row: &[&Form]) -> Result {
    let like_x = Form::new(F32, &x.sizes);
    [x].iter().chain(whole).try_for_each(|form| expect("full-size operand", form, &like_x))?;
    by_feature.iter().try_for_each(|form| expect("weight", form, &Form::new(F32, &x.sizes[..1])))?;
    by_row.iter().try_for_each(|form| expect("statistic", form, &like_x.resized(0, 1)))
}

/// The bridge gives the older layer norms four dimensions, whatever the rank.
fn expect_rows_in_4d(x: &Form) -> Result {
    require!(
        matches!(x.sizes[..], [_, _, 1, 1]),
        "its input is {x:?}, but must have sizes [features, rows, 1, 1]"
    );
    Ok(())
}

/// `ns_LayerNormKernel::Params`, or an extension of it that is left zero.
fn epsilon(node: Node<'_>, sizes: &[usize]) -> Result<f64> {
    let params = node.params(sizes)?;
    require!(params.bool(0)?, "its epsilon is not marked valid");
    require!(
        params.0[8..].iter().all(|&byte| byte == 0),
        "the extensions of its parameters are not modelled"
    );
    Ok(params.f32(4))
}

fn rounded<const N: usize>(outputs: [Vec<f64>; N]) -> Result<Vec<Vec<u8>>> {
    Ok(outputs.map(|output| from_floats(F32, output)).into())
}

fn mean(values: impl ExactSizeIterator<Item = f64>) -> f64 {
    let len = values.len();
    values.sum::<f64>() / len as f64
}

/// Scales `x - centre` by its inverse root mean square, which it also returns, and by `gamma`.
fn normalize(x: &[f64], centres: &[f64], gamma: &[f64], epsilon: f64) -> (Vec<f64>, Vec<f64>) {
    let (mut y, mut scales) = (Vec::new(), Vec::new());
    for (row, centre) in x.chunks(gamma.len()).zip(centres) {
        let scale = (mean(row.iter().map(|x| (x - centre).powi(2))) + epsilon).sqrt().recip();
        y.extend(row.iter().zip(gamma).map(|(x, gamma)| (x - centre) * scale * gamma));
        scales.push(scale);
    }
    (y, scales)
}

/// The gradients of `x`, `gamma` and `beta`. `means` is `None` for a norm that does not centre.
fn gradients(dy: &[f64], x: &[f64], gamma: &[f64], means: Option<&[f64]>, scales: &[f64]) -> [Vec<f64>; 3] {
    let width = gamma.len();
    let (mut dx, mut dgamma, mut dbeta) = (Vec::new(), vec![0.0; width], vec![0.0; width]);
    for (row, (x, dy)) in x.chunks(width).zip(dy.chunks(width)).enumerate() {
        let unit = |i: usize| (x[i] - means.map_or(0.0, |means| means[row])) * scales[row];
        let pull = |i: usize| dy[i] * gamma[i];
        let along = mean((0..width).map(|i| pull(i) * unit(i)));
        let level = means.map_or(0.0, |_| mean((0..width).map(pull)));
        for i in 0..width {
            dx.push((pull(i) - level - unit(i) * along) * scales[row]);
            dgamma[i] += dy[i] * unit(i);
            dbeta[i] += dy[i];
        }
    }
    [dx, dgamma, dbeta]
}

fn rms_forward(node: Node<'_>) -> Result<Kernel> {
    let (([x, gamma], [y, scales]), epsilon) = (node.operands()?, epsilon(node, &[8, 24])?);
    expect_forms(x, &[y], &[gamma], &[scales])?;
    let centres = vec![0.0; scales.len()];
    Ok(Box::new(move |inputs| {
        rounded(normalize(&inputs[0].floats(), &centres, &inputs[1].floats(), epsilon).into())
    }))
}

/// `ns_RmsNorm::ParamsV3`.
fn rms_backward(node: Node<'_>) -> Result<Kernel> {
    let (([dy, x, gamma, scales], [dx, dgamma]), params) = (node.operands()?, node.params(&[16])?);
    require!(params.field(0) == [0; 12], "only the default stage, cores and mode are modelled");
    params.bool(12)?;
    expect_forms(x, &[dy, dx], &[gamma, dgamma], &[scales])?;
    Ok(Box::new(|inputs| {
        let [dy, x, gamma, scales] = [0, 1, 2, 3].map(|i| inputs[i].floats());
        let [dx, dgamma, _] = gradients(&dy, &x, &gamma, None, &scales);
        rounded([dx, dgamma])
    }))
}

fn layer_forward(node: Node<'_>) -> Result<Kernel> {
    let (([x, beta, gamma], [y, means, scales]), epsilon) = (node.operands()?, epsilon(node, &[8])?);
    expect_rows_in_4d(x)?;
    expect_forms(x, &[y], &[beta, gamma], &[means, scales])?;
    Ok(Box::new(move |inputs| {
        let [x, beta, gamma] = [0, 1, 2].map(|i| inputs[i].floats());
        let means: Vec<_> = x.chunks(gamma.len()).map(|row| mean(row.iter().copied())).collect();
        let (mut y, scales) = normalize(&x, &means, &gamma, epsilon);
        y.iter_mut().zip(beta.iter().cycle()).for_each(|(y, beta)| *y += beta);
        rounded([y, means, scales])
    }))
}

fn layer_backward(node: Node<'_>) -> Result<Kernel> {
    let ([x, dy, means, scales, gamma], [dx, dbeta, dgamma]) = node.operands()?;
    require!(!node.params(&[8])?.bool(0)?, "its epsilon is marked valid, which the bridge never does");
    expect_rows_in_4d(x)?;
    expect_forms(x, &[dy, dx], &[gamma, dbeta, dgamma], &[means, scales])?;
    Ok(Box::new(|inputs| {
        let [x, dy, means, scales, gamma] = [0, 1, 2, 3, 4].map(|i| inputs[i].floats());
        let [dx, dgamma, dbeta] = gradients(&dy, &x, &gamma, Some(&means), &scales);
        rounded([dx, dbeta, dgamma])
    }))
}
