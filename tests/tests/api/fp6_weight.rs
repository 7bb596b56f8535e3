//! `Fp6Weight`.

use kernary::DType::{E2m3, E3m2, F16, F32};
use kernary::Fp6Weight;

use crate::support::device;

#[test]
fn codes_and_scales_rebuild_the_same_layer() {
    let dev = device();
    let tensors = dev.random(0, &[(F16, 5 * 7), (F16, 2 * 7), (F16, 5)]);
    let (weight, x) =
        (tensors[0].view().reshape(&[5, 7]).unwrap(), tensors[1].view().reshape(&[2, 7]).unwrap());
    for format in [E3m2, E2m3] {
        let first = Fp6Weight::quantize(weight, format).unwrap();
        let second = Fp6Weight::from_codes(&first.codes().unwrap(), first.scales()).unwrap();
        let [first, second] = [first, second].map(|layer| {
            let mut y = dev.blank(F16, &[2, 5]);
            dev.run(layer.gemm(x, &mut y).bias(&tensors[2])).unwrap();
            dev.floats(&y)
        });
        assert_eq!(first, second);

        let [w, x, bias] = [0, 1, 2].map(|index| dev.floats(&tensors[index]));
        for (at, found) in first.iter().enumerate() {
            let products = (0..7).map(|k| x[at / 5 * 7 + k] * w[at % 5 * 7 + k]);
            // Two mantissa bits put a weight within an eighth of its value.
            let bound = products.clone().map(f32::abs).sum::<f32>() / 8.0;
            assert!((found - products.sum::<f32>() - bias[at % 5]).abs() <= bound);
        }
    }
}

#[test]
fn bad_weights_fail_at_once() {
    let dev = device();
    let weight = dev.upload(&[1.0, 2.0, f32::NAN, 4.0], &[2, 2]).unwrap();
    dev.rejects(Fp6Weight::quantize(&weight, E3m2), &["row 1", "finite"]);
    dev.rejects(Fp6Weight::quantize(&weight, F16), &["`format` is f16"]);
    dev.rejects(Fp6Weight::quantize(&dev.blank(F32, &[4]), E3m2), &["`weight`", "2 dimensions"]);

    let mut codes = dev.blank(E2m3, &[1, 2]);
    dev.rejects(Fp6Weight::from_codes(&codes, &dev.blank(F32, &[2])), &["`scales` is f32[2]", "e2m3[1, 2]"]);
    dev.write(&mut codes, &[0u8, 64]).unwrap();
    dev.rejects(Fp6Weight::from_codes(&codes, &dev.vector(F32, &[1.0])), &["holds 64"]);
}
