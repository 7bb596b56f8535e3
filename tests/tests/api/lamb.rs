//! `optim::Lamb`.

use kernary::DType::{self, Bf16, F16, F32, I32};
use kernary::optim::{BiasCorrection, Lamb, LambConfig};
use kernary::{Tensor, View, bf16};

use crate::support::{Exclusive, assert_close, device, first_after, layout};

/// Odd sizes, an empty tensor and every dtype.
pub const MIXED: &[(DType, usize)] = &[(F32, 1000), (Bf16, 67), (F32, 0), (F16, 3), (F32, 1), (Bf16, 0)];

/// Parameters of [`MIXED`] in two interleaved groups that both clip, and a third group with none.
pub fn mixed(dev: &Exclusive) -> (Vec<Tensor>, Lamb) {
    let params = dev.random(0, MIXED);
    let deepspeed = LambConfig::deepspeed().lr(0.1 / 3.0).max_grad_norm(Some(0.7));
    let configs = [LambConfig::apex().lr(0.01), deepspeed, LambConfig::optax()];
    let lamb = Lamb::with_groups(dev, params.iter().zip([0, 0, 1, 1, 1, 0]), &configs).unwrap();
    (params, lamb)
}

#[test]
fn presets_match_their_peers() {
    let dev = device();
    let first_element = |config: LambConfig, steps| first_after(&dev, config.lr(0.1), steps);
    let (mut nvlamb, mut uncorrected) = (LambConfig::apex(), LambConfig::deepspeed());
    nvlamb.always_adapt = true;
    uncorrected.bias_correction = BiasCorrection::None;
    for (config, [no_decay, one_step, three_steps]) in [
        (LambConfig::deepspeed(), [2.888197, 2.888372, 2.740365]),
        (LambConfig::optax(), [2.646447, 2.648159, 2.045407]),
        (nvlamb, [2.646447, 2.648159, 2.045407]),
        (LambConfig::apex(), [2.9, 2.648159, 2.045407]),
        (LambConfig::timm(), [2.9, 2.648159, 2.045407]),
    ] {
        assert_close(first_element(config.weight_decay(0.0), 1), no_decay);
        assert_close(first_element(config.weight_decay(0.01), 1), one_step);
        assert_close(first_element(config.weight_decay(0.01), 3), three_steps);
    }
    assert_close(first_element(uncorrected, 1), 2.646447);
}

#[test]
fn clipping_uses_the_unscaled_norm_of_all_groups() {
    let dev = device();
    // With no momentum, no trust ratio and eps = 1, a step moves by g / (|g| + 1), which shows g's size.
    let mut config = LambConfig::apex().lr(1.0).weight_decay(0.0);
    (config.betas, config.eps) = ((0.0, 0.0), 1.0);
    let mut params = [0; 3].map(|_| dev.vector(F32, &[0.0]));
    let grads = [3.0, 4.0, 12.0].map(|grad| dev.vector(F16, &[grad * 256.0]));
    let configs = [config, config.max_grad_norm(None), config.max_grad_norm(Some(6.5))];
    let mut lamb = Lamb::with_groups(&dev, params.iter().zip([2, 0, 1]), &configs).unwrap();
    lamb.set_loss_scale(256.0);
    lamb.step(&mut params, &grads).unwrap();

    assert_close(lamb.last_step().unwrap().grad_norm.unwrap(), 13.0);
    for (param, clipped) in params.iter().zip([1.5, 4.0 / 13.0, 12.0]) {
        assert_close(dev.floats(param)[0], -clipped / (clipped + 1.0));
    }
}

#[test]
fn trust_ratios_come_in_the_order_of_the_parameters() {
    let dev = device();
    let mut params = [[3.0, 4.0], [0.0, 0.0], [3.0, 4.0]].map(|p| dev.vector(F32, &p));
    let grad = dev.vector(F32, &[0.6, 0.8]);
    let configs = [LambConfig::optax(), LambConfig::deepspeed()];
    let mut lamb = Lamb::with_groups(&dev, params.iter().zip([1, 1, 0]), &configs).unwrap();
    lamb.step(&mut params, [&grad; 3]).unwrap();
    let ratios: [f32; 3] = lamb.trust_ratios().unwrap().try_into().unwrap();
    ratios.into_iter().zip([1.118035, 1.0, 3.535539]).for_each(|(found, ratio)| assert_close(found, ratio));
    assert_eq!(lamb.last_step().unwrap().grad_norm, None);
}

#[test]
fn a_non_finite_gradient_skips_every_group() {
    let dev = device();
    let ((mut params, mut lamb), (mut unharmed, mut reference)) = (mixed(&dev), mixed(&dev));
    lamb.set_skip_non_finite(true);
    for bad in [f32::INFINITY, f32::NAN] {
        let mut grads = dev.random(1, MIXED);
        lamb.step(&mut params, &grads).unwrap();
        reference.step(&mut unharmed, &grads).unwrap();
        assert!(!lamb.last_step().unwrap().skipped);
        grads[3] = dev.vector(F16, &[0.0, 0.0, bad]);
        lamb.step(&mut params, &grads).unwrap();
        assert!(lamb.last_step().unwrap().skipped);
        assert_eq!(dev.bits(&params), dev.bits(&unharmed));
    }
    assert_eq!(lamb.step_count().unwrap(), 2);
}

#[test]
fn master_weights_keep_updates_too_small_for_bf16() {
    let dev = device();
    let mut params = [dev.vector(Bf16, &[3.0, 4.0]), dev.vector(F32, &[3.0, 4.0])];
    let grad = dev.vector(Bf16, &[0.5, 0.75]);
    let mut lamb = Lamb::new(&dev, &params, LambConfig::optax().lr(1e-4)).unwrap();
    (0..100).for_each(|_| lamb.step(&mut params, [&grad; 2]).unwrap());
    let exact = dev.floats(&params[1]);
    assert!(exact[0] < 2.97 && lamb.master_weight(1).is_none());
    assert_eq!(dev.floats(lamb.master_weight(0).unwrap()), exact);
    assert_eq!(dev.floats(&params[0])[0], bf16::from_f32(exact[0]).to_f32());

    dev.write(&mut params[0], &[bf16::ONE; 2]).unwrap();
    lamb.reset_master_weights(&params).unwrap();
    lamb.step(&mut params, [&grad; 2]).unwrap();
    assert_eq!(dev.floats(&params[0]), [1.0; 2]);
}

#[test]
fn a_kept_step_follows_every_change() {
    let dev = device();
    let changes: [fn(&mut Lamb); 8] = [
        |_| (),
        |lamb| lamb.configs_mut()[1].lr = 0.05,
        // 1e-3 is the op's default.
        |lamb| lamb.configs_mut()[0].lr = 1e-3,
        |lamb| lamb.configs_mut()[0].lr = 0.02,
        |lamb| lamb.configs_mut()[0].weight_decay = 0.3,
        |lamb| lamb.set_loss_scale(100.0),
        |lamb| lamb.configs_mut().iter_mut().for_each(|config| config.max_grad_norm = None),
        |lamb| lamb.configs_mut()[0].lr = 0.03,
    ];
    let ((mut kept_params, mut kept), (mut fresh_params, mut fresh)) = (mixed(&dev), mixed(&dev));
    let grads = [1, 1, 1, 2].map(|seed| dev.random(seed, MIXED));
    for (step, change) in changes.iter().enumerate() {
        change(&mut kept);
        change(&mut fresh);
        kept.step(&mut kept_params, &grads[0]).unwrap();
        // Equal gradients in other tensors, so that nothing can be kept.
        fresh.step(&mut fresh_params, &grads[1 + step % 2]).unwrap();
        assert_eq!(dev.bits(&kept_params), dev.bits(&fresh_params), "after change {step}");
    }
    kept.step(&mut kept_params, &grads[0]).unwrap();
    fresh.step(&mut fresh_params, &grads[3]).unwrap();
    assert_ne!(dev.bits(&kept_params), dev.bits(&fresh_params));
}

#[test]
fn a_rejected_step_changes_nothing() {
    let dev = device();
    let ((mut params, mut lamb), (mut unharmed, mut reference)) = (mixed(&dev), mixed(&dev));
    let grads = dev.random(1, MIXED);
    lamb.step(&mut params, &grads).unwrap();
    reference.step(&mut unharmed, &grads).unwrap();

    // Each mistake is in the second group, after the first could have been stepped.
    let elsewhere = kernary_cpu::open().unwrap().zeros(layout(F32, &[1])).unwrap();
    for (grad, why) in
        [(dev.blank(F32, &[2]), "f32[1]"), (dev.blank(I32, &[1]), "bf16"), (elsewhere, "instance")]
    {
        let mut views: Vec<_> = grads.iter().map(Tensor::view).collect();
        views[4] = grad.view();
        dev.rejects(lamb.step(&mut params, views), &["lamb", "`grads[4]`", why]);
    }
    dev.rejects(lamb.step(&mut params, &grads[1..]), &["`grads` has 5", "6"]);
    let right = std::mem::replace(&mut params[3], dev.blank(Bf16, &[3]));
    dev.rejects(lamb.step(&mut params, &grads), &["`params[3]` is bf16[3]", "f16[3]"]);
    params[3] = right;

    lamb.step(&mut params, &grads).unwrap();
    reference.step(&mut unharmed, &grads).unwrap();
    lamb.configs_mut()[1].lr = f64::NAN;
    dev.rejects(lamb.step(&mut params, &grads), &["group 1", "`lr` is NaN"]);
    lamb.configs_mut()[1] = reference.configs()[1];
    lamb.set_loss_scale(0.0);
    dev.rejects(lamb.step(&mut params, &grads), &["`loss_scale` is 0"]);

    assert_eq!(lamb.step_count().unwrap(), 2);
    assert_eq!(dev.bits(&params), dev.bits(&unharmed));
}

#[test]
#[allow(unsafe_code)]
fn a_bad_optimizer_is_not_made() {
    let dev = device();
    let (p, config) = (dev.blank(F32, &[2, 2]), LambConfig::optax());
    dev.rejects(Lamb::new(&dev, [&p; 0], config), &["`params` is empty"]);
    dev.rejects(Lamb::new(&dev, [&p], config.max_grad_norm(Some(f64::NAN))), &["`max_grad_norm` is NaN"]);
    let named =
        |names: &[&str]| Lamb::builder(&[config]).names(names.iter().copied()).build(&dev, [(&p, 0); 2]);
    dev.rejects(named(&["a"]), &["`names` has 1", "`params` has 2"]);
    dev.rejects(named(&["a", "a"]), &["`names` has \"a\" twice"]);
    dev.rejects(Lamb::with_groups(&dev, [(&p, 1)], &[config]), &["group 1", "`configs` has 1"]);
    // SAFETY: making an optimizer reads no f32 parameter.
    let vast = unsafe { View::from_raw(&dev, 256, layout(F32, &[isize::MAX as usize / 5])) }.unwrap();
    dev.rejects(Lamb::new(&dev, [vast], config), &["out of memory"]);
    dev.rejects(Lamb::new(&dev, [vast; 3], config), &["overflows"]);
}

#[test]
#[allow(unsafe_code)]
fn a_graph_follows_a_schedule() {
    let dev = device();
    let ((mut replayed, mut captured), (mut stepped, mut lamb)) = (mixed(&dev), mixed(&dev));
    let (grads, mut factor, base) = (dev.random(1, MIXED), dev.blank(F32, &[]), lamb.configs().to_vec());
    let mut graph = dev.capture(captured.plans(&mut replayed, &grads, Some(factor.view())).unwrap()).unwrap();
    // Powers of two, so that it does not matter where the product is rounded.
    for scale in [1.0f32, 0.5, 4.0] {
        dev.write(&mut factor, &[scale]).unwrap();
        // SAFETY: the optimizer and every tensor are alive, and this thread alone uses them.
        unsafe { graph.replay() }.unwrap();
        for (config, base) in lamb.configs_mut().iter_mut().zip(&base) {
            config.lr = base.lr * f64::from(scale);
        }
        lamb.step(&mut stepped, &grads).unwrap();
    }
    assert_eq!(dev.bits(&replayed), dev.bits(&stepped));
    assert_eq!(
        (captured.step_count().unwrap(), captured.last_step().unwrap()),
        (3, lamb.last_step().unwrap())
    );
}

#[test]
fn thousands_of_views_step_like_tensors_alone() {
    let dev = device();
    let [mut flat, grads]: [Tensor; 2] = dev.random(0, &[(F32, 6000); 2]).try_into().unwrap();
    let (before, config) = (dev.floats(&flat), LambConfig::deepspeed().lr(0.1));
    let triple = |index: usize| grads.view().narrow(0, 3 * index, 3).unwrap();
    let (mut params, mut rest) = (Vec::new(), flat.view_mut());
    for _ in 0..2000 {
        let (param, after) = rest.split_at(0, 3).unwrap();
        params.push(param);
        rest = after;
    }
    let mut lamb = Lamb::new(&dev, params.iter().map(|param| param.view()), config).unwrap();
    lamb.step(params, (0..2000).map(triple)).unwrap();

    let after = dev.floats(&flat);
    for index in (0..2000).step_by(199).chain([1999]) {
        let mut alone = dev.vector(F32, &before[3 * index..][..3]);
        Lamb::new(&dev, [&alone], config).unwrap().step([&mut alone], [triple(index)]).unwrap();
        for (found, expected) in after[3 * index..].iter().zip(dev.floats(&alone)) {
            assert!((found - expected).abs() < 1e-7, "tensor {index}: {found} against {expected}");
        }
    }
}
