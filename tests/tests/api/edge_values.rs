//! Values at the ends of their ranges mean the same on every backend.

use kernary::DType::F32;
use kernary::ops::{Approximate, CrossEntropy, GegluBackward};

use crate::support::device;

#[test]
fn a_softcap_beyond_f32_is_no_cap() {
    let dev = device();
    let (logits, labels) = (dev.upload(&[0.0f32, 0.0], &[1, 2]).unwrap(), dev.upload(&[1i64], &[1]).unwrap());
    let mut loss = dev.blank(F32, &[]);
    for softcap in [1e39, f64::MAX] {
        dev.run(CrossEntropy::new(&logits, &labels, &mut loss).softcap(softcap)).unwrap();
        assert!((dev.download::<f32>(&loss).unwrap()[0] - std::f32::consts::LN_2).abs() < 1e-6);
    }
}

#[test]
fn a_nan_gate_reaches_both_gradients() {
    let dev = device();
    let (gate, one) = (dev.upload(&[f32::NAN], &[1]).unwrap(), dev.upload(&[1.0f32], &[1]).unwrap());
    for form in [Approximate::None, Approximate::Tanh] {
        let (mut dgate, mut dup) = (dev.blank(F32, &[1]), dev.blank(F32, &[1]));
        dev.run(GegluBackward::new(&gate, &one, &one, &mut dgate, &mut dup).approximate(form)).unwrap();
        for gradient in [&dgate, &dup] {
            assert!(dev.download::<f32>(gradient).unwrap()[0].is_nan(), "{form:?}");
        }
    }
}
