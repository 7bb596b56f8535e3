//! Optimizers with bf16 state, and stochastic rounding.

use kernary::DType::{Bf16, F16, F32};
use kernary::optim::{AdamW, AdamWConfig, Builder, Config, Lamb, LambConfig};

use crate::lamb::MIXED;
use crate::support::{Exclusive, assert_close, device};

const LEN: usize = 1 << 14;
/// The spacing of bf16 between 1 and 2.
const ULP: f64 = 1.0 / 128.0;

/// Under a gradient of 1, each step takes `step` from every element.
fn adamw(step: f64) -> Builder<AdamWConfig> {
    let mut config = AdamWConfig::default().lr(step).weight_decay(0.0);
    config.betas = (0.0, 0.0);
    AdamW::builder(&[config; 2]).pure_bf16(true)
}

/// The same, since Apex applies no trust ratio without decay.
fn lamb(step: f64) -> Builder<LambConfig> {
    let mut config = LambConfig::apex().lr(step).weight_decay(0.0).max_grad_norm(None);
    config.betas = (0.0, 0.0);
    Lamb::builder(&[config; 2]).pure_bf16(true)
}

/// Three tensors that start at 1.75, after `steps`. The last has a group to itself.
fn descend(dev: &Exclusive, builder: Builder<impl Config>, steps: usize) -> [Vec<f32>; 3] {
    let (mut params, grad) = ([0; 3].map(|_| dev.vector(Bf16, &[1.75; LEN])), dev.vector(Bf16, &[1.0; LEN]));
    let mut optimizer = builder.build(dev, params.iter().zip([0, 0, 1])).unwrap();
    (0..steps).for_each(|_| optimizer.step(&mut params, [&grad; 3]).unwrap());
    params.map(|param| dev.floats(&param))
}

fn check_rounding<C: Config>(builder: fn(f64) -> Builder<C>) {
    let dev = device();
    for (share, steps) in [(0.125, 1), (0.75, 1), (0.125, 64)] {
        for values in descend(&dev, builder(share * ULP).stochastic_rounding(7), steps) {
            // Each step moves an element by one ulp with probability `share`, so the total is binomial.
            let moves = values.iter().map(|&value| (1.75 - f64::from(value)) / ULP);
            let (mean, variance) = (steps as f64 * share, steps as f64 * share * (1.0 - share));
            let found_mean = moves.clone().sum::<f64>() / LEN as f64;
            let found_variance = moves.map(|moved| (moved - mean).powi(2)).sum::<f64>() / LEN as f64;
            assert!(
                (found_mean - mean).abs() < 5.0 * (variance / LEN as f64).sqrt(),
                "{found_mean} for {mean}"
            );
            // Noise that repeated from step to step would spread the elements much further.
            assert!((found_variance / variance - 1.0).abs() < 0.1, "{found_variance} for {variance}");
        }
    }
    let stalled = descend(&dev, builder(0.125 * ULP), 64);
    assert!(stalled.iter().flatten().all(|&value| value == 1.75));
}

#[test]
fn stochastic_rounding_is_unbiased_where_rounding_to_nearest_stalls() {
    check_rounding(adamw);
    check_rounding(lamb);
}

fn check_seeds<C: Config>(builder: Builder<C>) {
    let dev = device();
    let run = |seed| descend(&dev, builder.clone().stochastic_rounding(seed), 1);
    assert!(run(0) == run(0));
    let tensors = [run(0), run(1), run(1 << 32)].concat();
    for (index, first) in tensors.iter().enumerate() {
        for second in &tensors[..index] {
            let agreeing = first.iter().zip(second).filter(|(a, b)| a == b).count();
            // Five standard deviations from what two fair coins would do.
            assert!(agreeing.abs_diff(LEN / 2) < 320, "{agreeing} of {LEN}");
        }
    }
}

#[test]
fn a_seed_fixes_the_bits_and_no_two_tensors_share_noise() {
    check_seeds(adamw(0.5 * ULP));
    check_seeds(lamb(0.5 * ULP));
}

#[test]
fn other_dtypes_keep_their_f32_state() {
    let dev = device();
    let run = |builder: Builder<LambConfig>| {
        let (mut params, grads) = (dev.random(0, MIXED), dev.random(1, MIXED));
        let mut lamb = builder.build(&dev, params.iter().zip([0, 0, 1, 1, 1, 0])).unwrap();
        for lr in [0.01, 0.02, 0.03] {
            lamb.configs_mut().iter_mut().for_each(|config| config.lr = lr);
            lamb.step(&mut params, &grads).unwrap();
        }
        assert_eq!(lamb.step_count().unwrap(), 3);
        (params, lamb.trust_ratios().unwrap(), lamb)
    };
    let builder = Lamb::builder(&[LambConfig::apex(); 2]);
    let (expected, expected_ratios, _) = run(builder.clone());
    let (found, ratios, lamb) = run(builder.pure_bf16(true).stochastic_rounding(3));
    for (index, &(dtype, _)) in MIXED.iter().enumerate() {
        assert_eq!(lamb.master_weight(index).is_some(), dtype == F16);
        let mut pairs = dev.floats(&found[index]).into_iter().zip(dev.floats(&expected[index]));
        if dtype == Bf16 {
            // Three roundings of values below a half, and one of the expected value.
            assert!(pairs.all(|(found, expected)| (found - expected).abs() <= 4.0 / 512.0));
            assert!((ratios[index] / expected_ratios[index] - 1.0).abs() < 0.02);
        } else {
            pairs.for_each(|(found, expected)| assert_close(found, expected));
            assert_close(ratios[index], expected_ratios[index]);
        }
    }
}

#[test]
fn an_option_with_nothing_to_act_on_is_an_error() {
    let dev = device();
    let (wide, narrow) = (dev.blank(F32, &[1]), dev.blank(Bf16, &[1]));
    dev.rejects(adamw(0.1).build(&dev, [(&wide, 0)]), &["adamw", "`pure_bf16`", "bf16 tensor"]);
    let builder = lamb(0.1).pure_bf16(false).stochastic_rounding(0);
    dev.rejects(builder.build(&dev, [(&narrow, 0)]), &["lamb", "`stochastic_rounding`", "needs `pure_bf16`"]);
}
