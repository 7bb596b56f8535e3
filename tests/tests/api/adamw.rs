//! `optim::AdamW`. What it shares with LAMB is tested there.

use kernary::DType::{Bf16, F16, F32};
use kernary::optim::{AdamW, AdamWConfig};

use crate::support::{assert_close, device, first_after};

#[test]
fn it_matches_pytorch() {
    let dev = device();
    let first_element = |config: AdamWConfig, steps| first_after(&dev, config.lr(0.1), steps);
    let mut config = AdamWConfig::default();
    assert_close(first_element(config.weight_decay(0.0), 1), 2.9);
    assert_close(first_element(config, 1), 2.897);
    assert_close(first_element(config, 3), 2.691309);
    config.maximize = true;
    assert_close(first_element(config, 1), 3.097);
}

#[test]
fn amsgrad_divides_by_the_largest_second_moment() {
    let dev = device();
    // With no momentum a step is g / |g|, or g / max |g| with AMSGrad.
    let mut config = AdamWConfig::default().lr(1.0).weight_decay(0.0);
    config.betas = (0.0, 0.0);
    for (amsgrad, expected) in [(false, -2.0), (true, -1.25)] {
        let mut params = [F32, Bf16, F16].map(|dtype| dev.vector(dtype, &[0.0]));
        let builder = AdamW::builder(&[config; 2]).amsgrad(amsgrad).pure_bf16(true);
        let mut adamw = builder.build(&dev, params.iter().zip([1, 1, 0])).unwrap();
        for grad in [4.0, 1.0] {
            adamw.step(&mut params, [&dev.vector(F32, &[grad]); 3]).unwrap();
        }
        params.iter().for_each(|param| assert_close(dev.floats(param)[0], expected));
    }
}

#[test]
fn errors_name_it() {
    let dev = device();
    let mut p = dev.blank(F32, &[2]);
    dev.rejects(AdamW::new(&dev, [&p], AdamWConfig::default().lr(-1.0)), &["adamw", "`lr` is -1"]);
    let mut adamw = AdamW::new(&dev, [&p], AdamWConfig::default()).unwrap();
    dev.rejects(adamw.step([&mut p], [&dev.blank(F32, &[3])]), &["adamw", "`grads[0]` is f32[3]", "f32[2]"]);
}
