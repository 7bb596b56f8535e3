//! `Fp6Weight`.

use kernary::DType::{E2m3, E3m2, F16, F32, U8};
use kernary::ops::{Fp6Gemm, Fp6Pack, Fp6Quantize, Fp6Unpack, ScaleRule};
use kernary::{Call, Fp6Scheme, Fp6Weight, ops};

use crate::support::{device, layout};

#[test]
fn codes_and_scales_rebuild_the_same_layer() {
    let dev = device();
    let tensors = dev.random(0, &[(F16, 5 * 7), (F16, 2 * 7), (F16, 5)]);
    let (weight, x) =
        (tensors[0].view().reshape(&[5, 7]).unwrap(), tensors[1].view().reshape(&[2, 7]).unwrap());
    let schemes = [
        E3m2.into(),
        E2m3.into(),
        Fp6Scheme::per_block(E3m2, ScaleRule::Even),
        Fp6Scheme::per_block(E2m3, ScaleRule::Floor),
    ];
    for scheme in schemes {
        let first = Fp6Weight::quantize(weight, scheme).unwrap();
        let second = Fp6Weight::from_codes(&first.codes().unwrap(), first.scales()).unwrap();
        assert_eq!(second.has_block_scales(), scheme.scale_rule().is_some());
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
    dev.rejects(
        Fp6Weight::quantize(&weight, Fp6Scheme::per_block(E2m3, ScaleRule::Even)),
        &["row 1", "finite"],
    );
    dev.rejects(Fp6Weight::quantize(&weight, F16), &["`format` is f16"]);
    dev.rejects(Fp6Weight::quantize(&dev.blank(F32, &[4]), E3m2), &["`weight`", "2 dimensions"]);

    let mut codes = dev.blank(E2m3, &[1, 2]);
    dev.rejects(Fp6Weight::from_codes(&codes, &dev.blank(F32, &[2])), &["`scales` is f32[2]", "e2m3[1, 2]"]);
    dev.rejects(
        Fp6Weight::from_codes(&codes, &dev.blank(U8, &[1])),
        &["`scales` is u8[1]", "each 32 values"],
    );
    let nan = dev.upload(&[255u8], &[1, 1]).unwrap();
    dev.rejects(Fp6Weight::from_codes(&codes, &nan), &["row 0 of `block_scales` holds 255"]);
    dev.write(&mut codes, &[0u8, 64]).unwrap();
    dev.rejects(Fp6Weight::from_codes(&codes, &dev.vector(F32, &[1.0])), &["holds 64"]);
}

#[test]
fn scales_of_the_wrong_kind_are_errors() {
    let dev = device();
    let (codes, scales, bytes) = (layout(E3m2, &[5, 33]), layout(F32, &[5]), layout(U8, &[5, 2]));
    let (dense, x, y) = (layout(F16, &[5, 33]), layout(F16, &[1, 33]), layout(F16, &[1, 5]));
    let plain = Fp6Pack::layout(dev.target(), codes).unwrap();
    let mx = Fp6Pack::block_scaled_layout(dev.target(), codes).unwrap();
    let both =
        Call::from(Fp6Quantize::new(dense, codes, scales)).output(ops::fp6_quantize::BLOCK_SCALES, bytes);
    let calls: [(Call<'_>, &str); 8] = [
        (Fp6Gemm::new(x, mx, scales, y).into(), "`weight` holds block scales"),
        (Fp6Gemm::block_scaled(x, plain, y).into(), "`scales` is missing"),
        (Fp6Pack::new(codes, mx).into(), "`Fp6Pack::layout`"),
        (Fp6Pack::new(codes, plain).block_scales(bytes).into(), "`Fp6Pack::block_scaled_layout`"),
        (Fp6Pack::new(codes, mx).block_scales(layout(U8, &[5, 1])).into(), "must have shape [5, 2]"),
        (Fp6Unpack::new(plain, codes).block_scales(bytes).into(), "packed without any"),
        (Fp6Quantize::new(dense, codes, scales).scale_rule(ScaleRule::Floor).into(), "needs `block_scales`"),
        (both, "exactly one of"),
    ];
    for (call, words) in calls {
        dev.rejects(dev.query(call), &[words]);
    }
}
