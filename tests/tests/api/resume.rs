//! A saved optimizer carries on as if it had never stopped.

use kernary::ops::CopyInto;
use kernary::optim::{AdamW, AdamWConfig, Builder, Config, Lamb, LambConfig};

use crate::lamb::MIXED;
use crate::support::{device, saved, scratch_file};

/// Runs `first`, and resumes in `second`, whose settings and state the file must override.
fn check<C: Config>(first: Builder<C>, second: Builder<C>) {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let start = |builder: Builder<C>| {
        let params = dev.random(0, MIXED);
        (builder.build(&dev, params.iter().zip([0, 0, 1, 1, 1, 0])).unwrap(), params)
    };
    let (mut original, mut params) = start(first);
    original.set_loss_scale(3.0);
    original.set_skip_non_finite(true);
    (1..4).for_each(|seed| original.step(&mut params, &dev.random(seed, MIXED)).unwrap());
    original.save(&path).unwrap();

    let ((mut resumed, mut resumed_params), grads) = (start(second), dev.random(4, MIXED));
    resumed.step(&mut resumed_params, &grads).unwrap();
    for (from, to) in params.iter().zip(&mut resumed_params) {
        dev.run(CopyInto::new(from, to)).unwrap();
    }
    resumed.load(&path).unwrap();
    assert_eq!((resumed.configs(), resumed.step_count().unwrap()), (original.configs(), 3));
    for _ in 0..3 {
        original.step(&mut params, &grads).unwrap();
        resumed.step(&mut resumed_params, &grads).unwrap();
    }
    assert_eq!(dev.bits(&resumed_params), dev.bits(&params), "{original:?}");
    assert_eq!(saved(&resumed, &path), saved(&original, &path));
}

fn check_every_precision<C: Config>(first: Builder<C>, second: Builder<C>) {
    check(first.clone(), second.clone());
    let (first, second) = (first.pure_bf16(true), second.pure_bf16(true));
    check(first.clone(), second.clone());
    check(first.clone().stochastic_rounding(u64::MAX - 1), second.clone());
    check(first.stochastic_rounding(u64::MAX - 1), second.stochastic_rounding(1));
}

#[test]
fn a_load_keeps_the_stochastic_rounding_that_the_file_lacks() {
    let (dev, (_folder, path)) = (device(), scratch_file());
    let (params, builder) = (dev.random(0, MIXED), AdamW::builder(&[AdamWConfig::default()]).pure_bf16(true));
    let build = |builder: Builder<_>| builder.build(&dev, params.iter().zip([0; 6])).unwrap();
    let mut stochastic = build(builder.clone().stochastic_rounding(1));
    let before = saved(&stochastic, &path);
    build(builder).save(&path).unwrap();
    stochastic.load(&path).unwrap();
    assert_eq!(saved(&stochastic, &path), before);
}

/// It needs all 53 bits.
const LR: f64 = 0.1 + 0.2 / 7.0;

#[test]
fn lamb_resumes_bit_for_bit() {
    let deepspeed = LambConfig::deepspeed().lr(0.1 / 3.0).max_grad_norm(Some(0.7));
    let configs = [LambConfig::apex().lr(LR), deepspeed, LambConfig::optax()];
    check_every_precision(Lamb::builder(&configs), Lamb::builder(&[LambConfig::optax(); 3]));
}

#[test]
fn adamw_resumes_bit_for_bit() {
    let default = AdamWConfig::default();
    let mut unusual = default.lr(LR).weight_decay(0.3).max_grad_norm(Some(0.7));
    (unusual.betas, unusual.eps, unusual.maximize) = ((0.8, 0.5), 1e-3, true);
    for amsgrad in [false, true] {
        let builder = |first| AdamW::builder(&[first, default, default]).amsgrad(amsgrad);
        check_every_precision(builder(unusual), builder(default));
    }
}
