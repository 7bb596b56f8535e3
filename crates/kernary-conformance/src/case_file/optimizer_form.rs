//! Optimizer cases: parameters `p0, p1, …` take the rows of `g0, g1, …` as their gradients, one row a step.

use kernary_core::ops::{BiasCorrection, GradNorm, Lamb, LambConfig};
use kernary_core::{DType, Device, Layout, Result, Tensor};

use super::compare::Answer;
use super::fields::{Fields, Options, Step, failed, number, unsupported};
use crate::array::Array;

/// The share of the largest change in a row by which an update may differ.
const UPDATE_SHARE: f64 = 1e-3;
const MAX_STEPS: usize = 100_000;

pub(super) fn lamb(device: &Device, fields: &mut Fields<'_>) -> Step<Vec<Answer>> {
    let config = lamb_config(&mut fields.options)?;
    let loss_scale = fields.options.number("scale")?.unwrap_or(1.0);
    let (start, grads, steps) = read_tensors(fields)?;
    fields.finish()?;

    let grads = grads.iter().map(|grad| grad.upload(device)).collect::<Result<Vec<_>>>()?;
    // 16-bit parameters are stepped as f32 masters.
    let mut params = start.iter().map(|p| p.cast(DType::F32).upload(device)).collect::<Result<Vec<_>>>()?;
    let moments = || params.iter().map(|p| device.zeros(p.layout())).collect::<Result<Vec<_>>>();
    let (mut m, mut v) = (moments()?, moments()?);
    let mut count = device.zeros(Layout::new(DType::I64, &[])?)?;
    let mut norm = device.zeros(Layout::new(DType::F32, &[])?)?;
    for step in 0..steps {
        let rows =
            grads.iter().zip(&start).map(|(grad, p)| grad.view().narrow(0, step, 1)?.reshape(&p.shape));
        let rows = rows.collect::<Result<Vec<_>>>()?;
        let mut call = Lamb::new(&mut params, rows.clone(), &mut m, &mut v, &mut count);
        if config.max_grad_norm.is_some() {
            device.run(GradNorm::new(rows, &mut norm))?;
            call = call.grad_norm(&norm);
        }
        device.run(call.config(&config).loss_scale(loss_scale))?;
    }
    updates(&start, &params)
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
    let pair = |value: &serde_json::Value| match value.as_array()?.as_slice() {
        [first, second] => number(first).zip(number(second)),
        _ => None,
    };
    config.betas = options.take("betas", "two numbers", pair)?.unwrap_or(config.betas);
    let numbers = [
        ("lr", &mut config.lr),
        ("eps", &mut config.eps),
        ("weight_decay", &mut config.weight_decay),
        ("b1", &mut config.betas.0),
        ("b2", &mut config.betas.1),
        ("min_coeff", &mut config.trust_bounds.0),
        ("max_coeff", &mut config.trust_bounds.1),
    ];
    for (name, field) in numbers {
        *field = options.number(name)?.unwrap_or(*field);
    }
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
        config.trust_bounds.1 = config.trust_bounds.1.min(1.0);
    }
    if options.0.contains_key("max_grad_norm") {
        // timm turns clipping off with null, and DeepSpeed with 0.
        config.max_grad_norm =
            options.number("max_grad_norm")?.filter(|&norm| norm != 0.0 && norm != f64::INFINITY);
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
