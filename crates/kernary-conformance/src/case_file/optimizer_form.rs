//! Optimizer cases: parameters `p0, p1, …` take the rows of `g0, g1, …` as their gradients, one row a step.

use kernary_core::ops::{AdamW, AdamWConfig, BiasCorrection, GradNorm, Lamb, LambConfig};
use kernary_core::{DType, Device, Layout, Result, Tensor, View};

use super::compare::Answer;
use super::fields::{Fields, Options, Step, failed, number, unsupported};
use crate::array::Array;

/// The share of the largest change in a row by which an update may differ.
const UPDATE_SHARE: f64 = 1e-3;
const MAX_STEPS: usize = 100_000;

/// What an optimizer updates.
struct State {
    params: Vec<Tensor>,
    m: Vec<Tensor>,
    v: Vec<Tensor>,
    count: Tensor,
}

fn zeros_like(device: &Device, tensors: &[Tensor]) -> Result<Vec<Tensor>> {
    tensors.iter().map(|tensor| device.zeros(tensor.layout())).collect()
}

pub(super) fn lamb(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    let config = lamb_config(&mut fields.options)?;
    let loss_scale = fields.options.number("scale")?.unwrap_or(1.0);
    train(device, fields, config.max_grad_norm.is_some(), |State { params, m, v, count }, grads, norm| {
        let call = Lamb::new(params, grads, m, v, count).config(&config).loss_scale(loss_scale);
        device.run(norm.into_iter().fold(call, Lamb::grad_norm))
    })
}

pub(super) fn adamw(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    let (options, mut config) = (&mut fields.options, AdamWConfig::default());
    read_rates(options, [&mut config.lr, &mut config.eps, &mut config.weight_decay], &mut config.betas)?;
    read_clipping(options, &mut config.max_grad_norm)?;
    config.maximize = options.flag("maximize")? == Some(true);
    let mut max_v = (options.flag("amsgrad")? == Some(true)).then(Vec::new);
    train(device, fields, config.max_grad_norm.is_some(), |State { params, m, v, count }, grads, norm| {
        if let Some(max_v) = max_v.as_mut().filter(|max_v| max_v.is_empty()) {
            *max_v = zeros_like(device, v)?;
        }
        let call = AdamW::new(params, grads, m, v, count).config(&config);
        device.run(norm.into_iter().fold(max_v.iter_mut().fold(call, AdamW::max_v), AdamW::grad_norm))
    })
}

/// Calls `step` with each row of the gradients, and with their norm if the optimizer `clips`.
fn train(
    device: &Device,
    fields: &mut Fields<'_>,
    clips: bool,
    mut step: impl FnMut(&mut State, Vec<View<'_>>, Option<&Tensor>) -> Result<()>,
) -> Step<Vec<Answer>> {
    let (start, grads, steps) = read_tensors(fields)?;
    fields.finish()?;

    let grads = grads.iter().map(|grad| grad.upload(device)).collect::<Result<Vec<_>>>()?;
    // 16-bit parameters are stepped as f32 masters.
    let params = start.iter().map(|p| p.cast(DType::F32).upload(device)).collect::<Result<Vec<_>>>()?;
    let (m, v) = (zeros_like(device, &params)?, zeros_like(device, &params)?);
    let mut state = State { params, m, v, count: device.zeros(Layout::new(DType::I64, &[])?)? };
    let mut norm = device.zeros(Layout::new(DType::F32, &[])?)?;
    for row in 0..steps {
        let rows = grads.iter().zip(&start).map(|(grad, p)| grad.view().narrow(0, row, 1)?.reshape(&p.shape));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        if clips {
            device.run(GradNorm::new(rows.clone(), &mut norm))?;
        }
        step(&mut state, rows, clips.then_some(&norm))?;
    }
    updates(&start, &state.params)
}

/// The parameters, their gradients and the number of steps.
fn read_tensors(fields: &mut Fields<'_>) -> Step<(Vec<Array>, Vec<Array>, usize)> {
    let (mut params, mut grads) = (vec![fields.input("p0")?], Vec::new());
    while let Some(p) = fields.optional(&format!("p{}", params.len()))? {
        params.push(p);
    }
    let mut steps = None;
    for (index, p) in params.iter().enumerate() {
        let grad = fields.input(&format!("g{index}"))?;
        let steps = *steps.get_or_insert(grad.shape.first().copied().unwrap_or(1));
        let needed = [&[steps], p.shape.as_slice()].concat();
        if grad.shape != needed && grad.shape != [steps, p.len()] {
            let found = &grad.shape;
            return Err(failed(format!(
                "`g{index}` has shape {found:?}, but must be {needed:?}: `p{index}` for each step"
            )));
        }
        if steps > MAX_STEPS {
            return Err(failed(format!("`g{index}` has {steps} rows, but the limit is {MAX_STEPS} steps")));
        }
        if !DType::FLOATS.contains(&p.dtype) {
            return Err(failed(format!("`p{index}` is {}, but must be f32, f16 or bf16", p.dtype)));
        }
        grads.push(grad);
    }
    Ok((params, grads, steps.unwrap_or(0)))
}

fn updates(start: &[Array], params: &[Tensor]) -> Step<Vec<Answer>> {
    let answer = |(index, (start, p)): (usize, (&Array, &Tensor))| {
        let answer = Answer::new(format!("p{index}"), Array::download(p)?.cast(start.dtype), start.dtype);
        Ok(Answer { share: answer.share.max(UPDATE_SHARE), origin: Some(start.values()), ..answer })
    };
    start.iter().zip(params).enumerate().map(answer).collect()
}

fn read_numbers<const N: usize>(options: &mut Options, fields: [(&str, &mut f64); N]) -> Step<()> {
    for (name, field) in fields {
        *field = options.number(name)?.unwrap_or(*field);
    }
    Ok(())
}

fn read_rates(options: &mut Options, [lr, eps, decay]: [&mut f64; 3], betas: &mut (f64, f64)) -> Step<()> {
    let pair = |value: &serde_json::Value| match value.as_array()?.as_slice() {
        [first, second] => number(first).zip(number(second)),
        _ => None,
    };
    *betas = options.take("betas", "two numbers", pair)?.unwrap_or(*betas);
    let (b1, b2) = betas;
    read_numbers(options, [("lr", lr), ("eps", eps), ("weight_decay", decay), ("b1", b1), ("b2", b2)])
}

/// timm turns clipping off with null, and DeepSpeed with 0.
fn read_clipping(options: &mut Options, limit: &mut Option<f64>) -> Step<()> {
    if options.0.contains_key("max_grad_norm") {
        *limit = options.number("max_grad_norm")?.filter(|&norm| norm != 0.0 && norm != f64::INFINITY);
    }
    Ok(())
}

/// The preset that `peer` names, changed by any option of any variant.
fn lamb_config(options: &mut Options) -> Step<LambConfig> {
    let peer = options.text("peer")?;
    let mut config = match peer.as_deref().map(str::to_lowercase).as_deref() {
        Some("deepspeed") => LambConfig::deepspeed(),
        Some("apex") => LambConfig::apex(),
        Some("timm") => LambConfig::timm(),
        Some("optax") => LambConfig::optax(),
        found => {
            let found = found.map_or("missing".into(), |name| format!("{name:?}"));
            return Err(unsupported(format!(
                "`peer` is {found}, but must name a variant: deepspeed, apex, timm or optax"
            )));
        }
    };
    read_rates(options, [&mut config.lr, &mut config.eps, &mut config.weight_decay], &mut config.betas)?;
    read_clipping(options, &mut config.max_grad_norm)?;
    let (least, most) = (&mut config.min_trust, &mut config.max_trust);
    read_numbers(options, [("min_coeff", least), ("max_coeff", most)])?;
    config.always_adapt = options.flag("use_nvlamb")?.unwrap_or(config.always_adapt);
    let flags = [
        ("always_adapt", &mut config.always_adapt),
        ("eps_inside_sqrt", &mut config.eps_inside_sqrt),
        ("grad_averaging", &mut config.grad_averaging),
    ];
    for (name, field) in flags {
        *field = options.flag(name)?.unwrap_or(*field);
    }
    if options.flag("bias_correction")? == Some(false) {
        config.bias_correction = BiasCorrection::None;
    }
    if options.flag("trust_clip")? == Some(true) {
        config.max_trust = config.max_trust.min(1.0);
    }
    match options.number("eps_root")? {
        None | Some(0.0) => {}
        Some(root) if config.eps == 0.0 => (config.eps, config.eps_inside_sqrt) = (root, true),
        Some(_) => {
            return Err(unsupported("option `eps_root` is set as well as `eps`, but LAMB here has only one"));
        }
    }
    // The first two change only how the decay is applied.
    let decays = config.weight_decay != 0.0;
    for (name, other, matters) in [
        ("adam_w_mode", false, decays),
        ("decoupled_decay", true, decays),
        ("caution", true, true),
        ("amsgrad", true, true),
    ] {
        if options.flag(name)? == Some(other) && matters {
            return Err(unsupported(format!(
                "option `{name}` is {other}, a variant that LAMB here does not have"
            )));
        }
    }
    Ok(config)
}
