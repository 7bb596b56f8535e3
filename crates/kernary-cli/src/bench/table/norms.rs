//! Norms, alone and after a residual add.

use kernary::ops::{
    AddLayerNorm, AddLayerNormBackward, AddRmsNorm, AddRmsNormBackward, GroupNorm, GroupNormBackward,
    LayerNorm, LayerNormBackward, RmsNorm, RmsNormBackward,
};
use kernary::{Call, Result};

use super::{Benchmark, NATIVE, moves};
use crate::bench::shape::Shapes;
use crate::bench::workload::{Cost, Workload, rotation};

pub const ALL: &[Benchmark] = &[
    Benchmark::new("rms_norm.fwd", &NORMS, NATIVE, |w| rms_norm(w, false)),
    Benchmark::new("rms_norm.fwd+bwd", &NORMS, NATIVE, |w| rms_norm(w, true)),
    Benchmark::new("layer_norm.fwd", &NORMS, NATIVE, |w| layer_norm(w, false)),
    Benchmark::new("layer_norm.fwd+bwd", &NORMS, NATIVE, |w| layer_norm(w, true)),
    Benchmark::new("add_rms_norm.fwd", &RESIDUALS, NATIVE, |w| add_norm(w, Norm::Rms)),
    Benchmark::new("add_rms_norm.bwd", &RESIDUALS, NATIVE, |w| add_norm_backward(w, Norm::Rms)),
    Benchmark::new("add_layer_norm.fwd", &RESIDUALS, NATIVE, |w| add_norm(w, Norm::Layer)),
    Benchmark::new("add_layer_norm.bwd", &RESIDUALS, NATIVE, |w| add_norm_backward(w, Norm::Layer)),
    Benchmark::new("group_norm.fwd", &IMAGES, NATIVE, group_norm),
    Benchmark::new("group_norm.bwd", &IMAGES, NATIVE, group_norm_backward),
];

pub const NORMS: Shapes = Shapes {
    forms: &["{rows}x{cols}"],
    accelerator: &[&["16384x4096", "8192x8192", "32768x768", "262144x128", "8x4096"]],
    cpu: &[&["2048x4096", "32768x128", "8x4096"]],
};
const RESIDUALS: Shapes =
    Shapes { forms: &["{rows}x{cols}"], accelerator: &[&["16384x4096"]], cpu: &[&["2048x4096"]] };
const IMAGES: Shapes = Shapes {
    forms: &["{samples}x{channels}x{pixels}x{groups}"],
    accelerator: &[&["32x512x4096x32", "64x320x1024x32", "256x320x1024x32"]],
    cpu: &[&["4x512x4096x32", "16x320x1024x32"]],
};

/// The peers' value, for both norms.
const NORM_EPS: f64 = 1e-6;

#[derive(Clone, Copy)]
enum Norm {
    Rms,
    Layer,
}

fn rms_norm(w: &mut Workload<'_>, backward: bool) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut y, mut dx) = (w.output(&shape)?, w.output(&shape)?);
    let (weight, mut dweight) = (w.input(&[cols])?, w.output(&[cols])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let x = w.input(&shape)?;
        w.call(RmsNorm::new(x, y.view_mut()).weight(weight).eps(NORM_EPS))?;
        if backward {
            let call = RmsNormBackward::new(x, w.input(&shape)?, dx.view_mut());
            w.call(call.weight(weight).dweight(dweight.view_mut()).eps(NORM_EPS))?;
        }
        Ok(())
    })?;
    moves(w.bytes(&shape) * if backward { 5.0 } else { 2.0 })
}

fn layer_norm(w: &mut Workload<'_>, backward: bool) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut y, mut dx) = (w.output(&shape)?, w.output(&shape)?);
    let (weight, mut dweight) = (w.input(&[cols])?, w.output(&[cols])?);
    let (bias, mut dbias) = (w.input(&[cols])?, w.output(&[cols])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let x = w.input(&shape)?;
        w.call(LayerNorm::new(x, y.view_mut()).weight(weight).bias(bias).eps(NORM_EPS))?;
        if backward {
            let call = LayerNormBackward::new(x, w.input(&shape)?, dx.view_mut()).weight(weight);
            w.call(call.dweight(dweight.view_mut()).dbias(dbias.view_mut()).eps(NORM_EPS))?;
        }
        Ok(())
    })?;
    moves(w.bytes(&shape) * if backward { 5.0 } else { 2.0 })
}

fn add_norm(w: &mut Workload<'_>, norm: Norm) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut sum, mut y) = (w.output(&shape)?, w.output(&shape)?);
    let (weight, bias) = (w.input(&[cols])?, w.input(&[cols])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let (x, residual, sum, y) = (w.input(&shape)?, w.input(&shape)?, sum.view_mut(), y.view_mut());
        w.call(match norm {
            Norm::Rms => Call::from(AddRmsNorm::new(x, residual, sum, y).weight(weight)),
            Norm::Layer => AddLayerNorm::new(x, residual, sum, y).weight(weight).bias(bias).into(),
        })
    })?;
    moves(4.0 * w.bytes(&shape))
}

fn add_norm_backward(w: &mut Workload<'_>, norm: Norm) -> Result<Cost> {
    let shape @ [_, cols] = w.dims();
    let (mut dresidual, weight) = (w.output(&shape)?, w.input(&[cols])?);
    let (mut dweight, mut dbias) = (w.output(&[cols])?, w.output(&[cols])?);
    w.repeat(rotation(3.0 * w.bytes(&shape)), |w, _| {
        let (sum, dy, dsum) = (w.input(&shape)?, w.input(&shape)?, w.input(&shape)?);
        let (dresidual, dweight) = (dresidual.view_mut(), dweight.view_mut());
        match norm {
            Norm::Rms => {
                w.call(AddRmsNormBackward::new(sum, dy, dresidual).dsum(dsum).weight(weight).dweight(dweight))
            }
            Norm::Layer => {
                let call = AddLayerNormBackward::new(sum, dy, dresidual).dsum(dsum).weight(weight);
                w.call(call.dweight(dweight).dbias(dbias.view_mut()))
            }
        }
    })?;
    moves(4.0 * w.bytes(&shape))
}

fn group_norm(w: &mut Workload<'_>) -> Result<Cost> {
    let [shape @ .., groups] = w.dims::<4>();
    let (mut y, weight, bias) = (w.output(&shape)?, w.input(&[shape[1]])?, w.input(&[shape[1]])?);
    w.repeat(rotation(w.bytes(&shape)), |w, _| {
        let x = w.input(&shape)?;
        w.call(GroupNorm::new(x, groups as i64, y.view_mut()).weight(weight).bias(bias))
    })?;
    moves(2.0 * w.bytes(&shape))
}

fn group_norm_backward(w: &mut Workload<'_>) -> Result<Cost> {
    let [shape @ .., groups] = w.dims::<4>();
    let (mut dx, weight) = (w.output(&shape)?, w.input(&[shape[1]])?);
    let (mut dweight, mut dbias) = (w.output(&[shape[1]])?, w.output(&[shape[1]])?);
    w.repeat(rotation(2.0 * w.bytes(&shape)), |w, _| {
        let call = GroupNormBackward::new(w.input(&shape)?, w.input(&shape)?, groups as i64, dx.view_mut());
        w.call(call.weight(weight).dweight(dweight.view_mut()).dbias(dbias.view_mut()))
    })?;
    moves(3.0 * w.bytes(&shape))
}
