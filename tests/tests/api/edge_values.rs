//! Values at the ends of their ranges mean the same on every backend.

use kernary::DType::F32;
use kernary::ops::{Approximate, Attention, CrossEntropy, GegluBackward};
use kernary::{Output, f16};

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
fn equal_scores_weigh_alike_however_great() {
    let dev = device();
    let heads = |value: &dyn Fn(usize) -> f32| {
        dev.upload(&Vec::from_iter((0..128 * 64).map(|at| f16::from_f32(value(at)))), &[1, 1, 128, 64])
            .unwrap()
    };
    let v = heads(&|at| (at / 64 % 2) as f32);
    for (magnitude, softcap) in [(11264.0, f64::INFINITY), (12288.0, f64::INFINITY), (60000.0, 3e38)] {
        let q = heads(&|_| magnitude);
        let [y] = dev.eval(Attention::new(&q, &q, &v, Output::NEW).softcap(softcap)).unwrap();
        assert_eq!(dev.download::<f16>(&y).unwrap(), [f16::from_f32(0.5); 128 * 64], "{magnitude}");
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
